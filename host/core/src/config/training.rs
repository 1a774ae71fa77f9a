//! The settings of the training loop.

use std::path::PathBuf;

use super::ema::EmaConfig;
use super::flat::Flat;
use super::optimizer::OptimizerConfig;
use super::plugin::PluginConfig;
use super::trainer::TrainerConfig;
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
