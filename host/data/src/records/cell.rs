//! The cells that every file of rows gives, and their positions.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Result, bail};

use super::limits::check_name;
use super::vocabulary::means_missing;
use crate::spelling::{canonical, fuzzy_key, is_padding};

/// One value of a row.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    Empty,
    Text(Cow<'a, str>),
    Integer(i64),
    Float(f64),
    List(Vec<Cell<'a>>),
    /// A value of an unsupported type, such as "an object".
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

    /// Whether the cell is blank, NaN, or a word for a missing value, such as `NA`.
    pub fn is_missing(&self) -> bool {
        match self {
            Self::Text(text) => self.is_blank() || means_missing(text),
            Self::Float(number) => number.is_nan(),
            other => other.is_blank(),
        }
    }

    /// Whether the cell holds a word with which a spreadsheet's row of totals starts.
    pub fn names_totals(&self) -> bool {
        let Self::Text(text) = self else { return false };
        text.len() <= 64
            && matches!(
                fuzzy_key(text).trim_end_matches(':'),
                "total" | "totals" | "grandtotal" | "sum"
            )
    }

    /// The cell as the name of a class or a category. `what` says which.
    pub fn name(&self, what: &str) -> Result<String> {
        let word = self.word()?;
        check_name(what, &word)?;
        Ok(canonical(&word))
    }

    /// The cell as text, without padding. An empty cell is an error.
    pub fn word(&self) -> Result<Cow<'_, str>> {
        Ok(match self {
            Self::Text(text) if !self.is_blank() => text.trim_matches(is_padding).into(),
            Self::Integer(whole) => whole.to_string().into(),
            Self::Float(number) => number.to_string().into(),
            Self::Empty | Self::Text(_) => bail!("it is empty; fill it in, or remove the row"),
            Self::List(_) => bail!("it holds a list, which only the records source reads"),
            Self::Other(what) => bail!("it holds {what}, which cannot be used"),
        })
    }
}

/// The position of a row, for error messages.
#[derive(Clone, Copy, Debug)]
pub enum Position {
    /// A spreadsheet's row and an editor's line, which differ once a cell spans lines.
    Row {
        row: usize,
        line: usize,
    },
    Line(usize),
    /// A line, or a row of a Parquet file, in one of several shards, which count from 1.
    Shard {
        shard: usize,
        line: usize,
    },
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Row { row, line } if row == line => write!(f, "row {row}"),
            Self::Row { row, line } => write!(f, "row {row} (line {line})"),
            Self::Line(line) => write!(f, "line {line}"),
            Self::Shard { shard, line } => write!(f, "line {line} of shard {shard}"),
        }
    }
}

/// A callback that gets the selected cells of each row.
pub type Visit<'a> = &'a mut dyn FnMut(Position, &[Cell]) -> Result<()>;
