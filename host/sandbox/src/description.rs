//! What a plugin says about itself.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use roundpen_core::suggest;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::fault::{Fault, FaultKind};

/// A plugin's answer to `describe`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    /// What it does.
    pub summary: String,
    /// The keys of its `config` table; `None` if it does not list them.
    pub config: Option<Vec<Setting>>,
    /// The grants that it asks for.
    pub grants: AskedGrants,
    /// Whether a scheduler is to see `weight_decay` and the named values.
    pub all_values: bool,
    /// Settings with which it works, for checks and docs.
    pub example: Option<Map<String, Value>>,
    /// What the mock server should answer during checks.
    pub example_answer: Option<Value>,
    /// The mock server's routes, for an API of several endpoints. The check reads them.
    pub example_routes: Option<Value>,
    /// Values for its variables during checks.
    pub example_env: Option<BTreeMap<String, String>>,
    /// What a tracker says of whoever reads its output.
    pub service_traits: ServiceTraits,
}

/// What a check cannot find out about a tracker's service, or about the reader of its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceTraits {
    /// Whether it can take back the steps that a resume makes void.
    pub rewind: bool,
    /// Whether it keeps one copy of a value that it is given twice.
    pub deduplicate: bool,
    /// Whether it can hold NaN and the infinities.
    pub non_finite: bool,
}

impl Default for ServiceTraits {
    fn default() -> Self {
        Self { rewind: true, deduplicate: false, non_finite: true }
    }
}

/// One key of a plugin's `config` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setting {
    /// The key.
    pub name: String,
    /// Its type, in words.
    #[serde(rename = "type")]
    pub kind: String,
    /// What it means.
    pub doc: String,
    /// Whether it must be given.
    pub required: bool,
    /// Its value where it is not given.
    pub default: Option<Value>,
}

/// The grants that a plugin asks for. They tell people what to grant, and give it nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AskedGrants {
    /// Origins, or words that say which.
    pub http: Vec<String>,
    /// Names of environment variables.
    pub env: Vec<String>,
    /// Whether it reads tensors.
    pub tensors: bool,
    /// Whether it reads checkpoints.
    pub checkpoints: bool,
}

impl Description {
    pub(crate) fn parse(json: &str) -> Result<Self, Fault> {
        serde_json::from_str(json).map_err(|error| {
            Fault::contract(format!("describe gave no JSON object of the contract's form: {error}"))
        })
    }

    /// Refuses a key that the plugin does not list.
    pub(crate) fn check_keys(&self, config: &Map<String, Value>) -> Result<()> {
        let Some(settings) = &self.config else { return Ok(()) };
        let known = || settings.iter().map(|setting| setting.name.as_str());
        if let Some(key) = config.keys().find(|key| known().all(|name| name != *key)) {
            let hint = suggest::hint(key, known());
            bail!(Fault::new(FaultKind::Refused, format!("unknown key \"{key}\"; {hint}")));
        }
        Ok(())
    }
}
