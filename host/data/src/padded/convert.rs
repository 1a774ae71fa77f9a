//! Copies the numbers of a file of records into the parts of a cache entry.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::stored;
use super::survey::{ColumnSurvey, Kind};
use crate::cache::Part;
use crate::consistency::TARGETS;
use crate::notes;
use crate::records::{Cell, ColumnIndex, Records};

/// A column that becomes a tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    /// The size of each dimension of a sample; `None` where it is padded.
    pub row_shape: Vec<Option<usize>>,
    /// For a target: another column whose lists are as long in every row.
    pub shaped_like: Option<String>,
}

/// One dataset's conversion.
pub struct Conversion<'a> {
    /// The columns to read; by default all that hold numbers.
    pub names: Option<&'a [String]>,
    /// Whether targets may be missing.
    pub to_predict: bool,
}

impl Conversion<'_> {
    /// Writes each row's cells, and where each row ends. Gives what each cell of a row is: a
    /// column, or `None` for one that is left out.
    pub fn run(
        &self,
        records: &Records,
        [cells_out, ends]: &mut [Part; 2],
    ) -> Result<Vec<Option<Column>>> {
        ensure!(
            !matches!(records.first_shard(), Records::Delimited(_)),
            "this is neither Parquet nor JSON Lines; for a CSV file, use the csv source"
        );
        let (names, positions): (Vec<&str>, Vec<usize>) = self.select(records)?.into_iter().unzip();
        let mut surveys: Vec<ColumnSurvey> =
            names.iter().map(|_| ColumnSurvey::default()).collect();
        let others = || (0..names.len()).filter(|&at| !TARGETS.contains(&names[at]));
        let targets = (0..names.len()).filter(|&at| TARGETS.contains(&names[at]));
        let mut alike: Vec<(usize, usize)> =
            targets.flat_map(|at| others().map(move |other| (at, other))).collect();
        let (mut row, mut size) = (Vec::new(), 0);
        records.for_each(&positions, &mut |position, cells| {
            row.clear();
            for ((cell, survey), &column) in cells.iter().zip(&mut surveys).zip(&positions) {
                let is_numbers = records.at(position, column, survey.observe(position, cell))?;
                stored::store(if is_numbers { cell } else { &Cell::Integer(0) }, &mut row);
            }
            alike.retain(|&(at, other)| surveys[at].outline == surveys[other].outline);
            size += row.len() as u64;
            cells_out.write_all(&row)?;
            Ok(ends.write_all(&size.to_le_bytes())?)
        })?;
        ensure!(size > 0, "it has no rows");

        let first_alike: BTreeMap<usize, usize> =
            alike.chunk_by(|a, b| a.0 == b.0).map(|pairs| pairs[0]).collect();
        let mut columns = Vec::new();
        for (at, (&name, survey)) in names.iter().zip(&surveys).enumerate() {
            let required = self.names.is_some() && !(self.may_lack(name) && survey.is_blank());
            let shaped_like = first_alike.get(&at).map(|&other| names[other].to_owned());
            let column = |kind| Column {
                name: name.to_owned(),
                kind,
                row_shape: survey.row_shape(),
                shaped_like,
            };
            columns.push(survey.kind(name, required)?.map(column));
        }
        ensure!(
            columns.iter().any(Option::is_some),
            "no column holds numbers; for text, use the text source"
        );
        let left_out: Vec<_> =
            names.iter().zip(&columns).filter(|(_, column)| column.is_none()).collect();
        if self.names.is_none() && !left_out.is_empty() {
            let names = notes::list(left_out.into_iter().map(|(name, _)| name));
            notes::warn(format!(
                "left out {names}, for holding other things than numbers; set columns to choose"
            ));
        }
        Ok(columns)
    }

    fn may_lack(&self, name: &str) -> bool {
        self.to_predict && TARGETS.contains(&name)
    }

    /// The name and the position of each column to read.
    fn select<'a>(&'a self, records: &'a Records) -> Result<Vec<(&'a str, usize)>> {
        let all = records.columns().iter().filter(|name| !name.is_empty());
        let names: Vec<&String> =
            self.names.map_or_else(|| all.collect(), |names| names.iter().collect());
        ensure!(!names.is_empty(), "it has no columns");
        let index = ColumnIndex::new(records.columns());
        let (mut selected, mut seen) = (Vec::new(), BTreeSet::new());
        for name in names.into_iter().filter(|name| seen.insert(*name)) {
            let position =
                if self.may_lack(name) { index.find(name)? } else { Some(index.require(name)?) };
            selected.extend(position.map(|position| (name.as_str(), position)));
        }
        Ok(selected)
    }
}
