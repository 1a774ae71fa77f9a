//! Tells the formats apart, and reads each through one interface.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::cell::{Position, Visit, excerpt};
use super::columns::ColumnIndex;
use super::delimited::Delimited;
use super::encoding::Utf8;
use super::json::Json;
use super::parquet::{self, Parquet};
use super::sharded::Sharded;
use super::unpack;
use crate::bytes::Bytes;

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

/// A file of rows.
pub enum Records {
    Delimited(Delimited),
    Json(Json),
    Parquet(Parquet),
    Sharded(Box<Sharded>),
}

/// A file of rows, or plain text without columns.
pub enum Document {
    Records(Records),
    Plain(Utf8),
}

impl Document {
    /// Opens a file by its content and extension. A header row has one of the `wanted` names.
    pub fn open(path: &Path, bytes: &Bytes, hints: &FormatHints, wanted: &[&str]) -> Result<Self> {
        if bytes.starts_with(parquet::MAGIC) {
            return Ok(Self::Records(Records::Parquet(Parquet::open(path, bytes)?)));
        }
        if hints.extension == "parquet" {
            bail!("this is no Parquet file: it does not start with PAR1");
        }
        let text = Utf8::decode(bytes, hints.dialect)?;
        let whole = text.as_str()?;
        Ok(match &*hints.extension {
            "json" | "jsonl" | "ndjson" => Self::Records(Records::Json(Json::new(text)?)),
            _ if Json::starts_with_object(whole) => Self::Records(Records::Json(Json::new(text)?)),
            "csv" | "tsv" => Self::Records(Self::Plain(text).into_records(hints, wanted)?),
            _ => Self::Plain(text),
        })
    }

    /// For callers that need columns: takes plain text as delimited.
    pub fn into_records(self, hints: &FormatHints, wanted: &[&str]) -> Result<Records> {
        match self {
            Self::Records(records) => Ok(records),
            Self::Plain(text) => Ok(Records::Delimited(Delimited::new(text, hints, wanted)?)),
        }
    }
}

impl Records {
    /// The name of each column; empty for one to skip.
    pub fn columns(&self) -> &[String] {
        match self {
            Self::Delimited(file) => &file.columns,
            Self::Json(file) => &file.columns,
            Self::Parquet(file) => &file.columns,
            Self::Sharded(shards) => shards.first.columns(),
        }
    }

    /// The position of a column, if it is there. For many, make a [`ColumnIndex`].
    pub fn find(&self, name: &str) -> Result<Option<usize>> {
        ColumnIndex::new(self.columns()).find(name)
    }

    /// The position of a column that must be there.
    pub fn column(&self, name: &str) -> Result<usize> {
        ColumnIndex::new(self.columns()).require(name)
    }

    /// The name of the first file's encoding, if it is text, and neither UTF-8 nor UTF-16.
    pub fn legacy_encoding(&self) -> Option<String> {
        match self.first_shard() {
            Self::Delimited(file) => file.text.legacy_encoding(),
            Self::Json(file) => file.text.legacy_encoding(),
            _ => None,
        }
    }

    /// Visits each row's cells at `columns`, in that order.
    pub fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
        match self {
            Self::Delimited(file) => file.for_each(columns, visit),
            Self::Json(file) => file.for_each(columns, visit),
            Self::Parquet(file) => file.for_each(columns, visit),
            Self::Sharded(shards) => shards.for_each(columns, visit),
        }
    }

    /// Adds the row and column to any error in reading a cell.
    pub fn at<T>(&self, position: Position, column: usize, read: Result<T>) -> Result<T> {
        read.with_context(|| format!("{position}, column \"{}\"", excerpt(&self.columns()[column])))
    }
}
