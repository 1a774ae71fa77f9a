//! Learns a column's type and shape from its cells, and refuses those that make no tensor.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::stored::{MAX_DEPTH, Number};
use crate::records::limits::MAX_LIST_ITEMS;
use crate::records::{Cell, Position};

/// The kinds of number. A column that mixes them has the later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Bool,
    Integer,
    Float,
}

/// What the cells of one column have held so far.
#[derive(Default)]
pub struct ColumnSurvey {
    kind: Option<Kind>,
    /// How many lists each number is inside.
    depth: Option<usize>,
    /// The least and the greatest length of the lists at each depth.
    lengths: Vec<(usize, usize)>,
    /// The first row that holds something else than numbers, and what.
    first_other: Option<(Position, &'static str)>,
    /// The lengths in the latest cell, depth first.
    pub outline: Vec<usize>,
}

impl ColumnSurvey {
    /// Takes in a cell, and says whether it holds only numbers.
    pub fn observe(&mut self, position: Position, cell: &Cell) -> Result<bool> {
        self.outline.clear();
        let other = find_other(cell);
        match other {
            Some(what) => drop(self.first_other.get_or_insert((position, what))),
            None => self.observe_numbers(cell, 0)?,
        }
        Ok(other.is_none())
    }

    fn observe_numbers(&mut self, cell: &Cell, depth: usize) -> Result<()> {
        const UNEVEN: &str = "its numbers are inside more or fewer lists than others of the column";
        let Cell::List(items) = cell else {
            ensure!(
                *self.depth.get_or_insert(depth) == depth && self.lengths.len() == depth,
                UNEVEN
            );
            let kind = match Number::of(cell) {
                Some(Number::Float(number)) => {
                    ensure!(
                        (number as f32).is_finite() == number.is_finite(),
                        "{number:e} is beyond float32"
                    );
                    Kind::Float
                }
                Some(Number::Integer(_)) => Kind::Integer,
                _ => Kind::Bool,
            };
            self.kind = self.kind.max(Some(kind));
            return Ok(());
        };
        ensure!(
            depth < MAX_DEPTH,
            "its lists are nested more than {MAX_DEPTH} deep, which is the limit"
        );
        ensure!(self.depth.is_none_or(|numbers| depth < numbers), UNEVEN);
        let length = items.len();
        self.outline.push(length);
        match self.lengths.get_mut(depth) {
            Some((least, most)) => (*least, *most) = (length.min(*least), length.max(*most)),
            None => self.lengths.push((length, length)),
        }
        let padded = self
            .lengths
            .iter()
            .fold(1, |size: usize, (_, most)| size.saturating_mul(*most.max(&1)));
        ensure!(
            padded <= MAX_LIST_ITEMS,
            "once padded, a sample has more than {MAX_LIST_ITEMS} numbers, which is the limit"
        );
        items.iter().try_for_each(|item| self.observe_numbers(item, depth + 1))
    }

    /// The kind of the column's numbers, or `None` if it has none and is not `required`.
    pub fn kind(&self, name: &str, required: bool) -> Result<Option<Kind>> {
        // Files give `true` and `false` as words, and any column of text may hold those.
        let has_numbers = self.kind > Some(Kind::Bool);
        match self.first_other {
            Some((position, what)) if required || has_numbers => bail!(
                "{position}, column \"{name}\": it holds {what}, where numbers are needed; mend the \
                 row, or list the other columns in columns"
            ),
            Some(_) => Ok(None),
            None => Ok(Some(self.kind.unwrap_or(Kind::Integer))),
        }
    }

    /// Whether no cell held anything.
    pub fn is_blank(&self) -> bool {
        self.kind.is_none()
            && self.lengths.is_empty()
            && self.first_other.is_some_and(|(_, what)| what == NOTHING)
    }

    /// The size of each dimension of a sample, or `None` where samples differ.
    pub fn row_shape(&self) -> Vec<Option<usize>> {
        self.lengths.iter().map(|(least, most)| (least == most).then_some(*most)).collect()
    }
}

const NOTHING: &str = "no value (null or NaN)";

fn find_other(cell: &Cell) -> Option<&'static str> {
    match cell {
        Cell::List(items) => items.iter().find_map(find_other),
        _ if Number::of(cell).is_some() => None,
        Cell::Empty => Some(NOTHING),
        Cell::Other(what) => Some(what),
        _ => Some("text"),
    }
}
