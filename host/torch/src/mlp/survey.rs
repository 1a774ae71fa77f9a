//! What the MLP learns from the data before training: its sizes, and each feature's spread.

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::arrays::{from_bytes, to_array};

/// Elements of `x` in memory at a time; few enough to stay in the processor's cache.
const CHUNK: usize = 1 << 17;
const MAX_CLASSES: usize = 1_000_000;

/// What `y` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Classification, with the number of classes.
    Classes(usize),
    /// Regression, with the number of targets.
    Numbers(usize),
}

/// What the built-in model takes from the training set. It is saved with the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub(super) task: Task,
    pub(super) mean: Vec<f32>,
    /// 1 for a feature that never varies.
    pub(super) std: Vec<f32>,
}

impl Survey {
    pub(super) fn of(train: &dyn Dataset, seed: u64) -> Result<Self> {
        let (features, target) = (width(field(train, "x")?)?, field(train, "y")?);
        let (targets, is_class) = (width(target)?, !target.dtype.is_float());
        ensure!(
            !is_class || targets == 1,
            "the mlp takes one class a row, but y holds {targets} integers a row; \
             for regression, make y floating-point"
        );
        ensure!(train.rows() > 0, "the training set has no rows");

        let mut moments = Moments::new(features)?;
        let mut classes = train.class_names().map_or(0, <[String]>::len);
        scan(train, features, seed, |start, batch| {
            if is_class {
                let most = largest_label(batch, start, MAX_CLASSES);
                classes = classes.max(1 + most.context("in the training set")?);
            }
            let x = batch.get("x").context("a training batch has no x")?;
            moments.add(&from_bytes(x.dtype(), &[batch.rows, features], x.bytes())?)
        })?;
        let (mean, std) = moments.finish()?;
        let task = if is_class { Task::Classes(classes) } else { Task::Numbers(targets) };
        Ok(Self { task, mean: values(&mean)?, std: values(&std)? })
    }

    /// Refuses a dataset that the model does not fit. `which` says what it is, for the message.
    pub(super) fn check(&self, set: &dyn Dataset, which: &str, seed: u64) -> Result<()> {
        let (features, own) = (self.mean.len(), width(field(set, "x")?)?);
        ensure!(
            own == features,
            "x has {features} values a row in the training set, but {own} in {which}"
        );
        let Ok(y) = field(set, "y") else { return Ok(()) };
        let (is_float, targets, kind) = match self.task {
            Task::Classes(_) => (false, 1, "class"),
            Task::Numbers(targets) => (true, targets, "float"),
        };
        ensure!(
            y.dtype.is_float() == is_float && width(y)? == targets,
            "y is {targets} {kind} a row in the training set, but {} {} in {which}",
            width(y)?,
            y.dtype
        );
        let Task::Classes(classes) = self.task else { return Ok(()) };
        scan(set, features, seed, |start, batch| largest_label(batch, start, classes).map(drop))
            .with_context(|| format!("in {which}, whose labels must occur in the training set"))
    }
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(to_array(tensor)?.to_f64().into_iter().map(|value| value as f32).collect())
}

fn field<'a>(set: &'a dyn Dataset, name: &str) -> Result<&'a Field> {
    set.fields().iter().find(|field| field.name == name).with_context(|| {
        let names: Vec<_> = set.fields().iter().map(|field| field.name.as_str()).collect();
        format!("the mlp takes tensors named x and y, but the data has {}", names.join(", "))
    })
}

/// Values in one row.
fn width(field: &Field) -> Result<usize> {
    match field.row_shape.iter().copied().product() {
        Some(0) => bail!("the rows of {} are empty", field.name),
        Some(width) => Ok(width),
        None => bail!("the mlp needs rows of one size, but those of {} vary", field.name),
    }
}

/// Shows `visit` every row in turn, with the number of each batch's first row.
fn scan(
    set: &dyn Dataset,
    features: usize,
    seed: u64,
    mut visit: impl FnMut(usize, &Batch) -> Result<()>,
) -> Result<()> {
    let rows = (CHUNK / features).max(1);
    for start in (0..set.rows()).step_by(rows) {
        let indices: Vec<usize> = (start..set.rows().min(start + rows)).collect();
        let batch = set.fetch(&indices, RngKey { seed, epoch: 0 })?;
        if batch.rows > 0 {
            visit(start, &batch)?;
        }
    }
    Ok(())
}

fn largest_label(batch: &Batch, start: usize, classes: usize) -> Result<usize> {
    let labels = batch.get("y").context("a batch has no y")?.to_f64();
    if let Some(row) = labels.iter().position(|label| !(0.0..classes as f64).contains(label)) {
        bail!(
            "y is {} in row {} (from 0), but labels go from 0 to {}",
            labels[row],
            start + row,
            classes - 1
        );
    }
    Ok(labels.into_iter().fold(0.0, f64::max) as usize)
}

/// Sums of each feature's finite values, measured from its first so that large offsets cancel.
struct Moments {
    origin: Option<Tensor>,
    count: Tensor,
    sum: Tensor,
    squares: Tensor,
}

impl Moments {
    fn new(features: usize) -> Result<Self> {
        let zeros = || Tensor::f_zeros([features as i64], (Kind::Double, Device::Cpu));
        Ok(Self { origin: None, count: zeros()?, sum: zeros()?, squares: zeros()? })
    }

    fn add(&mut self, x: &Tensor) -> Result<()> {
        let finite_or_zero = |x: &Tensor| x.f_nan_to_num(0.0, 0.0, 0.0);
        let columns = |x: &Tensor| x.f_sum_dim_intlist(0, false, Kind::Double);
        // The model sees float32, in which values that differ as float64 may be equal.
        let mut x = x.f_to_kind(Kind::Float)?.f_to_kind(Kind::Double)?;
        let origin = match &mut self.origin {
            Some(origin) => origin,
            empty => empty.insert(finite_or_zero(&x.f_get(0)?)?),
        };
        x = x.f_sub_(origin)?;
        let mut sum = columns(&x)?;
        if sum.f_sum(Kind::Double)?.f_double_value(&[])?.is_finite() {
            self.count = self.count.f_add_scalar(x.size()[0])?;
        } else {
            self.count = self.count.f_add(&columns(&x.f_isfinite()?)?)?;
            x = finite_or_zero(&x)?;
            sum = columns(&x)?;
        }
        self.sum = self.sum.f_add(&sum)?;
        self.squares = self.squares.f_add(&columns(&x.f_square_()?)?)?;
        Ok(())
    }

    fn finish(self) -> Result<(Tensor, Tensor)> {
        let count = self.count.f_clamp_min(1)?;
        let offset = self.sum.f_div(&count)?;
        let variance = self.squares.f_div(&count)?.f_sub(&offset.f_square()?)?.f_clamp_min(0)?;
        let std = variance.f_sqrt()?.f_to_kind(Kind::Float)?;
        let mean = offset.f_add(&self.origin.context("the training set has no readable rows")?)?;
        Ok((mean.f_to_kind(Kind::Float)?, std.f_masked_fill(&std.f_eq(0)?, 1)?))
    }
}
