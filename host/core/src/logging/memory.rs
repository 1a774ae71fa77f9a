//! What has been said already.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

/// The memory behind warn-once and log-on-change. Whoever owns the thing it describes owns it, so
/// it goes when that thing goes, and a second run or a new model reports again.
#[derive(Debug, Default)]
pub struct LogMemory {
    hasher: RandomState,
    said: HashMap<u64, u64>,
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
        if self.said.len() >= Self::CAPACITY && !self.said.contains_key(&key) {
            return false;
        }
        self.said.insert(key, value) != Some(value)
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
