//! Records as the values in a row of W&B's history, for both modes.

use std::collections::BTreeMap;

use roundpen_sdk::prelude::*;
use roundpen_support::values;

/// The x axis of every chart. Unlike `_step`, it may go back after a resume.
pub const AXIS: &str = "trainer/global_step";
const MAX_BINS: usize = 512;

/// Values as JSON, by key.
pub type Row = BTreeMap<String, String>;

/// What the run is called at W&B. An empty text is one that is not set.
#[derive(Default)]
pub struct Identity {
    pub id: String,
    pub project: String,
    pub entity: String,
    pub name: String,
    pub group: String,
    pub job_type: String,
    pub tags: Vec<String>,
    pub notes: String,
}

/// A value under its key, which is never one of W&B's own.
pub fn entry(name: &str, json: impl ToString) -> (String, String) {
    let is_reserved = matches!(name, "_step" | "_timestamp" | "_runtime" | "_wandb" | AXIS);
    (if is_reserved { format!("{name} (logged)") } else { name.into() }, json.to_string())
}

/// The entries of a record that has no file.
pub fn entries(body: &Body) -> Vec<(String, String)> {
    match body {
        // W&B's JSON is Python's, with bare words for what is not finite.
        Body::Scalars(scalars) => (scalars.iter())
            .map(|(name, value)| entry(name, values::text(&json_number(*value))))
            .collect(),
        Body::Text(Text { name, text, .. }) => vec![entry(name, json!(text))],
        Body::Histogram(histogram) => {
            let (bins, values) = values::merge_bins(histogram, MAX_BINS);
            let value = json!({"_type": "histogram", "bins": bins, "values": values});
            vec![entry(&histogram.name, value)]
        }
        _ => Vec::new(),
    }
}

/// The entries that every row has. `index` is its `_step`.
pub fn builtin_entries(index: u64, at: At, start: f64) -> Row {
    let builtin = [
        ("_step", json!(index)),
        (AXIS, json!(at.step)),
        ("_timestamp", json!(at.time)),
        ("_runtime", json!((at.time - start).max(0.0))),
    ];
    builtin.into_iter().map(|(key, value)| (key.into(), value.to_string())).collect()
}

pub fn image_value(image: &Image, path: &str, size: u64) -> Value {
    json!({
        "_type": "image-file", "path": path, "format": "png", "width": image.width,
        "height": image.height, "size": size,
    })
}

pub fn table_file(table: &Table) -> String {
    json!({"columns": table.columns, "data": table.rows}).to_string()
}

pub fn table_value(table: &Table, path: &str, size: usize) -> Value {
    json!({
        "_type": "table-file", "path": path, "size": size, "ncols": table.columns.len(),
        "nrows": table.rows.len(),
    })
}

pub fn exit_code(status: Status) -> u64 {
    match status {
        Status::Finished | Status::Stopped => 0,
        Status::Interrupted => 255,
        _ => 1,
    }
}
