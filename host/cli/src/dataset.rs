//! Data that a program brings to a [`Trainer`](crate::Trainer).

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use roundpen_core::data::{self, Batch, Contents, Field, Source, Sources};
use roundpen_torch::{NamedTensors, to_array};
use tch::Tensor;

/// What the random transforms of a row derive from, together with the row's index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Draw {
    /// The run's seed.
    pub seed: u64,
    /// The epoch, from 0. It is always 0 in evaluation.
    pub epoch: u64,
}

/// A set with numbered rows, the same on every rank. The trainer shuffles it, shares each batch
/// between the ranks, and reads ahead on another thread.
pub trait Dataset: Send + 'static {
    /// How many rows there are.
    fn rows(&self) -> usize;

    /// The rows at `indices`, as tensors whose dimension 0 is the rows. For an exact resume, let
    /// any randomness derive from `draw` and the row's index alone.
    fn fetch(&mut self, indices: &[usize], draw: Draw) -> Result<NamedTensors>;

    /// Called before each pass, also before one that resumes. The rows may change here.
    fn reload(&mut self, _epoch: u64) -> Result<()> {
        Ok(())
    }
}

impl Dataset for NamedTensors {
    fn rows(&self) -> usize {
        self.iter().next().map_or(0, |(_, tensor)| rows_of(tensor))
    }

    fn fetch(&mut self, indices: &[usize], _: Draw) -> Result<NamedTensors> {
        let indices: Vec<i64> = indices.iter().map(|&index| index as i64).collect();
        let indices = Tensor::f_from_slice(&indices)?;
        self.iter().map(|(name, tensor)| Ok((name, tensor.f_index_select(0, &indices)?))).collect()
    }
}

/// A [`Dataset`], or a stream of unknown length.
pub struct Set(Box<dyn Source>);

impl<D: Dataset> From<D> for Set {
    fn from(dataset: D) -> Self {
        Self(Box::new(Reloading {
            expected_rows: dataset.rows(),
            dataset: Arc::new(Mutex::new(dataset)),
        }))
    }
}

impl Set {
    /// A stream. For each pass, `open(epoch, rank, ranks)` gives that rank's own batches.
    ///
    /// An epoch lasts until every rank's stream has ended; a rank whose stream ended earlier joins the
    /// remaining updates without rows. A batch without rows is skipped. A resume opens the stream
    /// again and drops the batches that were used, so it is exact if the stream repeats itself.
    pub fn stream<I>(open: impl FnMut(u64, usize, usize) -> Result<I> + 'static) -> Self
    where
        I: Iterator<Item = Result<NamedTensors>> + 'static,
    {
        Self(Box::new(Streaming(open)))
    }
}

/// The sets of a run.
pub struct Data(pub(crate) Sources);

impl Data {
    /// Data with this training set.
    pub fn new(train: impl Into<Set>) -> Self {
        Self(Sources { train: Some(train.into().0), ..Sources::default() })
    }

    /// Adds a validation set. Its metrics are `val/NAME` if it is the first, and `val/1/NAME` and
    /// so on after that.
    #[must_use]
    pub fn val(self, set: impl Into<Set>) -> Self {
        let name = Some(self.0.val.len())
            .filter(|&position| position > 0)
            .map(|position| position.to_string());
        self.named_val(&name.unwrap_or_default(), set)
    }

    /// Adds a validation set whose metrics are `val/{name}/NAME`.
    #[must_use]
    pub fn named_val(mut self, name: &str, set: impl Into<Set>) -> Self {
        self.0.val.push((name.into(), set.into().0));
        self
    }

    /// Refuses validation sets whose metrics would be merged under one name.
    pub(crate) fn into_sources(self) -> Result<Sources> {
        for (i, (name, _)) in self.0.val.iter().enumerate() {
            let is_taken = self.0.val[..i].iter().any(|(other, _)| other == name);
            ensure!(!is_taken, "two validation sets are called \"{name}\"; give each its own name");
        }
        Ok(self.0)
    }

    /// Sets the test set, which is evaluated after training.
    #[must_use]
    pub fn test(mut self, set: impl Into<Set>) -> Self {
        self.0.test = Some(set.into().0);
        self
    }
}

struct Reloading<D> {
    dataset: Arc<Mutex<D>>,
    expected_rows: usize,
}

impl<D: Dataset> Source for Reloading<D> {
    fn open(&mut self, epoch: u64, _: usize, _: usize) -> Result<Contents> {
        let shared = Shared(self.dataset.clone());
        shared.lock().reload(epoch)?;
        Ok(Contents::Rows(Arc::new(shared)))
    }

    fn rows(&self) -> Option<usize> {
        Some(self.expected_rows)
    }
}

struct Shared<D>(Arc<Mutex<D>>);

impl<D> Shared<D> {
    fn lock(&self) -> MutexGuard<'_, D> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<D: Dataset> data::Dataset for Shared<D> {
    fn fields(&self) -> &[Field] {
        &[]
    }

    fn rows(&self) -> usize {
        self.lock().rows()
    }

    fn fetch(
        &self,
        indices: &[usize],
        data::RngKey { seed, epoch }: data::RngKey,
    ) -> Result<Batch> {
        to_batch(&self.lock().fetch(indices, Draw { seed, epoch })?)
    }
}

struct Streaming<F>(F);

impl<F, I> Source for Streaming<F>
where
    F: FnMut(u64, usize, usize) -> Result<I>,
    I: Iterator<Item = Result<NamedTensors>> + 'static,
{
    fn open(&mut self, epoch: u64, rank: usize, ranks: usize) -> Result<Contents> {
        let batches = self.0(epoch, rank, ranks)?;
        Ok(Contents::Stream(Box::new(batches.map(|tensors| to_batch(&tensors?)))))
    }

    fn rows(&self) -> Option<usize> {
        None
    }
}

fn rows_of(tensor: &Tensor) -> usize {
    tensor.size().first().map_or(0, |&rows| rows as usize)
}

fn to_batch(tensors: &NamedTensors) -> Result<Batch> {
    let mut batch = Batch { tensors: Vec::new(), rows: tensors.rows() };
    for (name, tensor) in tensors.iter() {
        let (tensor_rows, rows) = (rows_of(tensor), batch.rows);
        ensure!(
            tensor_rows == rows,
            "a batch's tensor \"{name}\" has {tensor_rows} rows, but its first has {rows}"
        );
        batch.tensors.push((name.into(), to_array(tensor)?));
    }
    Ok(batch)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validation_sets_need_names_of_their_own() {
        let set = NamedTensors::default;
        let two = || Data::new(set()).val(set()).val(set());
        assert!(two().named_val("2", set()).into_sources().is_ok());
        let error = two().named_val("1", set()).into_sources().err().unwrap();
        assert!(error.to_string().contains("called \"1\""), "{error}");
    }
}
