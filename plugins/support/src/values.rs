//! Numbers and settings, in the forms that services take.

use std::collections::BTreeMap;
use std::fmt::Display;

use roundpen_sdk::prelude::*;

/// Appends the shortest text that parses back to `value`, or `NaN`, `Infinity` or `-Infinity`.
pub fn push_number(to: &mut Vec<u8>, value: f64) {
    match json_number(value) {
        Value::String(word) => to.extend_from_slice(word.as_bytes()),
        _ => roundpen_sdk::serde_json::to_writer(to, &value).expect("a Vec takes any bytes"),
    }
}

/// A record's time in milliseconds since 1970.
pub fn milliseconds(at: At) -> u64 {
    (at.time * 1000.0) as u64
}

/// The name of the status with which a run ended, or `running`.
pub fn status_name(status: Option<Status>) -> &'static str {
    status.map_or("running", Status::name)
}

/// A string as it is, and any other value as JSON.
pub fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Adds settings to earlier ones, table by table.
pub fn merge(into: &mut Settings, more: &Settings) {
    for (key, value) in more {
        match (into.get_mut(key), value) {
            (Some(Value::Object(old)), Value::Object(new)) => merge(old, new),
            _ => drop(into.insert(key.clone(), value.clone())),
        }
    }
}

/// Settings under dotted keys, such as `optimizer.0.lr`. Lists of plain values stay whole.
pub fn flatten(settings: &Settings) -> BTreeMap<String, &Value> {
    flatten_with(settings, '.')
}

/// Like [`flatten`], for a service that nests keys at another `separator`.
pub fn flatten_with(settings: &Settings, separator: char) -> BTreeMap<String, &Value> {
    let mut flat = BTreeMap::new();
    let mut open: Vec<_> = settings.iter().rev().map(|(key, value)| (key.clone(), value)).collect();
    while let Some((key, value)) = open.pop() {
        let inner = |name: &dyn Display, value| (format!("{key}{separator}{name}"), value);
        match value {
            Value::Object(table) => open.extend(table.iter().map(|(name, item)| inner(name, item))),
            Value::Array(items) if items.iter().any(Value::is_object) => {
                open.extend(items.iter().enumerate().map(|(index, item)| inner(&index, item)));
            }
            Value::Array(items) if items.is_empty() => {}
            Value::Null => {}
            _ => drop(flat.insert(key, value)),
        }
    }
    flat
}

/// A histogram's edges and counts, with neighbouring bins merged if there are more than `max_bins`.
pub fn merge_bins(histogram: &Histogram, max_bins: usize) -> (Vec<f64>, Vec<u64>) {
    let Histogram { edges, counts, .. } = histogram;
    let width = counts.len().div_ceil(max_bins).max(1);
    let kept = edges.iter().take(counts.len()).step_by(width).chain(edges.last());
    (kept.copied().collect(), counts.chunks(width).map(|bins| bins.iter().sum()).collect())
}

/// Percent-encodes each part of a path.
pub fn encode_path(path: &str) -> String {
    path.split('/').map(http::encode).collect::<Vec<_>>().join("/")
}

/// Each row of a table as an object.
pub fn row_objects(table: &Table) -> Vec<Settings> {
    let mut names = crate::Names::default();
    let columns: Vec<String> = (table.columns.iter().enumerate())
        .map(|(index, column)| names.get(&index.to_string(), |_| column.clone()).to_owned())
        .collect();
    table
        .rows
        .iter()
        .map(|row| columns.iter().cloned().zip(row.iter().cloned()).collect())
        .collect()
}

/// A time in UTC as `2026-01-31T23:59:59.123456`.
pub fn utc(time: f64) -> String {
    let micros = (time * 1e6).round() as u64;
    let (mut days, seconds) = (micros / 86_400_000_000, micros / 1_000_000 % 86_400);
    let is_leap = |year: u64| {
        year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400))
    };
    let (mut year, mut month) = (1970, 1);
    while days >= 365 + u64::from(is_leap(year)) {
        days -= 365 + u64::from(is_leap(year));
        year += 1;
    }
    for length in [31, 28 + u64::from(is_leap(year)), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
        if days < length {
            break;
        }
        (days, month) = (days - length, month + 1);
    }
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{:02}T{clock}.{:06}", days + 1, micros % 1_000_000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_cross_leap_days_and_years() {
        assert_eq!(utc(0.0), "1970-01-01T00:00:00.000000");
        assert_eq!(utc(951_868_799.5), "2000-02-29T23:59:59.500000");
        assert_eq!(utc(1_798_761_599.0), "2026-12-31T23:59:59.000000");
    }

    #[test]
    fn merged_bins_keep_the_range_and_the_total() {
        let histogram = Histogram::new("", vec![0., 1., 2., 3., 4., 5.], vec![1; 5], 0., 0.);
        assert_eq!(merge_bins(&histogram, 3), (vec![0., 2., 4., 5.], vec![2, 2, 1]));
        assert_eq!(merge_bins(&histogram, 5), (histogram.edges, histogram.counts));
    }

    #[test]
    fn settings_merge_by_table_and_flatten() {
        let object = |value: Value| value.as_object().unwrap().clone();
        let mut settings = object(json!({"a": {"b": 1, "c": [1, 2]}, "d": [{"e": null, "f": 1}]}));
        merge(&mut settings, &object(json!({"a": {"b": 2}})));
        assert_eq!(json!(flatten(&settings)), json!({"a.b": 2, "a.c": [1, 2], "d.0.f": 1}));
    }
}
