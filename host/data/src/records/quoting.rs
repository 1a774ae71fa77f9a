//! Decides whether quotes enclose the cells of a delimited file, or are ordinary characters.
//!
//! CSV has a standard that says they do. TSV is written both ways: pandas and spreadsheets quote,
//! while GLUE and most scripts do not, and their sentences may start with a quote.

use std::borrow::Cow;

use anyhow::{Result, bail};

use super::cell::Position;
use super::split::{Rows, filled_width};
use crate::notes;
use crate::spelling::excerpt;

/// Whether the rows after `header`, which has just read `width` cells, use quoting. Refuses a file
/// that makes sense both ways, with different rows.
pub fn detect(header: &Rows, delimiter: char, width: usize) -> Result<bool> {
    let fits = |cells: &[Cow<str>]| (filled_width(cells)..=cells.len()).contains(&width);
    if header.quotes.opens || !header.rest().contains('"') || !may_be_unquoted(header, fits) {
        return Ok(true);
    }
    let is_csv = !matches!(delimiter, '\t' | '|');
    if is_csv && width == 1 {
        return Ok(true);
    }
    let (mut rows, mut cells) = (header.with_quoting(true), Vec::new());
    let (mut has_quoted_cell, mut spanning) = (false, None::<(Position, usize, &str)>);
    let is_stray = loop {
        let position = match rows.next(&mut cells) {
            Ok(Some(position)) => position,
            Ok(None) => break false,
            // A quoted file that was cut short. Reading its rows reports that.
            Err(_) if has_quoted_cell && !rows.current().contains(['\r', '\n']) => return Ok(true),
            Err(_) => break true,
        };
        if !is_csv && (rows.quotes.is_stray || !fits(&cells)) {
            break true;
        }
        has_quoted_cell |= rows.quotes.opens && rows.quotes.line_ends == 0;
        if rows.quotes.line_ends > spanning.map_or(0, |(_, most, _)| most) {
            spanning = Some((position, rows.quotes.line_ends, rows.current()));
        }
    };
    if is_stray && !is_csv {
        notes::warn(format!(
            "row {} has a quote that encloses no cell, so all quotes were read as ordinary \
             characters; set quoting = false to confirm that, or quoting = true",
            rows.number()
        ));
        return Ok(false);
    }
    let Some((position, line_ends, text)) = spanning else { return Ok(true) };
    let start = excerpt(text).lines().next().unwrap_or_default();
    let doubt = format!(
        "{position}: a quote opens in {start:?} and joins {} lines into one row, though each looks \
         like a row of its own",
        line_ends + 1
    );
    // Two lines of a standard CSV file can look like rows by chance.
    if !is_csv || line_ends > 1 {
        bail!("{doubt}; set quoting = false if they are rows, or quoting = true if they are one");
    }
    notes::warn(format!("{doubt}; set quoting = false if they are rows"));
    Ok(true)
}

/// Whether a cell starts with a quote, and yet each line is a whole row.
fn may_be_unquoted(header: &Rows, fits: impl Fn(&[Cow<str>]) -> bool) -> bool {
    let (mut rows, mut cells, mut opens) = (header.with_quoting(false), Vec::new(), false);
    loop {
        match rows.next(&mut cells) {
            Ok(Some(_)) if fits(&cells) => opens |= rows.quotes.opens,
            Ok(None) => return opens,
            _ => return false,
        }
    }
}
