//! One file of tab-separated points for each scalar, and the latest value of each.

use std::collections::BTreeMap;
use std::io::Write;

use roundpen_sdk::prelude::*;
use roundpen_support::{NameIndex, OutputDir, safe_path, values};

pub const FOLDER: &str = "plots/metrics";

#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    names: NameIndex,
    /// By the position of the scalar's name.
    latest: BTreeMap<usize, f64>,
    step: u64,
    /// The path of each file with the rows that it does not have yet.
    #[serde(skip)]
    pending: BTreeMap<usize, (String, Vec<u8>)>,
    #[serde(skip)]
    pending_rows: usize,
}

impl Series {
    pub fn add(&mut self, at: At, scalars: &[(String, f64)], dir: &mut OutputDir) -> Result {
        for &(ref name, value) in scalars {
            let position = self.names.index_of(name);
            let (path, rows) = self.pending.entry(position).or_insert_with(|| {
                // A folder must not take the name of another scalar's file.
                (safe_path(&name.replace(".tsv/", ".tsv:/")), Vec::new())
            });
            if self.latest.insert(position, value).is_none() {
                let column = path.rsplit('/').next().unwrap_or(path);
                let mark = if matches!(column, "timestamp" | "step") { "_2" } else { "" };
                writeln!(rows, "timestamp\tstep\t{column}{mark}")?;
            }
            write!(rows, "{}\t{}\t", values::milliseconds(at), at.step)?;
            values::push_number(rows, value);
            rows.push(b'\n');
        }
        self.step = at.step;
        self.pending_rows += scalars.len();
        if self.pending_rows < 100_000 { Ok(()) } else { self.flush(dir) }
    }

    pub fn flush(&mut self, dir: &mut OutputDir) -> Result {
        self.pending_rows = 0;
        let mut pending = std::mem::take(&mut self.pending).into_values();
        pending.try_for_each(|(path, rows)| dir.append(&format!("{FOLDER}/{path}.tsv"), rows))
    }

    /// The content of `metrics.json`.
    pub fn latest(&self, status: &str) -> Settings {
        let fixed = [("step", json!(self.step)), ("status", json!(status))];
        let mut nested: Settings =
            fixed.map(|(key, value)| (key.into(), value)).into_iter().collect();
        for (&position, &value) in &self.latest {
            insert(&mut nested, &self.names.names()[position], json_number(value));
        }
        nested
    }
}

/// Nests at each `/`, for as long as no value is in the way.
fn insert(mut table: &mut Settings, mut name: &str, value: Value) {
    for _ in 0..8 {
        let Some((first, rest)) = name.split_once('/') else { break };
        if !table.entry(first).or_insert(json!({})).is_object() {
            break;
        }
        (table, name) = (table[first].as_object_mut().expect("it was just seen to be one"), rest);
    }
    let mut key = name.to_owned();
    while table.contains_key(&key) {
        key += "_2";
    }
    table.insert(key, value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_takes_the_place_of_another() {
        let names = ["a", "a/b", "c/d", "c", "step"].map(String::from);
        let mut series = Series::default();
        let scalars: Vec<_> = names.into_iter().zip([0.0, 1.0, 2.0, 3.0, 4.0]).collect();
        series.add(At::default(), &scalars, &mut OutputDir::default()).unwrap();
        let expected = json!({
            "a": 0.0, "a/b": 1.0, "c": {"d": 2.0}, "c_2": 3.0, "step": 0, "step_2": 4.0, "status": "x",
        });
        assert_eq!(json!(series.latest("x")), expected);
    }
}
