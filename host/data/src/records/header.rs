//! Finds the delimiter and the header of a delimited file.

use std::collections::HashSet;

use super::limits::MAX_NAME_BYTES;
use super::split::{Rows, filled_width};
use crate::spelling::fuzzy_key;

/// How far down the header may be.
const ROWS_SEARCHED: usize = 100;
const BYTES_SEARCHED: usize = 4 << 20;

/// A row near the top of a file, as one delimiter splits it.
struct Candidate {
    /// How many of the wanted names it has.
    names: usize,
    /// Its cells, down to the last that is not empty.
    width: usize,
    cells: usize,
}

/// The delimiter, and how many rows of title stand above the header, not counting empty ones.
///
/// The header is the row with the most `wanted` names that best fits the rows below it. Without
/// any, it is the first row of the commonest width. Earlier `delimiters` win a tie.
pub fn find(text: &str, delimiters: &[char], quoting: bool, wanted: &[&str]) -> (char, usize) {
    let wanted: HashSet<String> = wanted.iter().map(|name| fuzzy_key(name)).collect();
    let mut best = None;
    for &delimiter in delimiters {
        let (mut rows, is_cut_short) = top_rows(text, delimiter, quoting, &wanted);
        // The first row is at fault. Choosing it reports that, unless another delimiter does better.
        if rows.is_empty() && is_cut_short && best.is_none() {
            best = Some(((0, 0, 0), delimiter, 0));
        }
        let candidates = rows.len();
        if is_cut_short && quoting && candidates > 0 {
            // A stray quote further down must not count against the delimiter.
            rows.extend(top_rows(text, delimiter, false, &wanted).0.into_iter().skip(candidates));
        }
        for (index, row) in rows[..candidates].iter().enumerate() {
            let is_alike = |other: &&Candidate| match row.names {
                0 => other.width == row.width,
                _ => (other.width..=other.cells).contains(&row.width),
            };
            let alike = rows[index..].iter().filter(is_alike).count();
            let width_if_named = if row.names > 0 { row.width } else { 0 };
            let score = (row.names, alike * (row.width - 1), width_if_named);
            if best.is_none_or(|(most, ..)| score > most) {
                best = Some((score, delimiter, index));
            }
        }
    }
    best.map_or((delimiters[0], 0), |(_, delimiter, index)| (delimiter, index))
}

/// The first rows, and whether a faulty one ended them.
fn top_rows(
    text: &str,
    delimiter: char,
    quoting: bool,
    wanted: &HashSet<String>,
) -> (Vec<Candidate>, bool) {
    let (mut rows, mut cells, mut top) = (Rows::new(text, delimiter, quoting), vec![], vec![]);
    while top.len() < ROWS_SEARCHED && text.len() - rows.rest().len() < BYTES_SEARCHED {
        match rows.next(&mut cells) {
            Ok(Some(_)) => {}
            Ok(None) => break,
            Err(_) => return (top, true),
        }
        let short = cells.iter().filter(|cell| cell.len() <= MAX_NAME_BYTES);
        let names: HashSet<_> = short.filter_map(|cell| wanted.get(&fuzzy_key(cell))).collect();
        top.push(Candidate { names: names.len(), width: filled_width(&cells), cells: cells.len() });
    }
    (top, false)
}
