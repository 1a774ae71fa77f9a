//! The loop's own state between two updates, which is all that a checkpoint keeps of it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::data::Position;
use crate::engine::ParameterGroup;
use crate::metrics::{Metrics, Sums, numbers};
use crate::progress::Progress;

/// The same on every rank, `seconds` apart. Randomness is absent because it derives from the seed
/// and the progress.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct State {
    pub progress: Progress,
    /// Whether the current epoch has had its `epoch-start`.
    pub in_epoch: bool,
    pub position: Position,
    /// The updates that each optimizer has applied.
    pub updates: Vec<u64>,
    /// The windows whose gradients were not finite, and were dropped.
    pub non_finite_windows: u64,
    /// The groups with the run file's values.
    pub initial_groups: Vec<ParameterGroup>,
    /// The groups with the values of the coming update.
    pub groups: Vec<ParameterGroup>,
    /// How many batches the run had made at its latest validation.
    pub validated_after: Option<u64>,
    /// Whether a hook has asked to stop; the minimum steps or epochs may hold that back.
    pub stop_requested: bool,
    pub out_of_time: bool,
    /// Training time over all attempts.
    pub seconds: f64,
    /// The latest value of each metric, which hooks and schedulers read.
    #[serde(with = "numbers")]
    pub metrics: Metrics,
    /// The last value of each metric in the journal.
    #[serde(with = "numbers")]
    pub logged: Metrics,
    pub since_logged: Sums,
    pub this_epoch: Sums,
    /// The metrics that have a place in the rider. Having one changes their rounding.
    pub rider_names: Vec<String>,
    /// The checkpoints that each hook wants spared.
    pub kept: BTreeMap<String, Vec<String>>,
}

impl State {
    pub fn new(groups: Vec<ParameterGroup>, optimizers: usize) -> Self {
        Self {
            updates: vec![0; optimizers],
            initial_groups: groups.clone(),
            groups,
            ..Self::default()
        }
    }

    /// The checkpoints that any hook wants spared.
    pub fn spared(&self) -> BTreeSet<String> {
        self.kept.values().flatten().cloned().collect()
    }
}
