//! Which values a tracker takes and at which step, by design or by mistake.

use roundpen_sdk::prelude::*;

/// One value on its way out.
#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    pub seq: u64,
    pub step: u64,
    pub name: String,
    pub value: f64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Picker {
    records: u64,
    first_names: Option<Vec<String>>,
    last_step: Option<u64>,
}

impl Picker {
    /// The rows of one record, for a tracker that `keeps` some and has this `fault`.
    pub fn rows(&mut self, keeps: &str, fault: &str, at: At, values: &[(String, f64)]) -> Vec<Row> {
        self.records += 1;
        let names = || values.iter().map(|(name, _)| name.clone()).collect();
        let first_names = self.first_names.get_or_insert_with(names);
        let last_step = self.last_step.replace(at.step);
        let step = match fault {
            "counts-steps" => self.records,
            "step-plus-one" => at.step + 1,
            "previous-step" => last_step.unwrap_or(0),
            _ => at.step,
        };
        let row = |(index, (name, value)): (usize, &(String, f64))| {
            let is_wanted = match keeps {
                "every-tenth-step" => at.step.is_multiple_of(10),
                "every-third-record" => self.records.is_multiple_of(3),
                "training" => name.starts_with("train/"),
                "validation" => name.starts_with("val/"),
                _ => true,
            };
            let is_dropped = match fault {
                "drops-nan" | "drops-nan-aloud" => !value.is_finite(),
                "drops-infinity" => value.is_infinite(),
                "drops-record-with-nan" => values.iter().any(|(_, value)| value.is_nan()),
                "drops-zero" => *value == 0.0,
                "drops-negative" => *value < 0.0,
                "first-names" => !first_names.contains(name),
                "one-record-a-step" => last_step == Some(at.step),
                "first-hundred-keys" => index >= 100,
                "ascii-names" => !name.is_ascii(),
                _ => false,
            };
            if is_dropped && fault == "drops-nan-aloud" {
                log::WARN.once("values that are not finite are left out");
            }
            let value = match fault {
                "nan-as-zero" if !value.is_finite() => 0.0,
                "two-decimals" => (value * 100.0).round() / 100.0,
                "whole-numbers" => value.round(),
                _ => *value,
            };
            (is_wanted && !is_dropped).then(|| Row { seq: at.seq, step, name: name.clone(), value })
        };
        values.iter().enumerate().filter_map(row).collect()
    }
}

/// The last, the lowest and the mean of each of some metrics.
pub fn summary(rows: &[Row]) -> Value {
    let of_one = |name: &str| {
        let values = rows.iter().filter(|row| row.name == name).map(|row| row.value);
        let values: Vec<f64> = values.filter(|value| value.is_finite()).collect();
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        json!({"last": values.last(), "lowest": values.iter().copied().reduce(f64::min), "mean": mean})
    };
    json!({"train/loss": of_one("train/loss"), "val/loss": of_one("val/loss")})
}
