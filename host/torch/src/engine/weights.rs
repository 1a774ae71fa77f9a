//! The model's parameters and buffers: loading them, saving them, and keeping ranks equal.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use roundpen_core::array::{Array, DType};
use roundpen_core::weights::{InMemory, Shard, TensorFiles, TensorSource};
use tch::{Kind, Tensor};

use super::plan::some_of;
use crate::arrays::{download, dtype_of, is_dense, shape_of, to_tensor};
use crate::bridge::ops;
use crate::config::ModelConfig;
use crate::errors::attempt;
use crate::group::Group;
use crate::model::Model;
use crate::weight::{Role, Weight};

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

    pub fn are_sharded(&self) -> bool {
        self.all.iter().any(|weight| weight.shard.is_some())
    }

    pub fn identity(&self) -> BTreeMap<String, String> {
        let describe = |weight @ Weight { name, tensor, role, .. }: &Weight| {
            let dtype = dtype_of(tensor.kind()).map_or("", DType::name);
            let role = format!("{role:?}").to_lowercase();
            (format!("weight {name}"), format!("{role} {dtype} {:?}", weight.whole_shape()))
        };
        let hash = self.file_hash.iter().map(|hash| ("model file's SHA-256".into(), hash.clone()));
        self.all.iter().map(describe).chain(hash).collect()
    }

    /// Collective: gives every rank the main rank's weights, but for shards and for those that the
    /// same file gave.
    pub fn broadcast(&self, group: &Group) -> Result<()> {
        let indices =
            (0..self.all.len()).filter(|&i| !self.is_in_file(i) && self.all[i].shard.is_none());
        group.broadcast_tensors(indices.map(|i| &self.all[i].tensor), 0)
    }

    /// What a checkpoint holds: all that the model cannot supply again.
    pub fn for_checkpoint(&self) -> Selected<'_> {
        Selected::of((0..self.all.len()).filter(|&i| !self.is_in_file(i)).map(|i| &self.all[i]))
    }

    /// Those that no longer have the values that the model was loaded with, training apart.
    pub fn replaced(&self) -> Selected<'_> {
        Selected::of(self.all.iter().zip(&self.replaced).filter(|(_, is)| **is).map(|(w, _)| w))
    }

    /// PyTorch's `state_dict`, or the part of it that training changes.
    pub fn state_dict(&self, trained_only: bool) -> Selected<'_> {
        Selected::of(
            self.all
                .iter()
                .filter(|weight| weight.persistent && (changes(weight) || !trained_only)),
        )
    }

    /// Takes up what [`Weights::for_checkpoint`] or [`Weights::state_dict`] gave. If that
    /// `left_some_to_file`, the model's own values stand for the weights that were frozen then.
    pub fn restore(&mut self, saved: &dyn TensorSource, left_some_to_file: bool) -> Result<()> {
        let names = saved.names();
        let (unknown, mut missing) = self.compare(names.iter().map(String::as_str));
        missing.retain(|&name| !left_some_to_file || self.replaced[self.positions[name]]);
        ensure!(unknown.is_empty(), "the model has no {}", some_of(&unknown));
        ensure!(missing.is_empty(), "the checkpoint lacks {}", some_of(&missing));
        names.iter().try_for_each(|name| self.assign(name, saved))
    }

    fn start_from(&mut self, file: &Path, partial: bool) -> Result<()> {
        let file = TensorFiles::open(file)?;
        let names = file.names();
        let mut names: Vec<&str> = names.iter().map(String::as_str).collect();
        let (unknown, missing) = self.compare(names.iter().copied());
        if unknown.len() == names.len() {
            let in_model: Vec<_> = self.all.iter().map(|weight| weight.name.as_str()).collect();
            bail!(
                "no name matches: it has {}; the model has {}",
                some_of(&names),
                some_of(&in_model)
            );
        }
        for (problem, names) in [("the model has no", &unknown), ("the file lacks", &missing)] {
            if !names.is_empty() {
                let problem = format!("{problem} {}", some_of(names));
                ensure!(partial, "{problem}; to load the rest, set model.partial_weights = true");
                tracing::info!("model.weights: {problem}");
            }
        }
        names.retain(|name| self.positions.contains_key(*name));
        names.into_iter().try_for_each(|name| self.assign(name, &file))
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

    fn assign(&mut self, name: &str, saved: &dyn TensorSource) -> Result<()> {
        let (i, value) = (self.positions[name], &to_tensor(read_local(saved, name, self)?)?);
        let mut tensor = self.all[i].tensor.f_detach()?;
        let (found, needed) = (shape_of(value), shape_of(&tensor));
        ensure!(found == needed, "{name} has shape {found:?}, but {needed:?} in the model");
        let (found, needed) = (dtype_of(value.kind())?, dtype_of(tensor.kind())?);
        let converts = found.is_float() == needed.is_float() || !changes(&self.all[i]);
        ensure!(converts, "{name} is {found}, but {needed} in the model");
        // Ranks must agree on this, and each sees its own shard alone.
        self.replaced[i] |= self.all[i].shard.is_some();
        if !self.replaced[i] {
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
    pub fn broadcast_buffers(&self, group: Option<&Group>) -> Result<()> {
        group.map_or(Ok(()), |group| {
            group.broadcast_tensors(self.buffers().map(|buffer| &buffer.tensor), 0)
        })
    }
}

/// Weights, of which some have been replaced by tensors of other shapes.
pub struct Amended<'a>(pub Selected<'a>, pub Result<Vec<Weight>>);

impl Amended<'_> {
    fn with<T>(&self, read: impl FnOnce(&Selected<'_>) -> Result<T>) -> Result<T> {
        let newer = self.1.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        if newer.is_empty() {
            return read(&self.0);
        }
        let all = self.0.0.clone().into_iter().chain(Selected::of(newer.iter()).0);
        read(&Selected(all.collect()))
    }
}

impl TensorSource for Amended<'_> {
    fn names(&self) -> Vec<String> {
        self.with(|all| Ok(all.names())).unwrap_or_else(|_| self.0.names())
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        self.with(|all| all.describe(name))
    }

    fn read(&self, name: &str) -> Result<Array> {
        self.with(|all| all.read(name))
    }

    fn shard(&self, name: &str) -> Option<Shard> {
        self.0.shard(name)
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

    /// Restores the buffers if `condition` is 1, without waiting to learn whether it is.
    pub fn restore_if(&self, weights: &Weights, condition: &Tensor) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let condition = condition.f_to_kind(Kind::Bool)?;
        let choose =
            |(buffer, saved): (&Weight, &Tensor)| saved.f_where_self(&condition, &buffer.tensor);
        Self(tch::no_grad(|| weights.buffers().zip(&self.0).map(choose).collect::<Result<_, _>>())?)
            .restore(weights)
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

/// Some of the weights under every name, since `load_state_dict` wants each name of a tied weight.
pub struct Selected<'a>(BTreeMap<&'a str, Chosen<'a>>);

#[derive(Clone, Copy)]
struct Chosen<'a> {
    weight: &'a Weight,
    /// What is read for it, and in which type.
    tensor: &'a Tensor,
    kind: Kind,
}

impl<'a> Selected<'a> {
    fn of(weights: impl Iterator<Item = &'a Weight>) -> Self {
        let named = |weight: &'a Weight| {
            let chosen = Chosen { weight, tensor: &weight.tensor, kind: weight.tensor.kind() };
            weight.names().map(move |name| (name, chosen))
        };
        Self(weights.flat_map(named).collect())
    }

    /// Has `tensor` read in place of `weight`, if that is among them.
    pub fn substitute(&mut self, weight: &'a Weight, tensor: &'a Tensor, kind: Kind) {
        for name in weight.names() {
            self.0.entry(name).and_modify(|chosen| *chosen = Chosen { weight, tensor, kind });
        }
    }

    fn find(&self, name: &str) -> Result<Chosen<'a>> {
        self.0.get(name).copied().with_context(|| format!("the model has no {name}"))
    }
}

