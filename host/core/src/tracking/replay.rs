//! How a tracker asks to be fed the journal again.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Shared by one tracker instance, which makes the request, and the feed that acts on it.
#[derive(Clone, Default)]
pub struct ReplayRequest(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The newest record that the tracker has been given; `None` while it may not ask.
    newest_seq: Option<u64>,
    is_requested: bool,
}

impl ReplayRequest {
    /// Asks for the journal from its first record, and gives the `seq` up to which records will
    /// be repeated. Gives `None` and does nothing during a call that may not ask.
    pub fn request(&self) -> Option<u64> {
        let mut state = self.state();
        state.is_requested |= state.newest_seq.is_some();
        state.newest_seq
    }

    /// Runs a call to the tracker, during which it may ask if there is a `newest_seq`.
    pub fn allow_during<T>(&self, newest_seq: Option<u64>, call: impl FnOnce() -> T) -> T {
        self.state().newest_seq = newest_seq;
        let result = call();
        self.state().newest_seq = None;
        result
    }

    /// Whether the tracker has asked since the last `take`.
    pub fn take(&self) -> bool {
        std::mem::take(&mut self.state().is_requested)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
