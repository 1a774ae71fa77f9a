//! Cells that any reader takes as they were meant.

use roundpen_sdk::prelude::*;

/// A text as a cell.
pub fn quoted(text: &str) -> String {
    escaped(&disarmed(text))
}

/// A text that a spreadsheet would run as a formula gets an apostrophe first.
pub fn disarmed(text: &str) -> String {
    let is_formula =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.into() }
}

pub fn escaped(text: &str) -> String {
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
        other => quoted(&roundpen_support::values::text(other)),
    }
}

pub fn line(cells: impl IntoIterator<Item = String>) -> String {
    let line = cells.into_iter().collect::<Vec<_>>().join(",");
    // Readers pass over a blank line.
    if line.is_empty() { "\"\"\n".into() } else { line + "\n" }
}
