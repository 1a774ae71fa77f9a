//! Cuts delimited text into rows and cells.
//!
//! The `csv` crate reads a quote after padding as text, and lets a quote that never closes swallow
//! the rest of the file. People's files need the first taken as a quote, and the second refused.

use std::borrow::Cow;

use anyhow::{Result, bail};

use super::Place;
use super::encoding::count_lines;
use crate::spelling::is_padding;

/// The rows of a text.
#[derive(Clone)]
pub struct Rows<'a> {
    rest: &'a str,
    delimiter: char,
    /// Of the next row, from 1.
    row: usize,
    line: usize,
}

impl<'a> Rows<'a> {
    /// Starts at the first row. `delimiter` is ASCII.
    pub fn new(text: &'a str, delimiter: char) -> Self {
        Self { rest: text, delimiter, row: 1, line: 1 }
    }

    /// Reads the next row that is not blank into `cells`, and says where it was.
    pub fn next(&mut self, cells: &mut Vec<Cow<'a, str>>) -> Result<Option<Place>> {
        while !self.rest.is_empty() {
            let place = Place::Row { row: self.row, line: self.line };
            cells.clear();
            loop {
                cells.push(self.cell()?);
                let Some(rest) = self.rest.strip_prefix(self.delimiter) else { break };
                self.rest = rest;
            }
            let line_end = if self.rest.starts_with("\r\n") { 2 } else { 1 };
            self.rest = self.rest.get(line_end..).unwrap_or("");
            self.row += 1;
            self.line += 1;
            if cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }

    fn ends_cell(&self, character: char) -> bool {
        character == self.delimiter || matches!(character, '\r' | '\n')
    }

    fn skip_padding(&self, text: &'a str) -> &'a str {
        text.trim_start_matches(|character| is_padding(character) && !self.ends_cell(character))
    }

    /// Reads one cell, and stops at the delimiter or the line end after it.
    fn cell(&mut self) -> Result<Cow<'a, str>> {
        let start = self.skip_padding(self.rest);
        if let Some(quoted) = start.strip_prefix('"')
            && let Some(cell) = self.quoted_cell(quoted)?
        {
            return Ok(cell);
        }
        let end = start.bytes().position(|byte| self.ends_cell(byte.into())).unwrap_or(start.len());
        self.rest = &start[end..];
        Ok(start[..end].trim_end_matches(is_padding).into())
    }

    /// `None` where the quotes are part of the text, as in `"Yes," she said`.
    fn quoted_cell(&mut self, text: &'a str) -> Result<Option<Cow<'a, str>>> {
        let place = Place::Row { row: self.row, line: self.line };
        let mut end = 0;
        loop {
            let Some(quote) = text[end..].find('"') else {
                bail!("{place}: a quote opens here and never closes; is the file truncated?");
            };
            end += quote;
            if !text[end + 1..].starts_with('"') {
                break;
            }
            end += 2;
        }
        let (inner, after) = (&text[..end], self.skip_padding(&text[end + 1..]));
        let lines = count_lines(inner.as_bytes());
        if after.starts_with(|character| !self.ends_cell(character)) {
            if lines == 0 {
                return Ok(None);
            }
            bail!("{place}: a quote opens here and is not closed; in quotes, write \" as \"\"");
        }
        self.rest = after;
        self.line += lines;
        if !inner.contains(['"', '\r']) {
            return Ok(Some(inner.into()));
        }
        Ok(Some(inner.replace("\"\"", "\"").replace("\r\n", "\n").replace('\r', "\n").into()))
    }
}
