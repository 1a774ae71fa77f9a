//! What passes between a feed's thread and its owner: orders one way, progress the other.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// What a feed is told to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Order {
    /// Wait for more records.
    #[default]
    Follow,
    /// Deliver the records there are, close the tracker and end.
    Drain,
    /// End now.
    Quit,
}

/// What a feed and its owner know of each other.
#[derive(Clone, Debug, Default)]
pub(super) struct Report {
    pub order: Order,
    /// The last record delivered.
    pub seq: u64,
    /// How many records this feed has delivered.
    pub delivered: u64,
    /// Why the last attempt failed, unless one has succeeded since.
    pub trouble: Option<String>,
    pub restarts: u32,
    pub disabled: bool,
    pub ended: bool,
    pub busy: Duration,
    /// When the call now under way began.
    pub called: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Shared {
    report: Mutex<Report>,
    changed: Condvar,
}

impl Shared {
    pub fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change(&self, change: impl FnOnce(&mut Report)) {
        change(&mut self.report());
        self.changed.notify_all();
    }

    /// Waits at most `longest` for `condition`, and says whether it holds.
    pub fn wait_for(&self, longest: Duration, condition: impl Fn(&Report) -> bool) -> bool {
        let waited = self.changed.wait_timeout_while(self.report(), longest, |r| !condition(r));
        condition(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}
