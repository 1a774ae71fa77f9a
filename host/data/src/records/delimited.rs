//! CSV and TSV: the rows below the header, each checked against its width.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

use super::cell::{Cell, Position, Visit};
use super::dialect::FormatHints;
use super::encoding::Utf8;
use super::limits::check_name;
use super::split::{Rows, are_empty, filled_width};
use super::{header, quoting};
use crate::notes;
use crate::spelling::excerpt;

/// A delimited file whose header was found.
pub struct Delimited {
    pub text: Utf8,
    /// What separates cells.
    pub delimiter: char,
    /// Whether quotes enclose cells down to the header, and below it.
    quoting: [bool; 2],
    /// How many non-blank rows come before the data, including the header.
    leading_rows: usize,
    /// The header's cells, down to the last that is not empty.
    pub columns: Vec<String>,
    keeps_empty_rows: bool,
}

impl Delimited {
    /// Finds the header, which has one of the `wanted` names. Rows above it are a title.
    pub fn new(text: Utf8, hints: &FormatHints, wanted: &[&str]) -> Result<Self> {
        let (whole, dialect) = (text.as_str()?, hints.dialect);
        let usual =
            if hints.extension == "tsv" { ['\t', ',', ';', '|'] } else { [',', ';', '\t', '|'] };
        let delimiters = dialect.delimiter.as_ref().map_or(&usual[..], std::slice::from_ref);
        let quotes_header = dialect.quoting.unwrap_or(true);
        let (delimiter, title_rows) = header::find(whole, delimiters, quotes_header, wanted);

        let (mut rows, mut cells) = (Rows::new(whole, delimiter, quotes_header), Vec::new());
        for _ in 0..=title_rows {
            rows.next(&mut cells)?.context("the file is empty")?;
        }
        if title_rows > 0 {
            let row = rows.number();
            notes::warn(format!("row {row} is taken for the header, and all above it is left out"));
        }
        let names = cells[..filled_width(&cells)].iter().map(|cell| cell.trim());
        names.clone().try_for_each(|name| check_name("column name", name))?;
        let columns: Vec<String> = names.map(String::from).collect();
        let quotes_rows = match dialect.quoting {
            Some(given) => given,
            None => quoting::detect(&rows, delimiter, columns.len())?,
        };
        Ok(Self {
            delimiter,
            quoting: [quotes_header, quotes_rows],
            leading_rows: title_rows + 1,
            columns,
            keeps_empty_rows: dialect.keeps_empty_rows,
            text,
        })
    }

    /// Visits the cells at `columns` of each row below the header.
    pub fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
        let (text, mut cells) = (self.text.as_str()?, Vec::new());
        let mut header = Rows::new(text, self.delimiter, self.quoting[0]);
        for _ in 0..self.leading_rows {
            header.next(&mut cells)?;
        }
        let mut rows = header.with_quoting(self.quoting[1]);
        let mut empty_rows =
            self.keeps_empty_rows.then(|| EmptyRows::new(text, header.number(), self));
        while let Some(position) = rows.next_even_if_empty(&mut cells)? {
            let is_empty = are_empty(&cells);
            if let Some(empty_rows) = &mut empty_rows {
                empty_rows.advance(rows.number(), is_empty, columns.len(), visit)?;
            }
            if is_empty || self.repeats_header(&cells) {
                continue;
            }
            self.check_width(&cells).with_context(|| position.to_string())?;
            let cell = |&at: &usize| match &*cells[at] {
                "" => Cell::Empty,
                text => Cell::Text(text.into()),
            };
            visit(position, &columns.iter().map(cell).collect::<Vec<_>>())?;
        }
        empty_rows.inspect(EmptyRows::report_skipped);
        Ok(())
    }

    /// Concatenated files repeat their header.
    fn repeats_header(&self, cells: &[Cow<str>]) -> bool {
        cells.len() > 1
            && cells.len() >= self.columns.len()
            && self.columns.iter().zip(cells).all(|(name, cell)| name == cell)
    }

    fn check_width(&self, cells: &[Cow<str>]) -> Result<()> {
        let (found, needed) = (cells.len(), self.columns.len());
        if let Some(first_lacking) = self.columns.get(found) {
            bail!(
                "it ends before column \"{}\", with {found} of {needed} cells, the last {:?}; \
                 complete it or remove it",
                excerpt(first_lacking),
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

/// Visits the empty rows among the data, so that the n-th prediction belongs to the n-th row.
struct EmptyRows {
    /// Whether a blank line is a row, as it is where a spreadsheet saves one column.
    counts_blank_lines: bool,
    last_row: usize,
    /// How many empty rows came since the last that held something, and the first of them.
    pending: Option<(usize, usize)>,
    first_blank_line: Option<usize>,
}

impl EmptyRows {
    fn new(text: &str, header_row: usize, file: &Delimited) -> Self {
        // Python's `csv` on Windows ends lines with CR CR LF, unless it is given `newline=""`.
        let counts_blank_lines = file.columns.len() == 1 && !text.contains("\r\r\n");
        Self { counts_blank_lines, last_row: header_row, pending: None, first_blank_line: None }
    }

    /// Takes note of row number `row`. If that holds something, visits the empty rows before it.
    fn advance(&mut self, row: usize, is_empty: bool, width: usize, visit: Visit) -> Result<()> {
        let (after_last, blank_lines) = (self.last_row + 1, row - self.last_row - 1);
        self.last_row = row;
        if blank_lines > 0 && self.counts_blank_lines {
            self.pending.get_or_insert((0, after_last)).0 += blank_lines;
        } else if blank_lines > 0 {
            self.first_blank_line.get_or_insert(after_last);
        }
        if is_empty {
            self.pending.get_or_insert((0, row)).0 += 1;
        } else if let Some((count, first)) = self.pending.take() {
            let cells = vec![Cell::Empty; width];
            (first..first + count)
                .try_for_each(|row| visit(Position::Row { row, line: row }, &cells))?;
        }
        Ok(())
    }

    fn report_skipped(&self) {
        if let Some(row) = self.first_blank_line {
            notes::warn(format!("blank lines, such as row {row}, are no rows and get no output"));
        }
        if let Some((_, row)) = self.pending {
            notes::warn(format!("the empty rows at the end, from row {row} on, get no output"));
        }
    }
}
