//! The cells that every file of rows gives, and their positions.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Result, bail};

use crate::spelling::is_padding;

/// One value of a row.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    Empty,
    Text(Cow<'a, str>),
    Integer(i64),
    Float(f64),
    /// Something that no source reads, by its description.
    Other(&'static str),
}

impl Cell<'_> {
    /// Whether the cell holds nothing but padding.
    pub fn is_blank(&self) -> bool {
        match self {
            Self::Text(text) => text.chars().all(is_padding),
            other => *other == Self::Empty,
        }
    }

    /// The cell as a word, without padding.
    pub fn word(&self) -> Result<Cow<'_, str>> {
        Ok(match self {
            Self::Text(text) if !self.is_blank() => text.trim_matches(is_padding).into(),
            Self::Integer(whole) => whole.to_string().into(),
            Self::Float(number) => number.to_string().into(),
            Self::Empty | Self::Text(_) => bail!("it is empty; fill it in, or remove the row"),
            Self::Other(what) => bail!("it holds {what}, which cannot be used"),
        })
    }
}

/// As much of the start of `text` as a message should quote.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(60)]
}

/// Where a row is, in the words that its owner would look for it by.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// As a spreadsheet counts, and as an editor does: cells may hold line ends.
    Row {
        row: usize,
        line: usize,
    },
    Line(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Row { row, line } if row == line => write!(f, "row {row}"),
            Self::Row { row, line } => write!(f, "row {row} (line {line})"),
            Self::Line(line) => write!(f, "line {line}"),
        }
    }
}

/// Takes each row's chosen cells.
pub type Visit<'a> = &'a mut dyn FnMut(Place, &[Cell]) -> Result<()>;
