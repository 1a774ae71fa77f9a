//! Reads each step's result as late as possible.
//!
//! Reading a step's result waits for the device. So it is put off until the next step's passes are
//! queued, unless a hook, a scheduler, the log or a checkpoint needs it sooner. Every result is read,
//! and in order, so the moment of reading changes no number.

use anyhow::{Result, bail};
use roundpen_core::config::OnNonFinite;
use roundpen_core::engine::{Outcome, PendingResult, StepResult};
use roundpen_core::logging::LogMemory;
use roundpen_core::metrics::Sums;
use roundpen_core::progress::Progress;

use crate::metric_log::MetricLog;
use crate::peers::Peers;
use crate::stop::StopPolicy;

/// What all optimizers did in one step.
#[derive(Default)]
pub(crate) struct StepSummary {
    pub scalars: Sums,
    /// The optimizers whose gradients were applied.
    pub updated: Vec<usize>,
}

struct Unread {
    optimizer: usize,
    result: PendingResult,
    /// The progress at that reduction. A run that fails on this result reports it.
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum AllDropped {
    NoStepYet,
    ForNoWeight,
    ForNotFinite,
    No,
}

pub(crate) struct StepResults {
    policy: OnNonFinite,
    unread: Option<Unread>,
    summary: StepSummary,
    /// Whether `summary` and `unread` belong to a step that has been counted.
    step_has_ended: bool,
    /// The updates that were dropped because their gradients were not finite.
    pub non_finite_updates: u64,
    /// Why every step of this attempt has been dropped, as long as that is so.
    all_dropped: AllDropped,
    warned: LogMemory,
}

impl StepResults {
    pub fn new(policy: OnNonFinite) -> Self {
        let (summary, warned) = Default::default();
        Self {
            policy,
            unread: None,
            summary,
            step_has_ended: false,
            non_finite_updates: 0,
            all_dropped: AllDropped::NoStepYet,
            warned,
        }
    }

    pub fn set_pending(&mut self, optimizer: usize, result: PendingResult, progress: Progress) {
        assert!(self.unread.is_none(), "each result is read before the next reduction");
        self.unread = Some(Unread { optimizer, result, progress });
    }

    /// Collective: reads the latest reduction's result unless that is done, and says whether it
    /// found gradients that can be applied.
    pub fn read(
        &mut self,
        progress: &mut Progress,
        peers: &mut Peers,
        stop: &mut StopPolicy,
        log: &mut MetricLog,
    ) -> Result<bool> {
        let Some(unread) = self.unread.take() else { return Ok(false) };
        let StepResult { outcome, scalars, signals } = (unread.result)()?;
        peers.receive(signals)?;
        stop.note_time(signals.out_of_time);
        self.summary.scalars.merge(&scalars);
        log.set_step_scalars(&self.summary.scalars);

        self.all_dropped = self.all_dropped.max(match outcome {
            Outcome::NoSamples => AllDropped::ForNoWeight,
            Outcome::NonFinite => AllDropped::ForNotFinite,
            Outcome::Finite | Outcome::Overflow => AllDropped::No,
        });
        let step = unread.progress.step + 1;
        match outcome {
            Outcome::Finite => self.summary.updated.push(unread.optimizer),
            Outcome::NonFinite if self.policy == OnNonFinite::Fail => {
                *progress = unread.progress;
                bail!(
                    "step {step}: the loss or a gradient is NaN or infinite on some rank; no weight has \
                     taken it in. Check the data, lower the learning rate, or set \
                     trainer.on_non_finite = \"skip\""
                );
            }
            Outcome::NonFinite => {
                self.non_finite_updates += 1;
                self.warn_once(step, "the loss or a gradient is not finite");
            }
            Outcome::Overflow => {
                tracing::debug!("step {step}: 16-bit gradients overflowed; lowering the loss scale")
            }
            Outcome::NoSamples => self.warn_once(step, "no rank has any rows or weight"),
        }
        Ok(outcome == Outcome::Finite)
    }

    /// Fails a run that has taken steps, and could learn from none of them. `has_updated` covers its
    /// earlier attempts too.
    pub fn check_learning(&self, has_updated: bool) -> Result<()> {
        match self.all_dropped {
            AllDropped::ForNoWeight if !has_updated => bail!(
                "no update was made: the model's weight output is 0 for every training batch, as when \
                 all labels are masked. Check the labels, and that truncation has not cut them off"
            ),
            AllDropped::ForNotFinite if !has_updated => bail!(
                "no update was made: no step had a finite loss and gradient. Check the data for NaN, \
                 and that not all labels are masked"
            ),
            _ => Ok(()),
        }
    }

    /// Notes that the gradients which were just read are discarded after all.
    pub fn cancel_update(&mut self) {
        self.summary.updated.pop();
    }

    pub fn end_step(&mut self) {
        self.step_has_ended = true;
    }

    /// Whether a step has ended whose summary is yet to be taken.
    pub fn has_untaken_summary(&self) -> bool {
        self.step_has_ended
    }

    /// After [`Self::read`]: the summary of the step that has ended, once.
    pub fn take_summary(&mut self) -> Option<StepSummary> {
        std::mem::take(&mut self.step_has_ended).then(|| std::mem::take(&mut self.summary))
    }

    fn warn_once(&mut self, step: u64, cause: &str) {
        if self.warned.once(cause) {
            tracing::warn!("step {step}: {cause}; skipping this update and any like it");
        }
    }
}
