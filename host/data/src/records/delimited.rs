//! CSV and TSV: finds the delimiter and the header, and checks each row's width against it.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

use super::cell::{Cell, Visit, excerpt};
use super::encoding::Utf8;
use super::split::Rows;
use crate::spelling::same_name;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
/// How far down the header may be.
const ROWS_SEARCHED: usize = 100;

/// A delimited file whose header was found.
pub struct Delimited {
    text: Utf8,
    /// What separates cells.
    pub delimiter: char,
    /// How many non-blank rows come before the data, including the header.
    leading_rows: usize,
    /// The header's cells, down to the last that is not empty.
    pub columns: Vec<String>,
}

impl Delimited {
    /// The header is the widest row that has one of the `wanted` names. Without any, it is the
    /// first row of the commonest width. Rows above it are a title.
    pub fn new(text: Utf8, delimiter: Option<char>, wanted: &[&str]) -> Result<Self> {
        let whole = text.as_str()?;
        let delimiters = delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let tops: Vec<_> = delimiters.iter().map(|&mark| (mark, top_rows(whole, mark))).collect();
        let mut best: Option<(_, _, _, &Vec<String>)> = None;
        for (mark, rows) in &tops {
            for (index, row) in rows.iter().enumerate() {
                let named = row.iter().any(|cell| wanted.iter().any(|name| same_name(cell, name)));
                let alike = rows[index..].iter().filter(|other| other.len() == row.len()).count();
                let score = (named, if named { row.len() } else { alike * (row.len() - 1) });
                if best.is_none_or(|(most, ..)| score > most) {
                    best = Some((score, *mark, index, row));
                }
            }
        }
        let Some((_, delimiter, index, columns)) = best else {
            Rows::new(whole, delimiters[0]).next(&mut Vec::new())?;
            bail!("the file is empty");
        };
        Ok(Self { delimiter, leading_rows: index + 1, columns: columns.clone(), text })
    }

    /// Visits the cells at `columns` of each row below the header.
    pub fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
        let mut rows = Rows::new(self.text.as_str()?, self.delimiter);
        let mut cells = Vec::new();
        for _ in 0..self.leading_rows {
            rows.next(&mut cells)?;
        }
        while let Some(position) = rows.next(&mut cells)? {
            if self.repeats_header(&cells) {
                continue;
            }
            self.check_width(&cells).with_context(|| position.to_string())?;
            let cell = |&at: &usize| match &*cells[at] {
                "" => Cell::Empty,
                text => Cell::Text(text.into()),
            };
            visit(position, &columns.iter().map(cell).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Concatenated files repeat their header.
    fn repeats_header(&self, cells: &[Cow<str>]) -> bool {
        cells.len() > 1 && self.columns.iter().zip(cells).all(|(name, cell)| name == cell)
    }

    fn check_width(&self, cells: &[Cow<str>]) -> Result<()> {
        let (found, needed) = (cells.len(), self.columns.len());
        if let Some(first_lacking) = self.columns.get(found) {
            bail!(
                "it ends before column \"{first_lacking}\", with {found} of {needed} cells, the \
                 last {:?}; complete it or remove it",
                excerpt(cells.last().map_or("", |cell| cell))
            );
        }
        // pandas and R write row numbers in a first column without a name.
        for (at, cell) in cells.iter().enumerate().skip(1) {
            ensure!(
                self.columns.get(at).is_some_and(|name| !name.is_empty()) || cell.trim().is_empty(),
                "column {} holds {:?} but has no name in the header; name it, or put quotes \
                 around cells that contain {:?}",
                at + 1,
                excerpt(cell),
                self.delimiter
            );
        }
        Ok(())
    }
}

/// The first rows, each without its empty last cells.
fn top_rows(text: &str, delimiter: char) -> Vec<Vec<String>> {
    let (mut rows, mut cells, mut top) = (Rows::new(text, delimiter), Vec::new(), Vec::new());
    while top.len() < ROWS_SEARCHED && matches!(rows.next(&mut cells), Ok(Some(_))) {
        let width = cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |at| at + 1);
        top.push(cells[..width].iter().map(|cell| cell.trim().to_owned()).collect());
    }
    top
}
