//! What the engine needs of a model.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Batch;
use roundpen_core::suggest::hint;
use roundpen_core::weights::Shard;
use tch::nn::VarStore;
use tch::{Device, Tensor};

use crate::foreign::ForeignModel;

/// A model that the engine can train. Two methods suffice for one that is built on a `VarStore`:
///
/// ```no_run
/// use roundpen_torch::{Mode, Model, NamedTensors, Weight};
/// use tch::nn::{Linear, Module, VarStore};
///
/// struct Classifier {
///     store: VarStore,
///     layer: Linear,
/// }
///
/// impl Model for Classifier {
///     fn weights(&self) -> Vec<Weight> {
///         Weight::all_in(&self.store)
///     }
///
///     fn forward(&mut self, batch: &NamedTensors, _: Mode) -> anyhow::Result<NamedTensors> {
///         let logits = self.layer.forward(batch.get("x")?);
///         let loss = logits.cross_entropy_for_logits(batch.get("y")?);
///         Ok([("loss", loss), ("logits", logits)].into())
///     }
/// }
/// ```
pub trait Model {
    /// Every parameter and buffer, once each, in the same order on every rank; best in the order
    /// in which the forward pass uses them. The tensors are the model's own, not copies: the engine
    /// changes them in place and decides which require gradients, so the model must never replace
    /// them.
    fn weights(&self) -> Vec<Weight>;

    /// Computes the outputs for a batch of one row or more: `loss`, a mean; optionally `weight`,
    /// what that mean is over (by default the rows); other scalars, which become metrics; and larger
    /// tensors. The engine has already set the seed, the gradient mode and autocast.
    fn forward(&mut self, batch: &NamedTensors, mode: Mode) -> Result<NamedTensors>;

    /// Moves to `device`, before the first forward pass. The engine reads [`Model::weights`] after.
    fn move_to(&mut self, device: Device) -> Result<()> {
        for Weight { mut tensor, .. } in self.weights() {
            if tensor.device() != device {
                let moved = tensor.f_detach()?.f_to_device(device)?;
                tensor.f_set_data(&moved)?;
            }
        }
        Ok(())
    }

    /// What must be equal between ranks and on resume, besides the weights' names, shapes and
    /// types, such as a hash of the graph.
    fn identity(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    /// The SHA-256 of the file that [`Model::weights`] came from, if the next run can load them from
    /// it again. Checkpoints then record it and leave out the tensors that never change. It is asked
    /// for once at most, and only if there are such tensors.
    fn file_hash(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// The names of the outputs in training mode, if they are known before a forward pass, so that
    /// a misspelt loss is found before training.
    fn output_names(&self) -> Option<Vec<String>> {
        None
    }

    /// The hidden state with which `rows` sequences begin, under `trainer.truncated_bptt_steps` or
    /// `trainer.carry_state`. It is added to the batch, and the outputs of the same names take its
    /// place for the next one.
    fn initial_state(&self, _rows: usize, _device: Device) -> Result<NamedTensors> {
        Ok(NamedTensors::default())
    }

    /// Checks a batch's values while they are in host memory, where reading them waits for no GPU.
    #[doc(hidden)]
    fn check_batch(&self, _batch: &Batch, _mode: Mode) -> Result<()> {
        Ok(())
    }

    /// Checks, before training, that the model can take each rank's share of every batch.
    #[doc(hidden)]
    fn check_shares(&mut self, _: &TrainingConfig, _samples: usize, _ranks: usize) -> Result<()> {
        Ok(())
    }

    /// Whether `forward` itself refuses batch norm over one value, so that the engine need not read
    /// the buffers to find out.
    #[doc(hidden)]
    fn checks_batch_norm(&self) -> bool {
        false
    }

    /// This model as a Python model, if it is one.
    #[doc(hidden)]
    fn foreign(&self) -> Option<&dyn ForeignModel> {
        None
    }
}

/// What a forward pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Dropout is on, and batch norm updates its statistics.
    Training,
    /// Dropout is off, and batch norm uses its running statistics.
    Evaluation,
}

/// How a weight changes in training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A parameter that an optimizer changes, unless the run freezes it.
    Trained,
    /// A parameter that never changes.
    Frozen,
    /// A buffer that the forward pass may change, such as batch norm's statistics. These are copied
    /// and exchanged between ranks at every step.
    Buffer,
    /// A buffer that never changes.
    Constant,
}

/// A parameter or a buffer.
#[derive(Debug)]
#[non_exhaustive]
pub struct Weight {
    /// Its name in PyTorch's `state_dict`.
    pub name: String,
    /// Its other names, if it is tied.
    pub aliases: Vec<String>,
    /// The model's own tensor.
    pub tensor: Tensor,
    /// How it changes.
    pub role: Role,
    /// Whether it belongs in `model.safetensors`, as all but PyTorch's non-persistent buffers do.
    pub persistent: bool,
    /// Where `tensor` lies in the whole weight, if it is only this rank's shard.
    #[doc(hidden)]
    pub shard: Option<Shard>,
}

impl Weight {
    /// A persistent weight with one name, which shares `tensor`.
    pub fn new(name: impl Into<String>, tensor: &Tensor, role: Role) -> Self {
        let tensor = tensor.shallow_clone();
        Self { name: name.into(), aliases: Vec::new(), tensor, role, persistent: true, shard: None }
    }

    /// The variables of `store`: the trainable ones in the order of their making, then the buffers.
    pub fn all_in(store: &VarStore) -> Vec<Self> {
        let trainable = store.trainable_variables();
        let mut found: Vec<(usize, Self)> = Vec::new();
        for (name, tensor) in store.variables() {
            let place = trainable.iter().position(|t| t.data_ptr() == tensor.data_ptr());
            let role = match place {
                Some(_) if tensor.requires_grad() => Role::Trained,
                Some(_) => Role::Frozen,
                None => Role::Buffer,
            };
            found.push((place.unwrap_or(usize::MAX), Self::new(name, &tensor, role)));
        }
        found.sort_by(|a, b| (a.0, &a.1.name).cmp(&(b.0, &b.1.name)));
        found.into_iter().map(|(_, weight)| weight).collect()
    }

    /// The shape of the whole weight, also where it is sharded.
    pub(crate) fn whole_shape(&self) -> Vec<usize> {
        let mut shape = crate::arrays::shape_of(&self.tensor);
        self.shard.inspect(|shard| shape[0] = shard.whole_rows);
        shape
    }

    /// Its name, then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }
}

/// Tensors by name, in a fixed order.
#[derive(Debug, Default)]
pub struct NamedTensors(pub Vec<(String, Tensor)>);

impl NamedTensors {
    /// The tensor of that name, if there is one.
    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|(own, _)| *own == name).map(|(_, tensor)| tensor)
    }

    /// The tensor of that name, or an error that lists the names there are.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let names = self.iter().map(|(name, _)| name);
        self.find(name).ok_or_else(|| anyhow!("no tensor \"{name}\"; {}", hint(name, names)))
    }

    /// A shallow clone of each tensor.
    pub(crate) fn share(&self) -> Self {
        self.iter().map(|(name, tensor)| (name, tensor.shallow_clone())).collect()
    }

    /// Each name with its tensor.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }
}

impl<S: Into<String>> FromIterator<(S, Tensor)> for NamedTensors {
    fn from_iter<I: IntoIterator<Item = (S, Tensor)>>(items: I) -> Self {
        Self(items.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
    }
}

impl<S: Into<String>, const N: usize> From<[(S, Tensor); N]> for NamedTensors {
    fn from(items: [(S, Tensor); N]) -> Self {
        items.into_iter().collect()
    }
}
