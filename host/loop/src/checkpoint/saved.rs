//! `state.json`: all of a checkpoint but its tensors.

use std::collections::{BTreeMap, BTreeSet};

use roundpen_core::config::{Flat, is_default};
use roundpen_core::plugin::{Arrays, Requests};
use roundpen_core::progress::Progress;
use roundpen_core::storage::Bytes;
use roundpen_core::tracking::Mark;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::batches::Position;
use crate::cadence::EpochPosition;
use crate::metric_log::LogState;
use crate::schedulers::ScheduleState;
use crate::stop::StopState;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub run_id: String,
    /// `TrainingConfig::comparable`.
    pub settings: Flat,
    /// What the engine requires to be equal.
    pub model: Flat,
    pub rows_per_update: u64,
    pub training_rows: Option<usize>,
    pub state: LoopState,
    /// The engine's own values, such as the loss scale.
    pub engine: serde_json::Value,
    pub schedulers: PluginStates,
    pub ranks: Vec<RankState>,
}

/// The state of each part of the loop between two steps. It is the same on every rank, the training
/// time apart. Randomness is absent because it derives from the seed and the progress.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LoopState {
    pub progress: Progress,
    pub in_epoch: bool,
    pub position: Position,
    /// How many splits are used up of the batch that follows `position`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub splits: u64,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub frozen_groups: BTreeSet<String>,
    #[serde(rename = "non_finite_windows")]
    pub non_finite_updates: u64,
    pub validated_after: Option<u64>,
    #[serde(flatten)]
    pub schedule: ScheduleState,
    #[serde(flatten)]
    pub stop: StopState,
    #[serde(flatten)]
    pub log: LogState,
    #[serde(rename = "kept")]
    pub pins: BTreeMap<String, Vec<String>>,
    /// The validation that a signal cut short. A resumed run begins with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_validation: Option<PendingValidation>,
    /// Format 1 requires this list. It is written empty, and never used.
    #[serde(rename = "rider_names")]
    pub unused_names: Vec<String>,
}

/// What each rank has of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankState {
    /// Where its journal stood.
    pub journal: Mark,
    pub hooks: PluginStates,
    /// What each hook has added to sums that are yet to be taken.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub addends: BTreeMap<String, Arrays>,
    /// The state of its training set, if that keeps any.
    #[serde(default, skip_serializing_if = "Bytes::is_empty")]
    pub data: Bytes,
}

/// Each plugin's state by its name, stored as Base64.
#[derive(Clone, Debug)]
pub(crate) struct PluginStates(pub BTreeMap<String, Vec<u8>>);

impl Serialize for PluginStates {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, state)| (name, Bytes(state.clone()))))
    }
}

impl<'de> Deserialize<'de> for PluginStates {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let states = BTreeMap::<String, Bytes>::deserialize(deserializer)?.into_iter();
        Ok(Self(states.map(|(name, Bytes(state))| (name, state)).collect()))
    }
}

/// Where the loop stood when it began a validation after an update.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PendingValidation {
    pub at: EpochPosition,
    pub requests: Requests,
    /// For each scheduler, the steps that wait for this validation.
    pub waiting_steps: Vec<u64>,
}
