//! `[[metric]]`.

use serde::{Deserialize, Serialize};

use super::{Checked, require};

/// A metric over a whole evaluation set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricConfig {
    /// What is computed.
    pub kind: String,
}

impl MetricConfig {
    pub(super) fn check(&self) -> Checked {
        require(!self.kind.is_empty(), "kind", "is missing")
    }
}
