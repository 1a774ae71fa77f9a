//! What the plugins that follow one metric share.

use roundpen_sdk::prelude::*;

/// Which way a metric gets better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Lower is better.
    #[default]
    Min,
    /// Higher is better.
    Max,
}

impl Mode {
    /// What every finite value is better than.
    pub fn worst(self) -> f64 {
        match self {
            Self::Min => f64::INFINITY,
            Self::Max => f64::NEG_INFINITY,
        }
    }

    /// Whether `value` is better than `other` by more than `margin`. NaN never is.
    pub fn is_better(self, value: f64, other: f64, margin: f64) -> bool {
        match self {
            Self::Min => value + margin < other,
            Self::Max => value - margin > other,
        }
    }
}

/// The event at which a metric has a new value: an epoch's end for a training metric, and the end
/// of validation for any other.
pub fn event_to_check(monitor: &str, on_train_epoch_end: Option<bool>) -> On {
    if on_train_epoch_end.unwrap_or(monitor.starts_with("train/")) {
        On::EpochEnd
    } else {
        On::ValidationEnd
    }
}
