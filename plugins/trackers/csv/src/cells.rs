//! CSV quoting, with a guard against formula injection in spreadsheets.

use roundpen_sdk::prelude::*;
use roundpen_support::FileReader;

/// A text as a cell.
pub fn text_cell(text: &str) -> String {
    quote_if_needed(&escape_formula(text))
}

/// A text that a spreadsheet would run as a formula gets an apostrophe first.
pub fn escape_formula(text: &str) -> String {
    let is_formula =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.into() }
}

pub fn quote_if_needed(text: &str) -> String {
    // Semicolons and tabs too: where they separate cells, a formula could begin after one.
    if text.contains([',', '"', '\n', '\r', ';', '\t']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text.into()
    }
}

pub fn value_cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Number(number) => number.to_string(),
        other => text_cell(&roundpen_support::values::text(other)),
    }
}

pub fn line(cells: impl IntoIterator<Item = String>) -> String {
    let line = cells.into_iter().collect::<Vec<_>>().join(",");
    // Readers pass over a blank line.
    if line.is_empty() { "\"\"\n".into() } else { line + "\n" }
}

/// The cells of the next whole line that [`line`] wrote.
pub fn read_row(reader: &mut FileReader<'_>) -> Result<Option<Vec<String>>> {
    let (mut cells, mut cell, mut in_quotes, mut previous) = (Vec::new(), Vec::new(), false, 0);
    while let Some(&[byte]) = reader.take(1)? {
        match byte {
            b'"' => {
                cell.extend((previous == b'"' && !in_quotes).then_some(byte));
                in_quotes = !in_quotes;
            }
            b',' | b'\n' if !in_quotes => {
                cells.push(String::from_utf8_lossy(&std::mem::take(&mut cell)).into());
                if byte == b'\n' {
                    return Ok(Some(cells));
                }
            }
            _ => cell.push(byte),
        }
        previous = byte;
    }
    Ok(None)
}
