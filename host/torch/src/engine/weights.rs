//! The model's parameters and buffers: loading them, saving them, and keeping ranks equal.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::array::{DType, NamedArrays};
use roundpen_core::config::ModelConfig;
use roundpen_core::engine::Capture;
use safetensors::{Dtype, SafeTensors};
use tch::Tensor;

use super::plan::some_of;
use crate::arrays::{capture, dtype_of, from_bytes, is_dense, shape_of, to_tensor};
use crate::bridge::ops;
use crate::group::Group;
use crate::model::{Model, Role, Weight};

pub struct Weights {
    pub all: Vec<Weight>,
    /// Each name and alias, with its weight's position.
    positions: HashMap<String, usize>,
    /// For each weight, whether it no longer has the value that the model was loaded with.
    replaced: Vec<bool>,
    /// Of the model's file, if checkpoints leave out what that holds.
    pub file_hash: Option<String>,
}

impl Weights {
    /// Takes the weights once their roles are final, and loads the starting weights.
    pub fn new(mut all: Vec<Weight>, model: &dyn Model, config: &ModelConfig) -> Result<Self> {
        let mut positions = HashMap::new();
        for (i, weight) in all.iter_mut().enumerate() {
            for name in weight.names() {
                let is_new = positions.insert(name.to_owned(), i).is_none();
                ensure!(is_new, "the model has two weights called {name}");
            }
            let Weight { name, tensor, role, .. } = weight;
            let dtype = dtype_of(tensor.f_kind()?).with_context(|| name.clone())?;
            let trains = *role == Role::Trained;
            ensure!(!trains || dtype.is_float(), "{name} is {dtype} and cannot train; freeze it");
            if !is_dense(tensor) {
                let dense = tensor.f_detach()?.f_contiguous()?;
                tensor.f_set_data(&dense)?;
            }
            drop(tensor.f_set_requires_grad(trains)?);
        }
        let has_fixed = all.iter().any(|weight| weight.persistent && !changes(weight));
        let file_hash = if has_fixed { model.file_hash()? } else { None };
        let mut weights = Self { replaced: vec![false; all.len()], all, positions, file_hash };
        if let Some(file) = &config.weights {
            weights
                .start_from(file, config.partial_weights)
                .with_context(|| format!("model.weights, {}", file.display()))?;
        }
        Ok(weights)
    }

    pub fn find(&self, name: &str) -> Option<&Weight> {
        self.positions.get(name).map(|&i| &self.all[i])
    }

    pub fn identity(&self) -> BTreeMap<String, String> {
        let describe = |Weight { name, tensor, role, .. }: &Weight| {
            let dtype = dtype_of(tensor.kind()).map_or("", DType::name);
            let role = format!("{role:?}").to_lowercase();
            (format!("weight {name}"), format!("{role} {dtype} {:?}", tensor.size()))
        };
        let hash = self.file_hash.iter().map(|hash| ("model file's SHA-256".into(), hash.clone()));
        self.all.iter().map(describe).chain(hash).collect()
    }

    /// Collective: gives every rank the main rank's weights, but for those that the same file gave.
    pub fn equalise(&self, group: &Group) -> Result<()> {
        let own = (0..self.all.len()).filter(|&i| !self.is_in_file(i));
        group.share(own.map(|i| &self.all[i].tensor), 0)
    }

    /// Returns what the activations left in the allocator to the system, so that the copy of a large
    /// model does not come on top of it.
    pub fn make_room_for_a_copy(&self) {
        if self.all.iter().map(|weight| weight.tensor.numel()).sum::<usize>() > 1 << 23 {
            crate::memory::release();
        }
    }

    /// What a checkpoint holds: all that the model cannot supply again.
    pub fn for_checkpoint(&self, how: Capture) -> Result<NamedArrays> {
        let kept = (0..self.all.len()).filter(|&i| !self.is_in_file(i));
        under_each_name(kept.map(|i| &self.all[i]), how)
    }

    /// PyTorch's `state_dict`, or the part of it that training changes; borrowed.
    pub fn state_dict(&self, trained_only: bool) -> Result<NamedArrays> {
        let saved = |weight: &&Weight| weight.persistent && (changes(weight) || !trained_only);
        under_each_name(self.all.iter().filter(saved), Capture::Borrow)
    }

    /// Takes up what [`Weights::for_checkpoint`] or [`Weights::state_dict`] gave.
    pub fn restore(&mut self, arrays: NamedArrays) -> Result<()> {
        let (unknown, missing) = self.compare(arrays.iter().map(|(name, _)| name.as_str()));
        ensure!(unknown.is_empty(), "the model has no {}", some_of(&unknown));
        ensure!(missing.is_empty(), "the checkpoint lacks {}", some_of(&missing));
        arrays.into_iter().try_for_each(|(name, array)| self.assign(&name, &to_tensor(array)?))
    }

