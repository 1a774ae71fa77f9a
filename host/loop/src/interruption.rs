//! Lets a signal cut a long evaluation short, so that the run saves at once and still resumes exactly.
//!
//! Evaluating changes no weight. So the rest of the state is gathered beforehand, and a checkpoint of
//! that takes the run back to before the evaluation, which the resumed run makes in full.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use roundpen_core::engine::Signals;
use roundpen_core::plugin::Requests;
use serde::{Deserialize, Serialize};

use crate::cadence::{self, EpochPosition};
use crate::checkpoint::Saved;
use crate::peers::Peers;
use crate::session::Session;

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

/// Where the loop stood when it began a validation after an update.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PendingValidation {
    pub at: EpochPosition,
    pub requests: Requests,
    /// For each scheduler, the steps that wait for this validation.
    pub waiting_steps: Vec<u64>,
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

impl Session<'_> {
    /// Collective, before a step that follows the epoch's first `batches`. Accumulated gradients cannot
    /// be saved, so a validation inside the step falls back on this moment.
    pub(crate) fn prepare_for_step(&mut self, batches: u64, length: Option<u64>) -> Result<()> {
        self.fallback = Fallback::None;
        if self.checkpointer.is_enabled()
            && self.config.trainer.truncated_bptt_steps.is_none()
            && cadence::validates_inside_step(
                &self.config.trainer,
                &self.progress,
                (batches, length),
            )
            && self.evaluator.has(crate::Split::Validation)
        {
            self.synchronize()?;
            // Dropping the gradients can change the engine's own values, such as the loss scale.
            let engine = self.engine.state()?.extra;
            self.fallback = Fallback::State(Box::new(Saved { engine, ..self.gather_state()? }));
        }
        Ok(())
    }

    /// Collective, before the validation that follows the batch `at`.
    pub(crate) fn prepare_for_validation(&mut self, at: EpochPosition) -> Result<()> {
        if self.checkpointer.is_enabled() && self.accumulation.is_empty() {
            self.synchronize()?;
            let mut saved = self.gather_state()?;
            let (requests, waiting_steps) = (self.requests, self.schedulers.waiting_steps());
            saved.state.pending_validation =
                Some(PendingValidation { at, requests, waiting_steps });
            self.fallback = Fallback::State(Box::new(saved));
        }
        Ok(())
    }

    /// Collective, after [`EvaluationInterrupted`]: saves what the run falls back on.
    pub(crate) fn fall_back(&mut self) -> Result<()> {
        let Fallback::State(saved) = std::mem::replace(&mut self.fallback, Fallback::None) else {
            return Ok(());
        };
        if !std::mem::take(&mut self.accumulation).is_empty() {
            for optimizer in self.optimizers_due() {
                let reduction = self.engine.reduce(optimizer, Signals::default())?;
                (reduction.result)()?;
                reduction.gradients.discard()?;
            }
        }
        self.checkpointer.pins.clone_from(&saved.state.pins);
        self.write_checkpoint(*saved, false)
    }
}
