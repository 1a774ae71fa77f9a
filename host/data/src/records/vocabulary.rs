//! Numbers the names of classes or categories, and finds a cell among them.

use std::collections::HashMap;

use crate::spelling::fuzzy_key;

/// Words that stand for a missing value, as [`fuzzy_key`] spells them.
const MISSING: [&str; 8] = ["n/a", "#n/a", "na", "<na>", "nan", "-nan", "null", "?"];

/// Whether `word` stands for a missing value, as `NA` does.
pub fn means_missing(word: &str) -> bool {
    word.len() <= 16
        && !word.contains(|c: char| c.is_ascii_digit())
        && MISSING.contains(&&*fuzzy_key(word))
}

/// Names, each with its number.
pub struct Vocabulary {
    exact: HashMap<String, usize>,
    /// `None` where several names have that key.
    by_fuzzy_key: HashMap<String, Option<usize>>,
}

impl Vocabulary {
    /// Numbers `names` from 0.
    pub fn new(names: &[String]) -> Self {
        let mut by_fuzzy_key = HashMap::new();
        for (number, name) in names.iter().enumerate() {
            by_fuzzy_key
                .entry(fuzzy_key(name))
                .and_modify(|found| *found = None)
                .or_insert(Some(number));
        }
        Self { exact: names.iter().cloned().zip(0..).collect(), by_fuzzy_key }
    }

    /// The number of `word`, or else of the only name that differs from it in case or spaces.
    pub fn find(&self, word: &str) -> Option<usize> {
        self.exact.get(word).copied().or_else(|| *self.by_fuzzy_key.get(&fuzzy_key(word))?)
    }
}
