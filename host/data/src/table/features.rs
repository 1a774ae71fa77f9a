//! The columns of `x`: numbers, which may be missing, and categories.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::config::Missing;
use crate::notes;
use crate::records::limits::MAX_COLUMNS;
use crate::records::{Cell, NumberFormat, Records};
use crate::spelling::{excerpt, fuzzy_key};

/// The most categories of one column.
const MAX_CATEGORIES: usize = 10_000;

/// One column of a table that goes into `x`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Feature {
    pub name: String,
    /// In the order of their values in `x`; `None` for a column of numbers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub categories: Option<Vec<String>>,
    /// What stands in for a missing number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fill: Option<f32>,
}

impl Feature {
    /// Appends what `x` holds for the `cached` value of one cell.
    pub fn expand(&self, cached: f32, out: &mut Vec<f32>) {
        match &self.categories {
            Some(all) => {
                out.extend((0..all.len()).map(|category| f32::from(category as f32 == cached)))
            }
            None => out.push(self.fill.filter(|_| cached.is_nan()).unwrap_or(cached)),
        }
    }
}

/// How many values a sample of `x` has.
pub fn width(features: &[Feature]) -> usize {
    features.iter().map(|feature| feature.categories.as_ref().map_or(1, Vec::len)).sum()
}

/// The category in a cell of `column`, or `None` if it is missing. `1` and `1.0` are the same, since
/// pandas writes the second where a column has gaps.
pub fn category(cell: &Cell, column: usize, format: &NumberFormat) -> Result<Option<String>> {
    if cell.is_missing() {
        return Ok(None);
    }
    let name = cell.name("category")?;
    // Without a decimal mark it may be a code, in which leading zeros and the last digits count.
    let number = name.contains(['.', ',']).then(|| format.try_number(column, cell).ok()?).flatten();
    Ok(Some(number.filter(|value| value.fract() == 0.0).map_or(name, |whole| whole.to_string())))
}

/// The sorted categories of each of `columns`: by value if they are numbers, as pandas sorts them.
pub fn find_categories(
    records: &Records,
    columns: &[usize],
    format: &NumberFormat,
) -> Result<Vec<Vec<String>>> {
    let (mut found, mut total) = (vec![BTreeSet::new(); columns.len()], 0);
    let mut has_rows = false;
    if !columns.is_empty() {
        records.for_each(columns, &mut |position, cells| {
            for ((&column, cell), names) in columns.iter().zip(cells).zip(&mut found) {
                let name = records.at(position, column, category(cell, column, format))?;
                total += usize::from(name.is_some_and(|name| names.insert(name)));
                ensure!(
                    names.len() <= MAX_CATEGORIES,
                    "column \"{}\" has more than {MAX_CATEGORIES} categories, which is the limit; \
                     list it in ignore",
                    excerpt(&records.columns()[column])
                );
            }
            has_rows = true;
            ensure!(total <= MAX_COLUMNS, "it has more than {MAX_COLUMNS} categories in all");
            Ok(())
        })?;
        ensure!(has_rows, "it has no rows below its header");
    }
    let sorted = |(&column, names): (&usize, BTreeSet<String>)| {
        let (name, mut names) = (excerpt(&records.columns()[column]), Vec::from_iter(names));
        ensure!(!names.is_empty(), "column \"{name}\" is empty in every row; list it in ignore");
        let value = |name: &String| name.parse::<f64>().ok();
        if names.iter().all(|name| value(name).is_some()) {
            names.sort_by(|a, b| value(a).unwrap_or(0.0).total_cmp(&value(b).unwrap_or(0.0)));
        }
        let mut by_fuzzy_key = BTreeMap::new();
        let alike =
            |category| Some([by_fuzzy_key.insert(fuzzy_key(category), category)?, category]);
        if let Some(pair) = names.iter().map(String::as_str).find_map(alike) {
            let pair = notes::list(pair);
            notes::warn(format!(
                "column \"{name}\" has categories that are nearly the same: {pair}"
            ));
        }
        Ok(names)
    };
    columns.iter().zip(found).map(sorted).collect()
}

/// Gives each column of numbers that has no fill value the one that `missing` asks for. `cached`
/// holds a `float32` for each row and feature.
pub fn choose_fill_values(features: &mut [Feature], cached: &[u8], missing: Missing) -> Result<()> {
    let width = features.len();
    let needs_one = |feature: &&mut Feature| feature.categories.is_none() && feature.fill.is_none();
    for (at, feature) in features.iter_mut().enumerate().filter(|(_, feature)| needs_one(feature)) {
        let column = cached.as_chunks().0.iter().skip(at).step_by(width);
        let values = column.map(|&bytes| f32::from_le_bytes(bytes)).filter(|value| !value.is_nan());
        let fill = match missing {
            Missing::Constant(value) => value,
            Missing::Mean => {
                let (sum, count) = values.fold((0.0, 0.0), |(s, n), v| (s + f64::from(v), n + 1.0));
                sum / count
            }
            Missing::Median => median(values.collect()),
        };
        let name = excerpt(&feature.name);
        ensure!(!fill.is_nan(), "column \"{name}\" is empty in every row; list it in ignore");
        feature.fill = Some(fill as f32);
    }
    Ok(())
}

fn median(mut values: Vec<f32>) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    let mut nth = |n| f64::from(*values.select_nth_unstable_by(n, f32::total_cmp).1);
    (nth(last / 2) + nth(last.div_ceil(2))) / 2.0
}