    fn start_from(&mut self, file: &Path, partial: bool) -> Result<()> {
        // SAFETY: the file is only read, and only for the length of this call.
        let bytes = unsafe { memmap2::Mmap::map(&File::open(file)?) }?;
        let file = SafeTensors::deserialize(&bytes).context("this is no whole safetensors file")?;
        let mut names = file.names();
        names.sort_unstable();
        let (unknown, missing) = self.compare(names.iter().copied());
        if unknown.len() == names.len() {
            let own: Vec<_> = self.all.iter().map(|weight| weight.name.as_str()).collect();
            bail!("no name matches: it has {}; the model has {}", some_of(&names), some_of(&own));
        }
        for (problem, names) in [("the model has no", &unknown), ("the file lacks", &missing)] {
            if !names.is_empty() {
                let problem = format!("{problem} {}", some_of(names));
                ensure!(partial, "{problem}; to load the rest, set model.partial_weights = true");
                tracing::info!("model.weights: {problem}");
            }
        }
        names.retain(|name| self.positions.contains_key(*name));
        for name in names {
            let view = file.tensor(name)?;
            let dtype = dtype_in_file(view.dtype()).with_context(|| name.to_owned())?;
            self.assign(name, &from_bytes(dtype, view.shape(), view.data())?)?;
        }
        Ok(())
    }

    /// The names that the model lacks, and the weights that change in training but are not named.
    fn compare<'a>(&self, names: impl Iterator<Item = &'a str>) -> (Vec<&'a str>, Vec<&str>) {
        let mut is_named = vec![false; self.all.len()];
        let mut unknown = Vec::new();
        for name in names {
            match self.positions.get(name) {
                Some(&i) => is_named[i] = true,
                None => unknown.push(name),
            }
        }
        let absent = self.all.iter().zip(is_named).filter(|(_, is_named)| !is_named);
        let missing = absent.filter(|(weight, _)| weight.persistent && changes(weight));
        (unknown, missing.map(|(weight, _)| weight.name.as_str()).collect())
    }

    fn assign(&mut self, name: &str, value: &Tensor) -> Result<()> {
        let i = self.positions[name];
        let mut tensor = self.all[i].tensor.f_detach()?;
        let (found, needed) = (shape_of(value), shape_of(&tensor));
        ensure!(found == needed, "{name} has shape {found:?}, but {needed:?} in the model");
        let (found, needed) = (dtype_of(value.kind())?, dtype_of(tensor.kind())?);
        let converts = found.is_float() == needed.is_float() || !changes(&self.all[i]);
        ensure!(converts, "{name} is {found}, but {needed} in the model");
        if self.is_in_file(i) {
            let value = value.f_to_device(tensor.device())?.f_to_kind(tensor.kind())?;
            self.replaced[i] = !value.f_equal(&tensor)?;
        }
        Ok(tensor.f_copy_(value)?)
    }

    fn is_in_file(&self, i: usize) -> bool {
        let weight = &self.all[i];
        !changes(weight) && !self.replaced[i] && (self.file_hash.is_some() || !weight.persistent)
    }

    /// The buffers that a forward pass may change.
    pub fn buffers(&self) -> impl Iterator<Item = &Weight> {
        self.all.iter().filter(|weight| weight.role == Role::Buffer)
    }

    /// Collective: gives every rank the main rank's buffers.
    pub fn equalise_buffers(&self, group: Option<&Group>) -> Result<()> {
        group.map_or(Ok(()), |group| group.share(self.buffers().map(|buffer| &buffer.tensor), 0))
    }
}

/// A copy of the buffers as they were at some moment.
#[derive(Default)]
pub struct Backup(Vec<Tensor>);

impl Backup {
    pub fn save(&mut self, weights: &Weights) -> Result<()> {
        let buffers = || weights.buffers().map(|buffer| &buffer.tensor);
        if self.0.is_empty() {
            self.0 = buffers().map(Tensor::f_empty_like).collect::<Result<_, _>>()?;
        }
        ops::copy_each(&self.0.iter().collect(), &buffers().collect())
    }

    pub fn restore(&self, weights: &Weights) -> Result<()> {
        let buffers = weights.buffers().map(|buffer| &buffer.tensor).take(self.0.len());
        ops::copy_each(&buffers.collect(), &self.0.iter().collect())
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.0
    }
}

/// Lays out each weight of four dimensions with its channels last, as convolutions then do their
/// results.
pub fn put_channels_last(weights: &mut [Weight]) -> Result<()> {
    for Weight { tensor, .. } in weights.iter_mut().filter(|weight| weight.tensor.dim() == 4) {
        tensor.f_set_data(&ops::channels_last(tensor)?)?;
    }
    Ok(())
}

fn changes(weight: &Weight) -> bool {
    matches!(weight.role, Role::Trained | Role::Buffer)
}

/// Each weight under every name, since `load_state_dict` wants each name of a tied weight.
fn under_each_name<'a>(
    weights: impl Iterator<Item = &'a Weight>,
    how: Capture,
) -> Result<NamedArrays> {
    let mut arrays = Vec::new();
    for weight in weights {
        let array = capture(&weight.tensor, how)?;
        arrays.extend(weight.names().map(|name| (name.to_owned(), array.clone())));
    }
    Ok(arrays)
}

fn dtype_in_file(dtype: Dtype) -> Result<DType> {
    Ok(match dtype {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        other => bail!("tensors of type {other:?} are not supported"),
    })
}
