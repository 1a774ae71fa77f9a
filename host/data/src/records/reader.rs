//! Tells the formats apart, and reads one file or several shards through one interface.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::cell::{Position, Visit};
use super::columns::ColumnIndex;
use super::delimited::Delimited;
use super::dialect::{Dialect, FormatHints};
use super::encoding::Utf8;
use super::json::Json;
use super::parquet::{self, Parquet};
use crate::bytes::Bytes;
use crate::notes;
use crate::shards::Shards;
use crate::spelling::excerpt;

/// How many different notes the shards after the first may add to the log.
const MAX_NOTES: usize = 10;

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
    /// The rows of all `shards`, in order. A header row has one of the `wanted` names.
    pub fn of_shards(shards: &Shards, dialect: &Dialect, wanted: &[&str]) -> Result<Self> {
        let wanted = wanted.iter().map(|&name| name.to_owned()).collect();
        let mut format = Format { dialect: dialect.clone(), wanted };
        let (path, bytes) = shards.first();
        let first = shards.in_shard(path, || format.open(path, bytes))?;
        if shards.iter().len() == 1 {
            return Ok(first);
        }
        format.dialect.training_encoding =
            first.legacy_encoding().or(format.dialect.training_encoding);
        Ok(Self::Sharded(Box::new(Sharded { first, shards: shards.clone(), format })))
    }

    /// The file that gives the columns.
    pub fn first_shard(&self) -> &Self {
        if let Self::Sharded(shards) = self { &shards.first } else { self }
    }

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

/// Shards whose columns are those of the first. The others have them by name, in any order.
pub struct Sharded {
    first: Records,
    /// The others are opened one at a time, since each may hold a file or a decompressed copy.
    shards: Shards,
    format: Format,
}

/// What opening a shard needs to know.
struct Format {
    dialect: Dialect,
    wanted: Vec<String>,
}

impl Format {
    fn open(&self, path: &Path, bytes: &Bytes) -> Result<Records> {
        let hints = FormatHints::new(path, &self.dialect);
        let wanted: Vec<&str> = self.wanted.iter().map(String::as_str).collect();
        Document::open(path, bytes, &hints, &wanted)?.into_records(&hints, &wanted)
    }
}

impl Sharded {
    /// Visits each row's cells at `columns`, which are positions in the first shard.
    fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
        let (mut shard, mut logged) = (0, Vec::new());
        self.shards.for_each(|path, bytes| {
            shard += 1;
            let (later, notes) =
                notes::collect(|| (shard > 1).then(|| self.format.open(path, bytes)));
            for note in notes {
                if logged.len() < MAX_NOTES && !logged.contains(&note) {
                    note.about(&format!("shard {shard}, and perhaps later ones")).emit();
                    logged.push(note);
                }
            }
            let later = later.transpose()?;
            let records = later.as_ref().unwrap_or(&self.first);
            let index = ColumnIndex::new(records.columns());
            let find = |&at: &usize| match (&*self.first.columns()[at], records.columns().get(at)) {
                (name, found) if name.is_empty() || found.is_some_and(|found| found == name) => {
                    Ok(at)
                }
                (name, _) => index.require(name),
            };
            let columns: Vec<usize> = columns.iter().map(find).collect::<Result<_>>()?;
            records.for_each(&columns, &mut |position, cells| {
                let (Position::Row { line, .. }
                | Position::Line(line)
                | Position::Shard { line, .. }) = position;
                visit(Position::Shard { shard, line }, cells)
            })
        })
    }
}
