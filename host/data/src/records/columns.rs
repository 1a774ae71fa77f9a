//! Finds a file's columns by name.

use std::cell::OnceCell;
use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use roundpen_core::suggest;

use crate::notes;
use crate::spelling::{excerpt, fuzzy_key};

/// The first column of a name, and the second if there are several.
type Positions = (usize, Option<usize>);

/// Each lookup takes constant time, however many columns there are.
pub struct ColumnIndex<'a> {
    names: &'a [String],
    exact: HashMap<&'a str, Positions>,
    by_fuzzy_key: OnceCell<HashMap<String, Positions>>,
}

impl<'a> ColumnIndex<'a> {
    /// Columns with an empty name are never found.
    pub fn new(names: &'a [String]) -> Self {
        Self { names, exact: index(names, |name| name), by_fuzzy_key: OnceCell::new() }
    }

    /// The position of a column, if it is there: by its exact name, or else a similar one.
    pub fn find(&self, name: &str) -> Result<Option<usize>> {
        let similar =
            || self.by_fuzzy_key.get_or_init(|| index(self.names, fuzzy_key)).get(&fuzzy_key(name));
        match self.exact.get(name).or_else(similar) {
            Some((first, Some(second))) => bail!(
                "columns {} and {} are both named \"{}\"; rename one",
                first + 1,
                second + 1,
                excerpt(name)
            ),
            found => Ok(found.map(|&(only, _)| only)),
        }
    }

    /// The position of a column that must be there.
    pub fn require(&self, name: &str) -> Result<usize> {
        self.find(name)?.with_context(|| {
            let named = self.names.iter().filter(|column| !column.is_empty()).map(String::as_str);
            let closest = suggest::closest(name, named.clone());
            let meant = closest.map(|column| format!("did you mean \"{}\"? ", excerpt(column)));
            let (meant, known) = (meant.unwrap_or_default(), notes::list(named));
            format!("it has no column \"{}\"; {meant}It has: {known}", excerpt(name))
        })
    }

    /// The positions of columns that must all be there.
    pub fn require_all(&self, names: &[impl AsRef<str>]) -> Result<Vec<usize>> {
        names.iter().map(|name| self.require(name.as_ref())).collect()
    }
}

fn index<'a, K: Eq + std::hash::Hash>(
    names: &'a [String],
    key: impl Fn(&'a str) -> K,
) -> HashMap<K, Positions> {
    let mut index: HashMap<K, Positions> = HashMap::new();
    for (at, name) in names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
        index
            .entry(key(name))
            .and_modify(|positions| positions.1 = positions.1.or(Some(at)))
            .or_insert((at, None));
    }
    index
}
