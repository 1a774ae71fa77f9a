//! `[checkpoint]`.

use roundpen_core::config::{Checked, Size, is_default, require};
use serde::{Deserialize, Serialize};

/// `[checkpoint]`. The end of a run always saves one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CheckpointConfig {
    /// Steps between checkpoints. Unset: one after each epoch.
    pub every_n_steps: Option<u64>,
    /// How many of the newest stay; -1 is all.
    pub keep: i64,
    /// What goes to the trackers, as artifacts.
    #[serde(skip_serializing_if = "is_default")]
    pub log_model: LogModel,
    /// The largest file of a sharded model's final weights; by default 5 GB.
    pub max_shard_size: Option<Size>,
}

/// Which weights go to the trackers. Each choice includes the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogModel {
    /// Nothing.
    #[default]
    None,
    /// The final weights.
    Final,
    /// At the end, the checkpoints that hooks have pinned.
    Best,
    /// Every checkpoint, as it is saved.
    All,
}

impl Default for CheckpointConfig {
    fn default() -> Self {
        Self { every_n_steps: None, keep: 3, log_model: LogModel::None, max_shard_size: None }
    }
}

impl CheckpointConfig {
    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        let keep = self.keep;
        require(self.every_n_steps != Some(0), "every_n_steps", "is 0; give 1 or more")?;
        require(keep == -1 || keep > 0, "keep", format!("is {keep}; give 1 or more, or -1 for all"))
    }
}
