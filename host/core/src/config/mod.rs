//! The run file.

mod complete;
mod data;
mod deserialize;
mod load;
mod metric;
mod model;
mod optimizer;
mod overrides;
mod plugin;
mod public;
mod trainer;
mod values;

use std::path::PathBuf;

pub use data::*;
pub use load::RunFile;
pub use metric::*;
pub use model::*;
pub use optimizer::*;
pub use overrides::Override;
pub use plugin::*;
pub use public::{Flat, differences};
use serde::{Deserialize, Serialize};
pub use trainer::*;
pub use values::{Amount, Seconds, Size};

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
    pub checkpoint: CheckpointConfig,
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

/// Refuses `key` unless `holds`.
fn require(holds: bool, key: &str, problem: impl Into<String>) -> Checked {
    if holds { Ok(()) } else { Err(Mistake { key: key.into(), problem: problem.into() }) }
}

/// Puts the key of a mistake under `table`.
fn within(table: &str, checked: Checked) -> Checked {
    checked.map_err(|Mistake { key, problem }| {
        let key = if key.is_empty() { table.into() } else { format!("{table}.{key}") };
        Mistake { key, problem }
    })
}
