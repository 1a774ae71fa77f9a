//! The `tokens` source.

use roundpen_core::config::{Checked, require};
use serde::{Deserialize, Serialize};

use super::files::Files;

/// The longest sample of tokens that a source gives.
pub(crate) const MAX_TOKENS: usize = 1 << 24;

/// Token ids, one after another, cut into samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokensConfig {
    /// Bare little-endian ids, or a `.npy` file.
    pub file: Files,
    /// The type of each id; a `.npy` file says so itself.
    pub dtype: Option<TokenType>,
    /// Tokens in a sample.
    pub length: usize,
}

impl TokensConfig {
    pub(super) fn check(&self) -> Checked {
        let problem = format!("is {}; give 1 to {MAX_TOKENS}", self.length);
        require((1..=MAX_TOKENS).contains(&self.length), "length", problem)
    }
}

/// How a token id is stored, under NumPy's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum TokenType {
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int16,
    Int32,
    Int64,
}
