//! Limits on a run file, far above what a run needs, and on the messages that quote it.

use roundpen_core::config::{Checked, Size, require, within};
use toml::de::DeValue;
use toml::{Spanned, Value};

/// The size of the file.
pub const LARGEST_FILE: Size = Size(4 << 20);
/// Tables and lists within each other, and so the parts of a key.
pub const DEEPEST: usize = 64;
/// Tables in one list, such as hooks. Their names are compared with each other.
const MOST_TABLES: usize = 1000;

/// Whether anything lies more than `levels` below `value`. Dotted keys in inline tables can nest so
/// deeply that turning them into a [`Value`] would overflow the stack, so this comes first.
pub fn is_deeper(value: &DeValue<'_>, levels: usize) -> bool {
    let goes_on =
        |inner: &Spanned<DeValue<'_>>| levels == 0 || is_deeper(inner.get_ref(), levels - 1);
    match value {
        DeValue::Table(table) => table.values().any(goes_on),
        DeValue::Array(items) => items.iter().any(goes_on),
        _ => false,
    }
}

/// Refuses settings that lie too deep below `value`, and lists of too many tables.
pub fn check(value: &Value, depth: usize) -> Checked {
    require(depth <= DEEPEST, "", format!("is nested deeper than the limit of {DEEPEST}"))?;
    match value {
        Value::Table(table) => {
            table.iter().try_for_each(|(key, inner)| within(key, check(inner, depth + 1)))
        }
        Value::Array(items) => {
            let tables = items.iter().filter(|item| item.is_table()).count();
            require(
                tables <= MOST_TABLES,
                "",
                format!("has {tables} tables; the limit is {MOST_TABLES}"),
            )?;
            items.iter().try_for_each(|item| check(item, depth + 1))
        }
        _ => Ok(()),
    }
}

/// `text`, or its beginning and its end if it has more than `most` characters.
pub fn shortened(text: &str, most: usize) -> String {
    let count = text.chars().count();
    if count <= most {
        return text.into();
    }
    let (head, tail) = (text.chars().take(most / 2), text.chars().skip(count - most / 2));
    head.chain(['…']).chain(tail).collect()
}
