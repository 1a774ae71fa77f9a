//! Tells running text from a file with columns.

use std::path::Path;

use anyhow::Result;

use crate::bytes::Bytes;
use crate::config::TextConfig;
use crate::notes;
use crate::records::{Dialect, Document, FormatHints, Utf8};
use crate::spelling::same_name;

/// How much of a file's start is searched for a header.
const HEADER_BYTES: usize = 1 << 16;
const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// What the run file says about a dataset's files.
pub struct Format<'a> {
    pub config: &'a TextConfig,
    pub dialect: &'a Dialect,
}

impl Format<'_> {
    /// The file's text, or `None` if it has columns.
    pub fn plain_text(&self, path: &Path, bytes: &Bytes) -> Result<Option<Utf8>> {
        if self.config.plain == Some(true) {
            return Utf8::decode(bytes, self.dialect).map(Some);
        }
        let column = self.config.column.as_deref().unwrap_or("text");
        let hints = FormatHints::new(path, self.dialect);
        match Document::open(path, bytes, &hints, &[column])? {
            Document::Plain(text) if !self.has_header(text.as_str()?, column) => Ok(Some(text)),
            _ => Ok(None),
        }
    }

    /// Whether the first line names columns. Prose, too, may start with "Text, images and audio".
    fn has_header(&self, text: &str, column: &str) -> bool {
        const FIX: &str = "if it is running text, set plain = true";
        let start = text[..text.floor_char_boundary(HEADER_BYTES)].trim_start();
        let cells: Vec<&str> =
            start.split(['\r', '\n']).next().unwrap_or("").split(DELIMITERS).collect();
        let has =
            |name: &str| cells.iter().any(|cell| same_name(cell.trim().trim_matches('"'), name));
        if cells.len() < 2 || !has(column) {
            return false;
        }
        if has("label") || has("labels") || self.config.column.is_some() {
            notes::info(format!("its first line is taken for the names of columns; {FIX}"));
            return true;
        }
        let is_prose = cells[1..].iter().any(|cell| cell.starts_with(' ')) || cells[1..] == [""];
        if !is_prose {
            notes::warn(format!(
                "its first line is taken for the names of columns, so only \"{column}\" is read; {FIX}"
            ));
        }
        !is_prose
    }
}
