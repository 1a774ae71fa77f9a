//! What a forward pass takes and gives.

use anyhow::{Result, anyhow};
use roundpen_core::suggest::hint;
use tch::Tensor;

/// What a forward pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Dropout is on, and batch norm updates its statistics.
    Training,
    /// Dropout is off, and batch norm uses its running statistics.
    Evaluation,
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
