//! What the loop needs of a model and its optimizers.
//!
//! For each batch of a window, and for each optimizer that is due, the loop calls
//! [`Engine::forward`] and then [`Engine::backward`]. A window ends with [`Engine::reduce`],
//! [`Engine::health`], and [`Engine::update`] or [`Engine::discard`]. Every rank makes the same calls.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::array::{Array, NamedArrays};
use crate::data::{Outputs, Staged, Uploader};
use crate::metrics::{Metrics, Sums};

/// Numbers that are summed over ranks together with the gradients, and so cost no message of
/// their own: signals, flags and metrics.
pub type Rider = [f32; 32];

/// Parameters that share their rates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParameterGroup {
    /// Unique over all optimizers; `lr/NAME` is its metric where there are several groups.
    pub name: String,
    /// The position of its optimizer in the run file.
    pub optimizer: usize,
    /// What schedulers may set: `lr`, and `momentum` (SGD's, or Adam's first beta).
    pub values: Metrics,
}

/// What one training batch is to the engine.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// The position of the optimizer whose loss and parameters count.
    pub optimizer: usize,
    /// Seeds the random operators, such as dropout. It differs by batch and by rank.
    pub seed: u64,
}

/// Whether a window's reduced gradients can be applied. The same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// They can.
    Sound,
    /// A loss or a gradient is NaN or infinite on some rank.
    NonFinite,
    /// Scaled 16-bit gradients overflowed; discarding them lowers the loss scale.
    Overflow,
    /// No rank had any weight in this window.
    Weightless,
}

/// A family of tensors that a hook can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    /// This rank's share of the latest batch.
    Input,
    /// What the model returned for it.
    Output,
    /// Parameters and buffers.
    Weight,
    /// Reduced gradients before clipping, by parameter; there during `before-update` alone.
    Gradient,
}

/// Read-only access to tensors. Each read may wait for the device; none is collective.
pub trait Tensors {
    /// The names in one family, each with its shape.
    fn list(&self, kind: TensorKind) -> Vec<(String, Vec<usize>)>;

    /// A copy of one tensor. An unknown name is an error that lists the known ones.
    fn read(&self, kind: TensorKind, name: &str) -> Result<Array>;

    /// The 2-norm of all reduced gradients before clipping; there during `before-update` alone.
    fn gradient_norm(&self) -> Result<Option<f64>>;
}

/// How an engine hands out its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capture {
    /// As copies, so that training can go on.
    Copy,
    /// In place where it can, which takes no memory. The caller must be done with the arrays
    /// before it calls the engine again.
    Borrow,
}

/// All that an engine needs to go on, valid for any number of ranks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// Parameters and buffers under PyTorch's names.
    pub weights: NamedArrays,
    /// The optimizers' tensors.
    pub optimizer: NamedArrays,
    /// Whatever else, such as the loss scale.
    pub extra: serde_json::Value,
}

/// A model with its optimizers, on one rank.
pub trait Engine: Tensors + Outputs {
    /// The parameter groups, with the values that the run file gives them.
    fn groups(&self) -> Vec<ParameterGroup>;

    /// What must be equal between ranks, and between a checkpoint and the run that resumes it,
    /// such as each parameter's shape.
    fn identity(&self) -> BTreeMap<String, String>;

    /// Whether work is queued on a device, so that reading a number waits for it.
    fn is_asynchronous(&self) -> bool {
        false
    }

    /// What copies batches to the device ahead of their step, if they need copying.
    fn uploader(&self) -> Option<Uploader> {
        None
    }

    /// Runs the model in training mode, and adds its scalars to those that
    /// [`Engine::take_training_sums`] gives. A batch without rows adds nothing.
    fn forward(&mut self, turn: Turn, batch: Staged) -> Result<()>;

    /// Adds the gradient of the last forward pass, times its weight, to the window's. `rider` is
    /// there if the batch closes the window; the reduction then starts, and carries it.
    fn backward(&mut self, rider: Option<&Rider>) -> Result<()>;

    /// Collective: leaves each gradient of `optimizer` as the weighted mean over the window and
    /// the ranks, and gives the sum of all ranks' riders. `rider` is there if the window ended
    /// early, so that no backward pass started the reduction.
    fn reduce(&mut self, optimizer: usize, rider: Option<&Rider>) -> Result<Rider>;

    /// Judges the reduced gradients. Without `wait` an asynchronous engine may say `Sound` unseen;
    /// it must then keep non-finite gradients from the weights by itself, and say `NonFinite` at
    /// the next call that waits, which may come between windows.
    fn health(&mut self, optimizer: usize, wait: bool) -> Result<Health>;

    /// Collective: clips, applies and clears the gradients of `optimizer`, with the current values
    /// in `groups`, which lists the groups of all optimizers. Buffers are then equal on all ranks.
    fn update(&mut self, optimizer: usize, groups: &[ParameterGroup]) -> Result<()>;

    /// Collective: clears the gradients of `optimizer` unapplied. Buffers are then equal on all
    /// ranks, and hold nothing non-finite from this window.
    fn discard(&mut self, optimizer: usize) -> Result<()>;

    /// This rank's weighted sums of the model's scalars (`loss`, `acc`) since the last call.
    fn take_training_sums(&mut self) -> Result<Sums>;

    /// Collective: gives every rank the main rank's buffers until [`Engine::end_evaluation`].
    /// It may fall inside a window, which must not notice.
    fn begin_evaluation(&mut self) -> Result<()>;

    /// Runs the model in evaluation mode, without gradients. A batch without rows adds nothing.
    fn evaluate(&mut self, seed: u64, batch: Staged) -> Result<()>;

    /// This rank's weighted sums of the model's scalars in evaluation since the last call.
    fn take_evaluation_sums(&mut self) -> Result<Sums>;

    /// Returns to training.
    fn end_evaluation(&mut self) -> Result<()>;

    /// Collective, between windows: the state on the main rank, and `None` elsewhere.
    fn snapshot(&mut self, capture: Capture) -> Result<Option<Snapshot>>;

    /// A copy of the weights as [`Engine::snapshot`] would give them, at any moment and on any one rank.
    fn snapshot_weights(&self) -> Result<NamedArrays>;

    /// Takes up a snapshot, on every rank. Without optimizer tensors it takes the weights alone.
    fn restore(&mut self, snapshot: Snapshot) -> Result<()>;

    /// This rank's weights as `model.safetensors` holds them, [borrowed](Capture::Borrow).
    fn final_weights(&self) -> Result<NamedArrays>;

    /// Figures about the device, such as its memory in use, named without a prefix.
    fn device_metrics(&self) -> Metrics {
        Metrics::new()
    }
}
