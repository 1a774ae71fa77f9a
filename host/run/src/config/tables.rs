//! The run file's tables.

use std::path::PathBuf;

use anyhow::Result;
use roundpen_core::config::{
    EmaConfig, OptimizerConfig, PluginConfig, TrainerConfig, TrainingConfig, is_default,
};
use roundpen_core::metrics::Metrics;
use roundpen_data::config::DataConfig;
use roundpen_loop::CheckpointConfig;
use roundpen_outputs::config::MetricConfig;
use roundpen_torch::config::{FsdpConfig, ModelConfig};
use serde::{Deserialize, Serialize};

/// The settings of a run. Once loaded, every path in it is absolute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct RunConfig {
    /// What trackers call the run; by default the run file's stem.
    pub name: String,
    /// What starting weights, sample order and dropout derive from.
    pub seed: u64,
    /// The run folder; by default `runs/NAME`.
    pub out: PathBuf,
    pub model: ModelConfig,
    pub data: DataConfig,
    pub trainer: TrainerConfig,
    #[serde(skip_serializing_if = "is_default")]
    pub fsdp: FsdpConfig,
    pub checkpoint: CheckpointConfig,
    pub ema: Option<EmaConfig>,
    /// What the model can read and schedulers can set, each with its first value.
    #[serde(skip_serializing_if = "is_default")]
    pub values: Metrics,
    /// Never empty once loaded: the default is one AdamW.
    pub optimizer: Vec<OptimizerConfig>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scheduler: Vec<PluginConfig>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hook: Vec<PluginConfig>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tracker: Vec<PluginConfig>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub metric: Vec<MetricConfig>,
}

impl RunConfig {
    /// Whether Python makes the model or any dataset.
    pub fn needs_python(&self) -> bool {
        let mut sets = self.data.train.iter().chain(&self.data.val).chain(&self.data.test);
        self.model.python.is_some() || sets.any(|set| set.python.is_some())
    }

    /// What the loop and the engine need of it.
    pub fn training(&self) -> Result<TrainingConfig> {
        Ok(TrainingConfig {
            name: self.name.clone(),
            seed: self.seed,
            out: self.out.clone(),
            batch_size: self.data.batch_size,
            shuffle: self.data.shuffle,
            drop_last: self.data.drop_last,
            trainer: self.trainer.clone(),
            optimizer: self.optimizer.clone(),
            ema: self.ema.clone(),
            values: self.values.clone(),
            starting_weights: self.model.weights.clone(),
            model_is_python: self.model.python.is_some(),
            hooks_read_tensors: self.hook.iter().any(|hook| hook.grant.tensors),
            hooks_read_checkpoints: self.hook.iter().any(|hook| hook.grant.checkpoints),
            public: self.without_secrets()?,
            comparable: self.comparable()?,
        })
    }
}
