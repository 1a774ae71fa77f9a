//! The `records` source.

use std::collections::BTreeMap;

use roundpen_core::config::{Checked, require};
use serde::{Deserialize, Serialize};

use super::files::Files;
use super::tokens::MAX_TOKENS;

/// Rows whose columns are numbers or lists of them. Validation and test sets take what they leave
/// out from the training set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordsConfig {
    /// A Parquet or JSON Lines file, or its shards.
    pub file: Files,
    /// The columns that become tensors; by default all that hold numbers.
    pub columns: Option<Vec<String>>,
    /// What pads each column's short lists; by default 0, or -100 for whole-number `labels`.
    pub pad: Option<BTreeMap<String, f64>>,
    /// Pads each batch's lengths up to a multiple of this, so that a GPU sees few different shapes.
    pub pad_to_multiple_of: Option<usize>,
    /// The encoding of a JSON Lines file; by default detected.
    pub encoding: Option<String>,
}

impl RecordsConfig {
    pub(super) fn check(&self) -> Checked {
        let is_empty = self.columns.as_ref().is_some_and(Vec::is_empty);
        require(!is_empty, "columns", "is empty; list the columns or remove it")?;
        let fits = self.pad_to_multiple_of.is_none_or(|size| (1..=MAX_TOKENS).contains(&size));
        require(fits, "pad_to_multiple_of", format!("must be from 1 to {MAX_TOKENS}"))
    }
}
