//! What later tables inherit from the run's first.

use serde::{Deserialize, Serialize};

use super::features::Feature;
use crate::config::Missing;
use crate::records::Labels;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inherited {
    pub(super) features: Vec<Feature>,
    pub(super) target: Option<(String, Labels)>,
    pub(super) missing: Option<Missing>,
    /// The file's encoding, unless it is UTF-8 or UTF-16.
    pub(super) encoding: Option<String>,
}
