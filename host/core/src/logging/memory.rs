//! Remembers what has been logged, so that it is not repeated.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

/// The state behind warn-once and log-on-change. It is a field of whatever logs, and not global, so
/// that a second run or a new model reports again.
#[derive(Debug, Default)]
pub struct LogMemory {
    hasher: RandomState,
    logged: HashMap<u64, u64>,
}

impl LogMemory {
    /// Beyond this many keys nothing counts as new, which bounds both memory and noise.
    const CAPACITY: usize = 10_000;

    /// Whether `key` comes for the first time.
    pub fn once(&mut self, key: impl Hash) -> bool {
        self.changed(key, ())
    }

    /// Whether `value` differs from the last one under `key`; a first value does.
    pub fn changed(&mut self, key: impl Hash, value: impl Hash) -> bool {
        let (key, value) = (self.hasher.hash_one(key), self.hasher.hash_one(value));
        if self.logged.len() >= Self::CAPACITY && !self.logged.contains_key(&key) {
            return false;
        }
        self.logged.insert(key, value) != Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn says_a_thing_once_and_again_when_it_changes() {
        let mut memory = LogMemory::default();
        assert_eq!(["a", "b", "a"].map(|key| memory.once(key)), [true, true, false]);
        assert_eq!([1, 1, 2, 1].map(|value| memory.changed("k", value)), [true, false, true, true]);
    }
}
