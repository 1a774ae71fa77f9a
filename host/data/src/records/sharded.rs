//! Several files of rows, read as one.

use std::path::Path;

use anyhow::Result;

use super::cell::{Position, Visit};
use super::columns::ColumnIndex;
use super::reader::{Dialect, Document, FormatHints, Records};
use crate::bytes::Bytes;
use crate::notes;
use crate::shards::Shards;

/// How many different notes the shards after the first may add to the log.
const MAX_NOTES: usize = 10;

/// Shards whose columns are those of the first. The others have them by name, in any order.
pub struct Sharded {
    pub first: Records,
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
}

impl Sharded {
    /// Visits each row's cells at `columns`, which are positions in the first shard.
    pub fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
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
