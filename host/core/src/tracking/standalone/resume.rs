//! Infers from which step a loop has resumed, from the steps that it logs.
//!
//! A loop that goes on from a checkpoint logs again what it logged after that checkpoint. So its
//! first point on a *curve*, a name that was logged at rising steps, says where to cut the journal:
//! just before that curve's old point there. Each curve is compared with itself alone, since a loop
//! may count batches for one and epochs for another. What a script logs once at each start, such as
//! its number of parameters at step 0, is no curve and voids nothing.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::Result;

use super::history::{History, names, records};
use crate::tracking::handle::At;
use crate::tracking::record::{Body, Record};

/// A loop that logs this many records and repeats no point has resumed from the journal's end.
const MAX_UNDECIDED_RECORDS: usize = 1000;

/// One logging call of the user's loop.
#[derive(Clone)]
pub(super) struct LogCall {
    pub at: At,
    pub body: Body,
    pub tracker: Option<String>,
}

pub(super) struct Resume {
    earlier: History,
    /// What this attempt has logged, to be written again after a cut.
    pub logged: Vec<LogCall>,
    /// The step at which this attempt first logged each name.
    first_steps: HashMap<String, u64>,
}

impl Resume {
    pub fn new(earlier: History) -> Self {
        Self { earlier, logged: Vec::new(), first_steps: HashMap::new() }
    }

    pub fn keep_all(&mut self) {
        self.earlier.spans.clear();
    }

    /// Notes `entry`. If it shows that the loop has gone back, gives the last record to keep.
    pub fn observe(&mut self, journal: &Path, entry: LogCall) -> Result<Option<u64>> {
        let repeated = self.note(entry);
        if repeated.is_empty() {
            return Ok(None);
        }
        self.last_kept(records(journal)?, &repeated).map(Some)
    }

    /// Whether no later record can be a repetition.
    pub fn is_past_the_end(&self) -> bool {
        self.logged.len() >= MAX_UNDECIDED_RECORDS
            || self.first_steps.values().any(|&step| step > self.earlier.end.step)
    }

    /// Returns the curves that `entry` repeats, each with the first step that this attempt logged.
    fn note(&mut self, entry: LogCall) -> HashMap<String, u64> {
        let mut repeated = HashMap::new();
        if let Some(step) = entry.at.step.filter(|_| !entry.at.is_side_count) {
            for name in names(&entry.body) {
                let first = *self.first_steps.entry(name.clone()).or_insert(step);
                // A name with one old point counts as a curve once this attempt logs a later step.
                let goes_back = self.earlier.spans.get(name).is_some_and(|old| {
                    old.rises && (old.first < old.last || first < step) && first <= old.last
                });
                repeated.extend(goes_back.then(|| (name.clone(), first)));
            }
        }
        self.logged.push(entry);
        repeated
    }

    fn last_kept(
        &self,
        records: impl Iterator<Item = Result<Record>>,
        repeated: &HashMap<String, u64>,
    ) -> Result<u64> {
        let points = self
            .logged
            .iter()
            .flat_map(|entry| names(&entry.body).filter_map(|name| Some((name, entry.at.step?))));
        let logged_again: HashSet<_> = points.collect();
        let lowest_step = repeated.values().copied().min().unwrap_or_default();
        // The last record that this attempt has not replaced, and the last such at an earlier step.
        let (mut last, mut last_earlier) = (0, 0);
        for record in records {
            let Record { seq, body, step, .. } = record?;
            match names(&body).filter_map(|name| repeated.get(name)).min() {
                Some(&first) if step == first => return Ok(last),
                // The curve has no old point at that step, so the other records must tell.
                Some(&first) if step > first => return Ok(last_earlier),
                _ if names(&body).any(|name| logged_again.contains(&(name, step))) => {}
                _ if step <= lowest_step => (last, last_earlier) = (seq, seq),
                _ => last = seq,
            }
        }
        Ok(self.earlier.end.seq)
    }
}

/// The last record before the first one that is past `step`.
pub(super) fn last_seq_within(journal: &Path, step: u64) -> Result<u64> {
    let mut last = 0;
    for record in records(journal)? {
        match record? {
            record if record.step > step => break,
            record => last = record.seq,
        }
    }
    Ok(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records of one scalar each, from words such as `loss@3`.
    fn points(text: &str) -> Vec<Record> {
        let record = |(seq, word): (u64, &str)| {
            let (name, step) = word.split_once('@').unwrap();
            let body = Body::Scalars { values: [(name.to_owned(), 0.0)].into() };
            Record { seq, body, step: step.parse().unwrap(), epoch: 0, time: 0.0, tracker: None }
        };
        (1..).zip(text.split_whitespace()).map(record).collect()
    }

    /// What remains of `old` once a resumed loop has logged `new`.
    fn kept(old: &str, new: &str) -> String {
        let mut earlier = History::default();
        points(old).iter().for_each(|record| earlier.add(&record.body, true, record.step, 0));
        let (mut resume, mut count) = (Resume::new(earlier), u64::MAX);
        for Record { body, step, .. } in points(new) {
            let at = At { step: Some(step), ..At::default() };
            let repeated = resume.note(LogCall { at, body, tracker: None });
            if !repeated.is_empty() {
                count = resume.last_kept(points(old).into_iter().map(Ok), &repeated).unwrap();
                break;
            } else if resume.is_past_the_end() {
                break;
            }
        }
        old.split(' ').take(count as usize).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_first_repeated_point_of_a_curve_says_where_to_cut() {
        for (old, new, expected) in [
            ("loss@1 loss@2 loss@3 image@3", "loss@2", "loss@1"),
            ("loss@1 loss@2", "loss@3 loss@1", "loss@1 loss@2"),
            ("loss@1", "loss@1 loss@2", ""),
            // What precedes the curve at its own step stays, unless it was logged again.
            ("val@1 loss@2 val@2 loss@3", "val@2", "val@1 loss@2"),
            ("loss@1 image@2 loss@2", "image@2 loss@2", "loss@1"),
            // The loop logs at a step at which it did not before.
            ("val@0 loss@1 loss@2 loss@3 val@3", "val@1", "val@0 loss@1"),
            // What each start logs once, and what is new, voids nothing.
            ("size@0 loss@1 loss@2", "size@0 loss@2", "size@0 loss@1"),
            ("loss@1 loss@2", "test@0 test@1", "loss@1 loss@2"),
            // Curves over epochs, over evaluation batches, and over a count that starts anew.
            ("loss@10 val@0 loss@20 val@1 loss@30", "val@1", "loss@10 val@0 loss@20"),
            ("loss@1 batch@50 loss@2 batch@99", "loss@2", "loss@1 batch@50"),
            ("i@0 i@1 loss@1 i@0 i@1 loss@2", "i@0 loss@3", "i@0 i@1 loss@1 i@0 i@1 loss@2"),
        ] {
            assert_eq!(kept(old, new), expected, "{old}, then {new}");
        }
    }
}
