//! A model's parameters and buffers.

use roundpen_core::weights::Shard;
use tch::Tensor;
use tch::nn::VarStore;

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
