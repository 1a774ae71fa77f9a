//! A run's identity, and how it ended.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The identity of a run. All but `rank` is the main rank's, on every rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunInfo {
    /// Unique, and kept on resume: 32 hexadecimal digits.
    pub id: String,
    /// The run file's `name`.
    pub name: String,
    /// The main rank's run folder.
    pub folder: PathBuf,
    /// The run file's `seed`.
    pub seed: u64,
    /// This process's rank, from 0.
    pub rank: usize,
    /// How many ranks there are, on all nodes.
    pub ranks: usize,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It reached its last step, epoch or second.
    Finished,
    /// A hook asked it to stop.
    Stopped,
    /// A signal stopped it, with a checkpoint saved.
    Interrupted,
    /// It met an error.
    Failed,
}

impl Status {
    /// The word in `summary.json`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Stopped => "stopped",
            Self::Interrupted => "interrupted",
            Self::Failed => "failed",
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
