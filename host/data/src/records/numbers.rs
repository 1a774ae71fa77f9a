//! Numbers as people write them, with either decimal mark and with separators of thousands.
//!
//! Most numbers can be read in only one way. `1.234` and `1,234` are ambiguous: the other numbers
//! in their column or file decide, and if those give no evidence, the number is refused.

use anyhow::{Result, bail, ensure};

use super::cell::Cell;
use super::limits::MAX_NAME_BYTES;
use super::reader::Records;
use crate::spelling::excerpt;

/// What the text of a number can mean.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Readings {
    /// If the decimal mark is a point.
    point: Option<f64>,
    /// If it is a comma.
    comma: Option<f64>,
}

impl Readings {
    fn of(text: &str) -> Self {
        if text.len() > MAX_NAME_BYTES {
            return Self { point: None, comma: None };
        }
        if text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false") {
            let value = Some(if text.len() == 4 { 1.0 } else { 0.0 });
            return Self { point: value, comma: value };
        }
        if text.contains(is_full_width) {
            let narrow =
                |c| if is_full_width(c) { char::from((c as u32 - 0xfee0) as u8) } else { c };
            return Self::of(&text.chars().map(narrow).collect::<String>());
        }
        Self { point: parse(text, '.', ','), comma: parse(text, ',', '.') }
    }
}

/// Whether this is the East Asian wide form of an ASCII character.
fn is_full_width(character: char) -> bool {
    ('\u{ff01}'..='\u{ff5e}').contains(&character)
}

/// Reads `text` with `decimal` as its decimal mark; `other` may then separate thousands.
fn parse(text: &str, decimal: char, other: char) -> Option<f64> {
    let is_currency = |c| matches!(c, '$' | '€' | '£' | '¥' | ' ' | '\u{a0}');
    let text = text.trim_matches(is_currency);
    // Ledgers write a negative number in brackets, or with its sign last.
    let in_ledger =
        || text.strip_suffix('-').or(text.strip_prefix('(').and_then(|t| t.strip_suffix(')')));
    let (sign, text) = match text.strip_prefix(['-', '\u{2212}']).or_else(in_ledger) {
        Some(rest) => (-1.0, rest),
        None => (1.0, text.strip_prefix('+').unwrap_or(text)),
    };
    let text = text.trim_start_matches(is_currency);
    if !text.starts_with(|c: char| c.is_ascii_digit() || c == decimal) {
        return None;
    }
    let separates_thousands =
        |c| c == other || matches!(c, ' ' | '\u{a0}' | '\u{202f}' | '\'' | '’');
    let (whole, fraction) = text.split_once(decimal).unwrap_or((text, ""));
    if !whole.contains(separates_thousands) {
        let value = if decimal == '.' { text.parse() } else { text.replace(',', ".").parse() };
        return value.ok().map(|value: f64| sign * value);
    }
    let groups: Vec<&str> = whole.split(separates_thousands).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    let well_formed = groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()))
        && matches!(first.len(), 1..=3)
        && !first.starts_with('0')
        // India groups by twos above a thousand.
        && middle.iter().all(|group| matches!(group.len(), 2 | 3))
        && last.len() == 3;
    let value: f64 = format!("{}.{fraction}", groups.concat()).parse().ok()?;
    well_formed.then_some(sign * value)
}

/// Which decimal marks the unambiguous numbers use.
#[derive(Clone, Copy, Debug, Default)]
struct Evidence {
    point: bool,
    comma: bool,
    /// Whether a point or a comma separates thousands anywhere.
    grouped: bool,
}

impl Evidence {
    fn observe(&mut self, text: &str, readings: Readings) {
        let other = match readings {
            Readings { point: Some(_), comma: None } => ',',
            Readings { point: None, comma: Some(_) } => '.',
            _ => return,
        };
        self.point |= other == ',';
        self.comma |= other == '.';
        self.grouped |= text.contains(other);
    }
}

/// How one file writes its numbers.
pub struct NumberFormat {
    /// What the run file says.
    decimal: Option<char>,
    by_column: Vec<Evidence>,
    whole_file: Evidence,
    /// Whether a file without evidence has decimal points, as those with commas between cells do.
    presumes_point: bool,
}

impl NumberFormat {
    /// Infers the format from the cells of `columns`, unless `decimal` is given.
    pub fn infer(records: &Records, columns: &[usize], decimal: Option<char>) -> Result<Self> {
        let mut by_column = vec![Evidence::default(); records.columns().len()];
        let mut whole_file = Evidence::default();
        if decimal.is_none() && !columns.is_empty() {
            records.for_each(columns, &mut |_, cells| {
                for (&column, cell) in columns.iter().zip(cells) {
                    let Cell::Text(text) = cell else { continue };
                    if text.contains(['.', ',']) {
                        let readings = Readings::of(text.trim());
                        by_column[column].observe(text, readings);
                        whole_file.observe(text, readings);
                    }
                }
                Ok(())
            })?;
        }
        let presumes_point =
            !matches!(records.first_shard(), Records::Delimited(file) if file.delimiter != ',');
        Ok(Self { decimal, by_column, whole_file, presumes_point })
    }

