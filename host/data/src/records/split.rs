//! Splits delimited text into rows and cells.
//!
//! This drives the `csv` crate's parser one field at a time, because its record reader can neither
//! skip padding before a quote nor report a quote that never closes.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::cell::Position;
use super::encoding::count_lines;
use super::limits::{MAX_ROW_BYTES, check_columns};
use crate::spelling::is_padding;

const IF_UNQUOTED: &str = "If quotes are ordinary characters in this file, set quoting = false";

/// How a row uses quotes.
#[derive(Clone, Copy, Default)]
pub struct Quotes {
    /// Whether a cell starts with one.
    pub opens: bool,
    /// Whether one stands where a program that quotes its cells would put none.
    pub is_stray: bool,
    /// How many line ends they enclose.
    pub line_ends: usize,
}

/// The rows of a text.
pub struct Rows<'a> {
    parser: Reader,
    delimiter: char,
    quoting: bool,
    rest: &'a str,
    /// The text from the start of the current row on, and the line on which that is.
    row_start: (&'a str, usize),
    /// How many of the line ends before the current row were inside cells.
    quoted_lines: usize,
    /// Those of the current row.
    pub quotes: Quotes,
}

impl<'a> Rows<'a> {
    /// Starts at the first row. `delimiter` is ASCII. Without `quoting`, a quote is a character
    /// like any other.
    pub fn new(text: &'a str, delimiter: char, quoting: bool) -> Self {
        Self {
            parser: ReaderBuilder::new().delimiter(delimiter as u8).quoting(quoting).build(),
            delimiter,
            quoting,
            rest: text,
            row_start: (text, 1),
            quoted_lines: 0,
            quotes: Quotes::default(),
        }
    }

    /// The same text from the next row on, with or without `quoting`.
    pub fn with_quoting(&self, quoting: bool) -> Self {
        let quoted_lines = self.quoted_lines + self.quotes.line_ends;
        Self {
            row_start: self.row_start,
            quoted_lines,
            ..Self::new(self.rest, self.delimiter, quoting)
        }
    }

    /// What has not been read yet.
    pub fn rest(&self) -> &'a str {
        self.rest
    }

    /// The text from the start of the current row on.
    pub fn current(&self) -> &'a str {
        self.row_start.0
    }

    /// The current row as a spreadsheet numbers it, counting blank lines.
    pub fn number(&self) -> usize {
        self.row_start.1 - self.quoted_lines
    }

    /// Reads the next row that holds something into `cells`, and says where it was.
    pub fn next(&mut self, cells: &mut Vec<Cow<'a, str>>) -> Result<Option<Position>> {
        loop {
            let position = self.next_even_if_empty(cells)?;
            if position.is_none() || !are_empty(cells) {
                return Ok(position);
            }
        }
    }

    /// As [`Self::next`], but skips only blank lines, and gives a row such as `,,`.
    pub fn next_even_if_empty(
        &mut self,
        cells: &mut Vec<Cow<'a, str>>,
    ) -> Result<Option<Position>> {
        self.rest = self.rest.trim_start_matches(|c| is_padding(c) && c != self.delimiter);
        if self.rest.is_empty() {
            return Ok(None);
        }
        let (previous, line) = self.row_start;
        let line = line + count_lines(&previous.as_bytes()[..previous.len() - self.rest.len()]);
        self.row_start = (self.rest, line);
        self.quoted_lines += std::mem::take(&mut self.quotes).line_ends;
        let position = Position::Row { row: self.number(), line };
        cells.clear();
        while !self.read_cell(cells).with_context(|| position.to_string())? {}
        Ok(Some(position))
    }

    /// Appends one cell to `cells`, and says whether it was the last of its row.
    fn read_cell(&mut self, cells: &mut Vec<Cow<'a, str>>) -> Result<bool> {
        let ends = [self.delimiter, '\r', '\n'];
        let start = self.rest.trim_start_matches(|c| is_padding(c) && !ends.contains(&c));
        let mut input = start.as_bytes();
        let is_last = loop {
            // The parser's copy of the cell is not used, since it drops quotes that belong to it.
            let (result, read, _) = self.parser.read_field(input, &mut [0; 256]);
            input = &input[read..];
            ensure!(
                self.row_start.0.len() - input.len() <= MAX_ROW_BYTES,
                "it is longer than the limit of {} MiB; does a quote never close?",
                MAX_ROW_BYTES >> 20
            );
            match result {
                ReadFieldResult::Field { record_end } => break record_end,
                ReadFieldResult::End => break true,
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
            }
        };
        let raw;
        (raw, self.rest) = start.split_at(start.len() - input.len());
        let raw = raw.trim_end_matches(|c| is_padding(c) || c == self.delimiter);
        self.quotes.opens |= raw.starts_with('"');
        match raw.strip_prefix('"').filter(|_| self.quoting) {
            Some(quoted) => self.unquote(raw, quoted, cells)?,
            None => {
                self.quotes.is_stray |= raw.contains('"');
                cells.push(raw.into());
            }
        }
        check_columns(cells.len())?;
        Ok(is_last)
    }

    /// Appends the cell `raw`, which is a quote and then `quoted`.
    fn unquote(&mut self, raw: &'a str, quoted: &str, cells: &mut Vec<Cow<'a, str>>) -> Result<()> {
        let lines = count_lines(quoted.as_bytes());
        self.quotes.line_ends += lines;
        match quoted.replace("\"\"", "").split_once('"') {
            None => {
                bail!("a quote opens here and never closes; is the file truncated? {IF_UNQUOTED}")
            }
            Some((_, "")) => {
                let text = quoted[..quoted.len() - 1].replace("\"\"", "\"");
                cells.push(text.replace("\r\n", "\n").replace('\r', "\n").into());
            }
            // The quotes are part of the text, as in `"Yes" she said`, and protect no delimiter.
            Some(_) => {
                self.quotes.is_stray = true;
                let parts = raw.split(self.delimiter).map(|part| part.trim_matches(is_padding));
                ensure!(
                    lines == 0 && !parts.clone().skip(1).any(|part| part.starts_with('"')),
                    "a quote opens here and is not closed; in quotes, write \" as \"\". {IF_UNQUOTED}"
                );
                check_columns(parts.clone().count())?;
                cells.extend(parts.map(Cow::from));
            }
        }
        Ok(())
    }
}

/// Whether no cell of a row holds anything.
pub fn are_empty(cells: &[Cow<str>]) -> bool {
    filled_width(cells) == 0
}

/// How many cells a row has, down to the last that is not empty.
pub fn filled_width(cells: &[Cow<str>]) -> usize {
    cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |at| at + 1)
}
