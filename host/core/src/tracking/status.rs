//! What a feed's thread shares with its owner, who sets the mode and reads the progress.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// What a feed is told to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Mode {
    /// Wait for more records.
    #[default]
    Follow,
    /// Deliver the records there are, close the tracker and end.
    Drain,
    /// End now.
    Quit,
}

#[derive(Clone, Debug, Default)]
pub(super) struct FeedStatus {
    pub mode: Mode,
    /// The last record delivered.
    pub seq: u64,
    /// How many records this feed has delivered.
    pub delivered: u64,
    /// Why the last attempt failed, unless one has succeeded since.
    pub last_error: Option<String>,
    pub restarts: u32,
    pub disabled: bool,
    pub ended: bool,
    pub busy: Duration,
    /// When the call now under way began.
    pub call_began: Option<Instant>,
}

#[derive(Default)]
pub(super) struct SharedStatus {
    status: Mutex<FeedStatus>,
    changed: Condvar,
}

impl SharedStatus {
    pub fn lock(&self) -> MutexGuard<'_, FeedStatus> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change(&self, change: impl FnOnce(&mut FeedStatus)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    /// Waits at most `longest` for `condition`, and says whether it holds.
    pub fn wait_for(&self, longest: Duration, condition: impl Fn(&FeedStatus) -> bool) -> bool {
        let waited = self.changed.wait_timeout_while(self.lock(), longest, |r| !condition(r));
        condition(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}
