//! Splits delimited text into rows and cells.
//!
//! This drives the `csv` crate's parser one field at a time, because its record reader can neither
//! skip padding before a quote nor report a quote that never closes.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::cell::Position;
use super::encoding::count_lines;
use crate::spelling::is_padding;

/// The rows of a text.
pub struct Rows<'a> {
    parser: Reader,
    delimiter: char,
    rest: &'a str,
    /// The text from the start of the current row on, and the line on which that is.
    row_start: (&'a str, usize),
    /// How many of the line ends so far were inside cells.
    quoted_lines: usize,
}

impl<'a> Rows<'a> {
    /// Starts at the first row. `delimiter` is ASCII.
    pub fn new(text: &'a str, delimiter: char) -> Self {
        let parser = ReaderBuilder::new().delimiter(delimiter as u8).build();
        Self { parser, delimiter, rest: text, row_start: (text, 1), quoted_lines: 0 }
    }

    /// Reads the next row that is not blank into `cells`, and says where it was.
    pub fn next(&mut self, cells: &mut Vec<Cow<'a, str>>) -> Result<Option<Position>> {
        loop {
            self.rest = self.rest.trim_start_matches(|c| is_padding(c) && c != self.delimiter);
            if self.rest.is_empty() {
                return Ok(None);
            }
            let (previous, line) = self.row_start;
            let line = line + count_lines(&previous.as_bytes()[..previous.len() - self.rest.len()]);
            self.row_start = (self.rest, line);
            let position = Position::Row { row: line - self.quoted_lines, line };
            cells.clear();
            while !self.read_cell(cells).with_context(|| position.to_string())? {}
            if cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(Some(position));
            }
        }
    }

    /// Appends one cell to `cells`, and says whether it was the last of its row.
    fn read_cell(&mut self, cells: &mut Vec<Cow<'a, str>>) -> Result<bool> {
        let ends = [self.delimiter, '\r', '\n'];
        let start = self.rest.trim_start_matches(|c| is_padding(c) && !ends.contains(&c));
        let mut input = start.as_bytes();
        let is_last = loop {
            // The parser's copy of the cell is not used, since it drops quotes that belong to it.
            let (result, read, _) = self.parser.read_field(input, &mut [0; 64]);
            input = &input[read..];
            match result {
                ReadFieldResult::Field { record_end } => break record_end,
                ReadFieldResult::End => break true,
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
            }
        };
        let raw;
        (raw, self.rest) = start.split_at(start.len() - input.len());
        let raw = raw.trim_end_matches(|c| is_padding(c) || c == self.delimiter);
        let Some(quoted) = raw.strip_prefix('"') else {
            cells.push(raw.into());
            return Ok(is_last);
        };
        let lines = count_lines(quoted.as_bytes());
        self.quoted_lines += lines;
        match quoted.replace("\"\"", "").split_once('"') {
            None => bail!("a quote opens here and never closes; is the file truncated?"),
            Some((_, "")) => {
                let text = quoted[..quoted.len() - 1].replace("\"\"", "\"");
                cells.push(text.replace("\r\n", "\n").replace('\r', "\n").into());
            }
            // The quotes are part of the text, as in `"Yes" she said`, and protect no delimiter.
            Some(_) => {
                let parts = raw.split(self.delimiter).map(|part| part.trim_matches(is_padding));
                ensure!(
                    lines == 0 && !parts.clone().skip(1).any(|part| part.starts_with('"')),
                    "a quote opens here and is not closed; in quotes, write \" as \"\""
                );
                cells.extend(parts.map(Cow::from));
            }
        }
        Ok(is_last)
    }
}