    /// The number in a cell of `column`, or `None` if it holds a word.
    pub fn try_number(&self, column: usize, cell: &Cell) -> Result<Option<f64>> {
        let value = match *cell {
            Cell::Integer(whole) => whole as f64,
            Cell::Float(number) => number,
            _ => match self.read(column, &cell.word()?)? {
                Some(value) => value,
                None => return Ok(None),
            },
        };
        ensure!(!value.is_nan(), "it is NaN, a missing value; fill it in, or remove the row");
        ensure!((value as f32).is_finite(), "{value:e} is beyond the range of float32");
        Ok(Some(value))
    }

    /// The number in a cell of `column`. `fix` is the advice for a cell with a word.
    pub fn number(&self, column: usize, cell: &Cell, fix: &str) -> Result<f64> {
        let Some(value) = self.try_number(column, cell)? else {
            let word = cell.word()?;
            let word = excerpt(&word);
            match self.decimal {
                _ if word.ends_with('%') => {
                    bail!(
                        "{word:?} could be a share or a count of hundredths; write a plain number"
                    )
                }
                Some(mark) => bail!("{word:?} is not a number with decimal = \"{mark}\"; {fix}"),
                None => bail!("{word:?} is not a number; {fix}"),
            }
        };
        Ok(value)
    }

    fn read(&self, column: usize, text: &str) -> Result<Option<f64>> {
        let (point, comma) = match (self.decimal, Readings::of(text)) {
            (Some('.'), readings) => return Ok(readings.point),
            (Some(_), readings) => return Ok(readings.comma),
            (None, Readings { point: Some(a), comma: Some(b) }) if a != b => (a, b),
            (None, Readings { point, comma }) => return Ok(point.or(comma)),
        };
        let in_column = self.by_column[column];
        let shown = if in_column.point || in_column.comma { in_column } else { self.whole_file };
        let has_point = text.contains('.');
        // A single thousands separator may be a typo, so accept one only if the file has others.
        let grouped = self.whole_file.grouped;
        match (shown.point, shown.comma) {
            (true, false) if has_point || grouped => Ok(Some(point)),
            (false, true) if !has_point || grouped => Ok(Some(comma)),
            (false, false) if has_point && self.presumes_point => Ok(Some(point)),
            _ => bail!(
                "{:?} is ambiguous; set decimal = \".\" if it is {point}, or decimal = \",\" \
                 if it is {comma}",
                excerpt(text)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_has_its_readings() {
        let table = [
            ("12", Some(12.0), Some(12.0)),
            ("-1.5", Some(-1.5), None),
            ("\u{2212}1,5", None, Some(-1.5)),
            ("+.5", Some(0.5), None),
            ("1,5E-3", None, Some(0.0015)),
            ("0.125", Some(0.125), None),
            ("1.234", Some(1.234), Some(1234.0)),
            ("1,234", Some(1234.0), Some(1.234)),
            ("1234,567", None, Some(1234.567)),
            ("1.234,5", None, Some(1234.5)),
            ("$1,234,567", Some(1_234_567.0), None),
            ("12,34,567.5", Some(1_234_567.5), None),
            ("1\u{202f}234,5 €", None, Some(1234.5)),
            ("1'234.5", Some(1234.5), None),
            ("(3.5)", Some(-3.5), None),
            ("3,5-", None, Some(-3.5)),
            ("５．１", Some(5.1), None),
            ("TRUE", Some(1.0), Some(1.0)),
        ];
        for (text, point, comma) in table {
            assert_eq!(Readings::of(text), Readings { point, comma }, "{text}");
        }
        for text in ["nan", "inf", "-", ".", "1 2", "1.2.3", "01.02.2024", "5%", "--1", "0x10"] {
            assert_eq!(Readings::of(text), Readings { point: None, comma: None }, "{text}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn any_text_that_rust_reads_as_a_number_has_that_value(
            text in "[-+($€ ]{0,2}[0-9.,' ５e]{0,4}[0-9.,]{0,6}[-+e)0-9é]{0,3}"
        ) {
            let Readings { point, comma } = Readings::of(&text);
            if let Ok(value) = text.parse::<f64>() {
                assert_eq!(point, Some(value));
            }
            let swap = |c| if c == '.' { ',' } else if c == ',' { '.' } else { c };
            let swapped = Readings::of(&text.chars().map(swap).collect::<String>());
            assert_eq!(swapped, Readings { point: comma, comma: point });
        }
    }
}
