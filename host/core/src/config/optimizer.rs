//! `[[optimizer]]`.

use serde::{Deserialize, Serialize};

use super::{Checked, require};

/// One optimizer, with torch's argument names. What is unset has torch's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OptimizerConfig {
    /// The algorithm.
    pub kind: OptimizerKind,
    /// What schedulers and metrics call it. Once loaded: unique, and by default its kind.
    pub name: String,
    /// It runs in every nth window.
    pub frequency: Option<u64>,
    /// The learning rate.
    pub lr: Option<f64>,
}

impl OptimizerConfig {
    pub(super) fn check(&self) -> Checked {
        require(self.frequency != Some(0), "frequency", "is 0; give 1 or more")?;
        let lr = self.lr.unwrap_or(0.0);
        require(lr.is_finite() && lr >= 0.0, "lr", format!("is {lr}; give 0 or more"))
    }
}

/// An optimizer's algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum OptimizerKind {
    Sgd,
    Adam,
    #[default]
    AdamW,
}

impl OptimizerKind {
    /// Its name in a run file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sgd => "sgd",
            Self::Adam => "adam",
            Self::AdamW => "adamw",
        }
    }
}
