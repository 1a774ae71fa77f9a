//! Tells the formats apart, and reads each through one interface.

use std::path::Path;

use anyhow::{Context, Result, bail};
use roundpen_core::suggest;
use serde::Serialize;

use super::cell::{Position, Visit};
use super::delimited::Delimited;
use super::encoding::Utf8;
use super::json::Json;
use super::parquet::{self, Parquet};
use super::sharded::Sharded;
use crate::bytes::Bytes;
use crate::spelling::same_name;

/// What the path and the run file say about a file's format.
#[derive(Serialize)]
pub struct FormatHints<'a> {
    /// In lower case, and without `.gz`.
    extension: String,
    delimiter: Option<char>,
    encoding: Option<&'a str>,
}

impl<'a> FormatHints<'a> {
    /// The hints for the file at `path`.
    pub fn new(path: &Path, delimiter: Option<char>, encoding: Option<&'a str>) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let extension = name.trim_end_matches(".gz").rsplit_once('.').map_or("", |split| split.1);
        Self { extension: extension.to_owned(), delimiter, encoding }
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
        let text = Utf8::decode(path, bytes, hints.encoding)?;
        let whole = text.as_str()?;
        let first_line = whole.trim_start().split(['\r', '\n']).next().unwrap_or("");
        let is_wanted = |cell: &str| wanted.iter().any(|w| same_name(cell.trim_matches('"'), w));
        let marks = [',', ';', '\t', '|'];
        let has_header = first_line.contains(marks) && first_line.split(marks).any(is_wanted);
        Ok(match &*hints.extension {
            "json" | "jsonl" | "ndjson" => Self::Records(Records::Json(Json::new(text)?)),
            _ if Json::fits(whole) => Self::Records(Records::Json(Json::new(text)?)),
            "csv" | "tsv" => Self::Records(Self::Plain(text).into_records(hints, wanted)?),
            _ if has_header => Self::Records(Self::Plain(text).into_records(hints, wanted)?),
            _ => Self::Plain(text),
        })
    }

    /// For callers that need columns: takes plain text as delimited.
    pub fn into_records(self, hints: &FormatHints, wanted: &[&str]) -> Result<Records> {
        match self {
            Self::Records(records) => Ok(records),
            Self::Plain(text) => {
                Ok(Records::Delimited(Delimited::new(text, hints.delimiter, wanted)?))
            }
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

    /// The position of a column, if it is there: by its exact name, or else a similar one.
    pub fn find(&self, name: &str) -> Result<Option<usize>> {
        let tests: [fn(&str, &str) -> bool; 2] = [|a, b| a == b, same_name];
        for is_same in tests {
            let columns = self.columns().iter().enumerate();
            let mut found =
                columns.filter(|(_, own)| !own.is_empty() && is_same(own, name)).map(|(at, _)| at);
            match (found.next(), found.next()) {
                (Some(first), Some(second)) => bail!(
                    "columns {} and {} are both named \"{name}\"; rename one",
                    first + 1,
                    second + 1
                ),
                (None, _) => {}
                (only, None) => return Ok(only),
            }
        }
        Ok(None)
    }

    /// Whether no row has anything in `column`, as where labels are yet to be predicted.
    pub fn is_blank(&self, column: usize) -> Result<bool> {
        let mut is_blank = true;
        self.for_each(&[column], &mut |_, cells| {
            is_blank &= cells[0].is_blank();
            Ok(())
        })?;
        Ok(is_blank)
    }

    /// The position of a column that must be there.
    pub fn column(&self, name: &str) -> Result<usize> {
        self.find(name)?.with_context(|| {
            let named = self.columns().iter().filter(|own| !own.is_empty()).map(String::as_str);
            let closest = suggest::closest(name, named.clone());
            let others = named.filter(|own| Some(*own) != closest);
            let hint = suggest::hint(name, closest.into_iter().chain(others).take(30));
            format!("it has no column \"{name}\"; {hint}")
        })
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
        read.with_context(|| format!("{position}, column \"{}\"", self.columns()[column]))
    }
}
