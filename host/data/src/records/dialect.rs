//! What is known of a file's format before it is read.

use std::path::Path;

use serde::Serialize;

use super::unpack;

/// How a text file is to be read. What is `None` is detected.
#[derive(Clone, Default, Serialize)]
pub struct Dialect {
    pub delimiter: Option<char>,
    /// Whether quotes enclose cells.
    pub quoting: Option<bool>,
    pub encoding: Option<String>,
    /// What a file that is not UTF-8 is taken for, in place of a guess.
    pub training_encoding: Option<String>,
    /// Whether an empty row among the data is visited, as a prediction needs it to be.
    pub keeps_empty_rows: bool,
}

/// What the path and the run file say about a file's format.
pub struct FormatHints<'a> {
    /// In lower case, and without that of a compression.
    pub(super) extension: String,
    pub(super) dialect: &'a Dialect,
}

impl<'a> FormatHints<'a> {
    /// The hints for the file at `path`.
    pub fn new(path: &Path, dialect: &'a Dialect) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let mut extensions = name.split_once('.').map_or("", |split| split.1).rsplit('.');
        let extension = extensions.find(|part| !unpack::EXTENSIONS.contains(part));
        Self { extension: extension.unwrap_or_default().into(), dialect }
    }
}
