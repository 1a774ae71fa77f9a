//! A run's settings, for a tracker that undoes a rewind without a replay.

use std::collections::VecDeque;

use roundpen_sdk::prelude::*;

use crate::values::merge;

/// How many records a rewind can undo. They are part of the saved state, which must not grow when a
/// hook logs settings at every step.
const UNDOABLE: usize = 16;

/// All `config` records so far. A rewind can take back the latest 16.
#[derive(Default, Serialize, Deserialize)]
pub struct ConfigSoFar {
    settled: Settings,
    /// Each with its `seq`.
    latest: VecDeque<(u64, Settings)>,
}

impl ConfigSoFar {
    /// Takes the next record.
    pub fn add(&mut self, at: At, more: &Settings) {
        if self.latest.len() == UNDOABLE
            && let Some((_, oldest)) = self.latest.pop_front()
        {
            merge(&mut self.settled, &oldest);
        }
        self.latest.push_back((at.seq, more.clone()));
    }

    /// Forgets the records after `kept_seq`.
    pub fn rewind(&mut self, kept_seq: u64) {
        self.latest.retain(|(seq, _)| *seq <= kept_seq);
    }

    /// The settings, later ones over earlier ones.
    pub fn merged(&self) -> Settings {
        let mut all = self.settled.clone();
        self.latest.iter().for_each(|(_, more)| merge(&mut all, more));
        all
    }

    /// Whether there has been no record.
    pub fn is_empty(&self) -> bool {
        self.settled.is_empty() && self.latest.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewind_takes_back_recent_records_and_old_ones_stay() {
        let (mut config, mut at) = (ConfigSoFar::default(), At::default());
        for seq in 1..=100 {
            at.seq = seq;
            let more = [(format!("key{seq}"), json!(true)), ("last".into(), json!(seq))];
            config.add(at, &Settings::from_iter(more));
        }
        assert_eq!(config.latest.len(), UNDOABLE);
        config.rewind(90);
        assert_eq!((config.merged().len(), &config.merged()["last"]), (91, &json!(90)));
    }
}
