//! What the engine needs of a model or an optimizer that lives in Python.

use std::any::Any;

use anyhow::Result;
use roundpen_core::engine::{Listener, ManualOptimization};
use roundpen_core::metrics::Metrics;

use crate::pass::{Mode, NamedTensors};
use crate::weight::Weight;

/// What such a model does beyond [`Model`](crate::Model).
pub trait ForeignModel: Listener {
    /// In place of [`Model::forward`](crate::Model::forward).
    fn run(&self, pass: Pass<'_>) -> Result<NamedTensors>;

    /// Called once nothing needs the latest pass's graph any more.
    fn end_pass(&self) -> Result<()>;

    /// As [`Engine::manual_optimization`](roundpen_core::engine::Engine::manual_optimization).
    fn manual_optimization(&self) -> Option<&dyn ManualOptimization>;

    /// Sets the named values that its code reads.
    fn set_values(&self, values: &Metrics) -> Result<()>;

    /// Before a batch: keeps the hidden state that the last one left, or drops it.
    fn carry_state(&self, continues: bool, mode: Mode) -> Result<()>;

    /// The persistent buffers that have appeared or changed their shape since
    /// [`Model::weights`](crate::Model::weights), and so are part of [`ForeignModel::save`].
    fn reshaped_buffers(&self) -> Result<Vec<Weight>>;

    /// This rank's state beyond the weights; empty if there is none.
    fn save(&self) -> Result<Vec<u8>>;

    /// Restores a saved state, after the weights.
    fn restore(&self, state: &[u8]) -> Result<()>;
}

/// In manual optimization: the output that is NaN if the step's gradients were not finite, else 0.
pub const MANUAL_OUTCOME: &str = "";

/// One forward pass. libtorch's generators are seeded, and the gradient mode and autocast are set.
pub struct Pass<'a> {
    /// The batch, if a Python dataset made it.
    pub object: Option<&'a (dyn Any + Send + Sync)>,
    /// Otherwise, its tensors.
    pub tensors: &'a NamedTensors,
    /// Its samples; 0 for a stand-in.
    pub samples: usize,
    /// Training or evaluation.
    pub mode: Mode,
    /// For Python's `random` and NumPy.
    pub seed: u64,
}

/// An optimizer that applies the `grad` of its parameters.
pub trait ForeignOptimizer {
    /// The name of its algorithm.
    fn kind(&self) -> String;

    /// Its parameter groups.
    fn groups(&self) -> Result<Vec<ForeignGroup>>;

    /// Makes one update, with these values for its groups.
    fn step(&self, values: &[Metrics]) -> Result<()>;

    /// Its tensors, each named after its parameter, and the rest of its state.
    fn save(&self) -> Result<(NamedTensors, Vec<u8>)>;

    /// The names of the tensors that belong to the rest of a saved state.
    fn tensor_names(&self, rest: &[u8]) -> Result<Vec<String>>;

    /// Restores a saved state.
    fn restore(&self, tensors: NamedTensors, rest: &[u8]) -> Result<()>;
}

/// A parameter group of a [`ForeignOptimizer`].
pub struct ForeignGroup {
    /// Unique in the run.
    pub name: String,
    /// What schedulers may set.
    pub values: Metrics,
    /// The names of its parameters.
    pub parameters: Vec<String>,
}
