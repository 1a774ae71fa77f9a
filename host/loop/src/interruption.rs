//! Lets a signal cut a long evaluation short, so that the run saves at once and still resumes exactly.
//!
//! Evaluating changes no weight. So the rest of the state is gathered beforehand, and a checkpoint of
//! that takes the run back to before the evaluation, which the resumed run makes in full.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::checkpoint::Saved;
use crate::peers::Peers;

/// About how often the ranks of an evaluation ask each other whether one has had a signal.
const POLL_PERIOD: Duration = Duration::from_millis(100);

/// The error with which an evaluation ends, on all ranks, when it is cut short.
#[derive(Debug)]
pub(crate) struct EvaluationInterrupted;

impl fmt::Display for EvaluationInterrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a signal cut the evaluation short")
    }
}

impl std::error::Error for EvaluationInterrupted {}

/// What a run falls back on if a signal cuts an evaluation short.
pub(crate) enum Fallback {
    /// Nothing, so the evaluation runs to its end.
    None,
    /// What is on disk already.
    Disk,
    /// This state, with the weights as they were after the latest update.
    State(Box<Saved>),
}

/// Looks for a signal between an evaluation's batches. With several ranks that takes a message, so
/// they agree on a number of batches that fills [`POLL_PERIOD`].
pub(crate) struct SignalPoll {
    interval: u64,
    batches_left: u64,
    since: Instant,
}

impl SignalPoll {
    pub fn new() -> Self {
        Self { interval: 1, batches_left: 0, since: Instant::now() }
    }

    /// Collective, before each batch: whether any rank has had a signal.
    pub fn is_interrupted(&mut self, peers: &mut Peers) -> Result<bool> {
        if self.batches_left == 0 {
            let is_late = peers.poll(self.since.elapsed() > POLL_PERIOD)?;
            self.interval = if is_late { self.interval.div_ceil(2) } else { self.interval + 1 };
            (self.batches_left, self.since) = (self.interval, Instant::now());
        }
        self.batches_left -= 1;
        Ok(peers.is_interrupted())
    }
}
