//! `state.json`: all of a checkpoint but its tensors.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::config::Flat;
use crate::session::State;
use crate::tracking::Mark;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub run_id: String,
    /// The run file, as `RunConfig::comparable` gives it.
    pub settings: Flat,
    /// What the engine requires to be equal.
    pub model: Flat,
    pub rows_per_update: u64,
    pub training_rows: Option<usize>,
    pub state: State,
    /// The engine's own values, such as the loss scale.
    pub engine: serde_json::Value,
    pub schedulers: BTreeMap<String, Bytes>,
    pub ranks: Vec<RankState>,
}

/// What each rank has of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankState {
    /// Where its journal stood.
    pub journal: Mark,
    pub hooks: BTreeMap<String, Bytes>,
}

/// A plugin's state, as Base64.
#[derive(Clone, Debug)]
pub(crate) struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        STANDARD
            .decode(String::deserialize(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}
