//! The `text` source.

use std::path::PathBuf;

use roundpen_core::config::{Checked, require};
use serde::{Deserialize, Serialize};

use super::files::Files;
use super::table::{Task, check_classes, check_separators};
use super::tokens::MAX_TOKENS;

/// Text to tokenize. Validation and test sets take what they leave out from the training set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TextConfig {
    /// JSON Lines, Parquet, CSV or plain text.
    pub file: Files,
    /// A `tokenizer.json`.
    pub tokenizer: Option<PathBuf>,
    /// The column of text; by default `text`.
    pub column: Option<String>,
    /// A second column of text, for tasks on pairs.
    pub pair: Option<String>,
    /// The column of labels; by default `label` or `labels`, where there is one.
    pub target: Option<String>,
    /// By default `language-model` without a column of labels, and otherwise what they suggest.
    pub task: Option<Task>,
    /// The name of each class, by number; by default the training set's labels, sorted.
    pub classes: Option<Vec<String>>,
    /// Where a sample is truncated, or how long a packed block is.
    pub max_length: Option<usize>,
    /// Pads each batch's length up to a multiple of this, so that a GPU sees few different shapes.
    pub pad_to_multiple_of: Option<usize>,
    /// The token that pads short samples.
    pub pad_token: Option<String>,
    /// The token that ends each packed document; `""` for none.
    pub eos_token: Option<String>,
    /// What separates cells; by default detected.
    pub delimiter: Option<char>,
    /// Whether quotes enclose cells; by default detected.
    pub quoting: Option<bool>,
    /// The decimal mark of labels; by default detected.
    pub decimal: Option<char>,
    /// The file's encoding; by default detected.
    pub encoding: Option<String>,
    /// Whether the file is running text, whatever its first line looks like.
    pub plain: Option<bool>,
    /// Not read from the run file; see `DataConfig::set_model_tokens`.
    #[serde(skip)]
    pub model_tokens: ModelTokens,
}

/// The ids of special tokens in a `transformers` model's config.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ModelTokens {
    pub pad_token_id: Option<u32>,
    pub eos_token_id: Option<u32>,
}

impl TextConfig {
    pub(super) fn check(&self) -> Checked {
        let fits = self.max_length.is_none_or(|length| (2..=MAX_TOKENS).contains(&length));
        require(fits, "max_length", format!("must be from 2 to {MAX_TOKENS}"))?;
        require(self.pad_to_multiple_of != Some(0), "pad_to_multiple_of", "is 0; give 1 or more")?;
        if self.task == Some(Task::LanguageModel) {
            for (key, value) in [("target", &self.target), ("pair", &self.pair)] {
                require(value.is_none(), key, "has no use in a language model; remove it")?;
            }
        }
        if self.plain == Some(true) {
            let columns = [&self.column, &self.pair, &self.target];
            let has_labels =
                self.classes.is_some() || self.task.is_some_and(|task| task != Task::LanguageModel);
            let has_columns =
                has_labels || self.delimiter.is_some() || columns.iter().any(|name| name.is_some());
            require(
                !has_columns,
                "plain",
                "means that there are no columns or labels; remove it, or the keys for them",
            )?;
        }
        check_classes(self.classes.as_deref(), self.task)?;
        check_separators(self.delimiter, self.decimal)
    }
}
