//! Which columns of a table are its features.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Result, ensure};

use super::inherited::Inherited;
use crate::config::TableConfig;
use crate::notes;
use crate::options::Guessing;
use crate::records::{ColumnIndex, Records};
use crate::spelling::fuzzy_key;

/// The feature columns of a run's first table: those that `features` lists, or else all but the
/// target, the ignored ones and those that describe no sample.
pub fn of_first_table(
    records: &Records,
    config: &TableConfig,
    target: Option<usize>,
    guessing: Guessing,
) -> Result<Vec<usize>> {
    let (names, index) = (records.columns(), ColumnIndex::new(records.columns()));
    if let Some(listed) = &config.features {
        return index.require_all(listed);
    }
    let positions = |listed: &Option<Vec<String>>| -> Result<HashSet<usize>> {
        Ok(index.require_all(listed.as_deref().unwrap_or_default())?.into_iter().collect())
    };
    let (ignored, categorical) = (positions(&config.ignore)?, positions(&config.categorical)?);
    let is_candidate =
        |at: &usize| !names[*at].is_empty() && Some(*at) != target && !ignored.contains(at);
    let mut bookkeeping = match guessing {
        Guessing::Current => bookkeeping_columns(records, &index),
        Guessing::Release0_1 => BTreeMap::new(),
    };
    bookkeeping.retain(|at, _| is_candidate(at) && !categorical.contains(at));
    for what in BTreeSet::from_iter(bookkeeping.values()) {
        let columns =
            bookkeeping.iter().filter(|(_, reason)| *reason == what).map(|(&at, _)| &names[at]);
        notes::warn(format!(
            "left out of x as {what}: {}; list the features to choose otherwise, or these in ignore",
            notes::list(columns)
        ));
    }
    let kept = (0..names.len()).filter(|at| is_candidate(at) && !bookkeeping.contains_key(at));
    let ids = kept.clone().filter(|at| !categorical.contains(at) && names_an_id(&names[*at]));
    if ids.clone().next().is_some() {
        notes::warn(format!(
            "x includes what looks like an id: {}; list it in ignore, unless it is a feature",
            notes::list(ids.map(|at| &names[at]))
        ));
    }
    // By name, since that is how other datasets will find them.
    index.require_all(&kept.map(|at| &names[at]).collect::<Vec<_>>())
}

/// The columns that stand for the features of `first`. A table's own `features` may give them other
/// names, but cannot reorder them.
pub fn of_later_table(
    records: &Records,
    config: &TableConfig,
    first: &Inherited,
) -> Result<Vec<usize>> {
    let inherited: Vec<&str> = first.features.iter().map(|feature| &*feature.name).collect();
    let index = ColumnIndex::new(records.columns());
    let keys = |names: &[&str]| BTreeSet::from_iter(names.iter().map(|name| fuzzy_key(name)));
    let Some(listed) = &config.features else {
        let ignored = keys(&Vec::from_iter(config.ignore.iter().flatten().map(String::as_str)));
        let used = inherited.iter().filter(|name| ignored.contains(&fuzzy_key(name)));
        if !ignored.is_empty() && used.clone().next().is_some() {
            let used = notes::list(used);
            notes::warn(format!("ignore has no effect on the run's features: {used}"));
        }
        return index.require_all(&inherited);
    };
    let listed: Vec<&str> = listed.iter().map(String::as_str).collect();
    ensure!(
        listed.len() == inherited.len(),
        "features must list {} columns, as the training set has: {}",
        inherited.len(),
        notes::list(&inherited)
    );
    index.require_all(if keys(&listed) == keys(&inherited) { &inherited } else { &listed })
}

/// The columns that a program added or that are no quantity, with what each holds.
fn bookkeeping_columns(records: &Records, index: &ColumnIndex) -> BTreeMap<usize, &'static str> {
    let names = records.columns().iter().enumerate();
    // pandas names a column so when it reads a file whose first column has no name.
    let is_row_number = |name: &str| {
        let key = fuzzy_key(name);
        key == "unnamed:0" || key.starts_with("unnamed:0.") || key.starts_with("indexlevel0")
    };
    let mut found: BTreeMap<_, _> =
        names.filter(|(_, name)| is_row_number(name)).map(|(at, _)| (at, "row numbers")).collect();
    if let Records::Parquet(file) = records.first_shard() {
        found.extend(file.time_columns().into_iter().map(|at| (at, "dates or times")));
        let indexes = file.index_columns().into_iter().filter_map(|name| index.find(&name).ok()?);
        found.extend(indexes.map(|at| (at, "the index of a data frame")));
    }
    found
}

/// Whether a name is such as `id`, `user_id`, `PassengerId` or `index`.
fn names_an_id(name: &str) -> bool {
    const NAMES: [&str; 9] =
        ["id", "idx", "index", "uuid", "rowid", "row", "rownames", "rownumber", "level0"];
    let stem = name.get(..name.len().saturating_sub(2)).unwrap_or(name);
    let ends_a_word = stem.ends_with([' ', '_', '-', '.'])
        || stem.ends_with(char::is_lowercase) && name[stem.len()..].starts_with('I');
    NAMES.contains(&&*fuzzy_key(name))
        || ends_a_word && name[stem.len()..].eq_ignore_ascii_case("id")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_known_by_name() {
        for name in ["id", "ID", "user_id", "PassengerId", "customerID", "Order ID", "index"] {
            assert!(names_an_id(name), "{name}");
        }
        for name in ["paid", "PAID", "citric acid", "width", "d", "éé", "é1", "price_index"] {
            assert!(!names_an_id(name), "{name}");
        }
    }
}
