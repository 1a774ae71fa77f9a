//! `summary.json`, which says how a run ended.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::folder::SUMMARY;
use crate::metrics::{Metrics, numbers};
use crate::run::Status;
use crate::storage;
use crate::tracking::feeds::Delivery;
use crate::tracking::record::Mark;

/// How a run ended: `summary.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// How it ended.
    pub status: Status,
    /// The updates made.
    pub step: u64,
    /// The epochs completed.
    pub epoch: u64,
    /// The run's id.
    pub run_id: String,
    /// The last value of each metric.
    #[serde(with = "numbers")]
    pub metrics: Metrics,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// How many records each tracker has taken, and how many it has not.
    #[serde(default)]
    pub trackers: Vec<Delivery>,
}

impl Summary {
    /// A summary without metrics.
    #[doc(hidden)]
    pub fn new(status: Status, run_id: &str, step: u64, epoch: u64) -> Self {
        let (run_id, metrics) = (run_id.into(), Metrics::new());
        Self { status, step, epoch, run_id, metrics, error: None, trackers: Vec::new() }
    }

    /// Writes it to `out`.
    #[doc(hidden)]
    pub fn write(&self, out: &Path) -> Result<()> {
        storage::replace(
            &out.join(SUMMARY),
            (serde_json::to_string_pretty(self)? + "\n").as_bytes(),
        )
    }

    /// Removes the summary of an earlier attempt, which a resumed run makes stale.
    #[doc(hidden)]
    pub fn remove(out: &Path) -> Result<()> {
        let path = out.join(SUMMARY);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove {}", path.display()))
            }
            _ => Ok(()),
        }
    }
}

/// When the summary in `out` was written, if there is one.
pub fn summary_time(out: &Path) -> Option<SystemTime> {
    fs::metadata(out.join(SUMMARY)).and_then(|found| found.modified()).ok()
}

/// Writes the summary of a run whose main rank died at `mark` without writing one.
pub fn summarise_failure(
    out: &Path,
    run_id: &str,
    mark: Mark,
    error: Option<String>,
    trackers: Vec<Delivery>,
) -> Result<()> {
    Summary { error, trackers, ..Summary::new(Status::Failed, run_id, mark.step, mark.epoch) }
        .write(out)
}
