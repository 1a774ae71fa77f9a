//! The settings that several crates read, and the means to check a table.
//!
//! A table that one crate alone reads is defined there, and `roundpen-run` composes the run file.

mod deserialize;
mod ema;
mod factory;
mod flat;
mod optimizer;
mod plugin;
mod secrets;
mod source;
mod trainer;
mod values;

use std::path::PathBuf;

pub use deserialize::{Problem, deserialize};
pub use ema::EmaConfig;
pub use factory::{Arguments, Factory};
pub use flat::{Flat, differences, flatten};
pub use optimizer::*;
pub use plugin::*;
pub use secrets::drop_secrets;
pub use trainer::*;
pub use values::{Amount, Seconds, Size};

use crate::metrics::Metrics;

/// What the loop and the engine need of a run file, once it is complete and checked.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct TrainingConfig {
    pub name: String,
    pub seed: u64,
    pub out: PathBuf,
    /// Samples of a batch, over all ranks.
    pub batch_size: usize,
    pub shuffle: bool,
    pub drop_last: bool,
    pub trainer: TrainerConfig,
    pub optimizer: Vec<OptimizerConfig>,
    pub ema: Option<EmaConfig>,
    /// `[values]`: what the model can read and schedulers can set, each with its first value.
    pub values: Metrics,
    /// `model.weights`.
    pub starting_weights: Option<PathBuf>,
    /// Whether the model lives in Python. Its `forward` may then hold collectives, so a rank without
    /// samples runs it on a dummy batch.
    pub model_is_python: bool,
    /// Whether any hook is granted tensors.
    pub hooks_read_tensors: bool,
    /// Whether any hook is granted checkpoints.
    pub hooks_read_checkpoints: bool,
    /// The whole run file as it may be stored and shown: without passwords and tokens.
    pub public: toml::Table,
    /// The settings that do not depend on where the run executes, to compare between ranks and on
    /// resume. Paths are reduced to their file names.
    pub comparable: Flat,
}

impl TrainingConfig {
    /// The position of the optimizer whose learning rates a scheduler sets.
    pub fn optimizer_of(&self, scheduler: &PluginConfig) -> usize {
        let named = |o: &OptimizerConfig| Some(&o.name) == scheduler.optimizer.as_ref();
        self.optimizer.iter().position(named).unwrap_or(0)
    }

    /// Samples that one update covers, over all ranks.
    pub fn rows_per_update(&self) -> u64 {
        (self.batch_size as u64).saturating_mul(self.trainer.accumulate_grad_batches)
    }
}

/// A setting that is wrong although its type is right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// The dotted key, from the table that was checked.
    pub key: String,
    /// What is wrong, and the fix.
    pub problem: String,
}

/// The result of checking a table.
pub type Checked = Result<(), Mistake>;

/// Fails with `problem` for `key` unless the condition `holds`.
pub fn require(holds: bool, key: &str, problem: impl Into<String>) -> Checked {
    if holds { Ok(()) } else { Err(Mistake { key: key.into(), problem: problem.into() }) }
}

/// Puts the key of a mistake under `table`.
pub fn within(table: &str, checked: Checked) -> Checked {
    checked.map_err(|Mistake { key, problem }| {
        let key = if key.is_empty() { table.into() } else { format!("{table}.{key}") };
        Mistake { key, problem }
    })
}

/// For leaving a setting out of what is stored and compared while it has its default.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