impl TensorSource for Selected<'_> {
    fn names(&self) -> Vec<String> {
        self.0.keys().map(|&name| name.into()).collect()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        let Chosen { tensor, kind, .. } = self.find(name)?;
        Ok((dtype_of(kind)?, shape_of(tensor)))
    }

    fn read(&self, name: &str) -> Result<Array> {
        let Chosen { tensor, kind, .. } = self.find(name)?;
        attempt(|| download(&tensor.f_to_kind(kind)?))
    }

    fn shard(&self, name: &str) -> Option<Shard> {
        self.0.get(name)?.weight.shard
    }

    /// The names of a tied weight share one copy.
    fn read_all(&self) -> Result<InMemory> {
        let mut copies = InMemory::new();
        for (_, Chosen { weight, .. }) in self.0.iter().filter(|(n, c)| **n == c.weight.name) {
            let array = self.read(&weight.name)?;
            copies.extend(weight.names().map(|name| (name.to_owned(), array.clone())));
        }
        Ok(copies)
    }
}

/// The sharded weight that a tensor is, or whose optimizer state it is.
pub fn owner<'a>(weights: &'a Weights, name: &str) -> Option<(&'a Weight, Shard)> {
    let weight = weights.find(name).or_else(|| weights.find(name.rsplit_once('.')?.0))?;
    Some((weight, weight.shard?))
}

/// A copy of this rank's part of the whole tensor `name` in `saved`.
pub fn read_local(saved: &dyn TensorSource, name: &str, weights: &Weights) -> Result<Array> {
    let Some((weight, shard)) = owner(weights, name) else { return saved.read(name) };
    let (found, needed) = (saved.describe(name)?.1, weight.whole_shape());
    if found == needed {
        return saved.read_rows(name, shard.start..shard.start + shape_of(&weight.tensor)[0]);
    }
    let is_state = weights.find(name).is_none();
    ensure!(is_state, "{name} has shape {found:?}, but {needed:?} in the model");
    saved.read(name)
}
