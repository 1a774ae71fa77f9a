//! The training loop.

use anyhow::{Context, Result};

use super::cadence::{self, InEpoch};
use super::meeting::Notes;
use super::{Session, Split};
use crate::data::{Draw, Numbered, Pass, Position};
use crate::engine::Capture;
use crate::folder::Summary;
use crate::plugin::{Details, EventKind, Requests};
use crate::progress::Stages;
use crate::run::Status;

impl Session<'_> {
    /// Trains to the end, then evaluates the test set. A failure is logged, and is in the summary.
    pub fn fit(mut self) -> Summary {
        let status = self.train();
        self.conclude(status)
    }

    fn train(&mut self) -> Result<Status> {
        let resumed = self.start_plugins()?;
        self.emit(EventKind::FitStart, Details::default())?;
        if !resumed {
            self.check_sanity()?;
        }
        self.meet(Notes::default())?;
        self.report.start_clock();
        let status = loop {
            if let Some(status) = self.ending() {
                break status;
            }
            self.save_if_due()?;
            if let Some(status) = self.epoch()? {
                break status;
            }
        };
        // Saved before the closing events, so that extending the run equals never having stopped.
        if self.unsaved {
            self.save(Capture::Borrow)?;
        }
        if status != Status::Interrupted {
            self.close(status)?;
        }
        Ok(status)
    }

    /// Runs the rest of the current epoch, or gives the reason why the run ends inside it.
    fn epoch(&mut self) -> Result<Option<Status>> {
        let mut pass = self.open_training_pass()?;
        if !self.state.in_epoch {
            if pass.is_over() {
                tracing::warn!(
                    "epoch {} has no training batches; the run ends",
                    self.state.progress.epoch
                );
                return Ok(Some(Status::Finished));
            }
            self.start_epoch()?;
        }
        while !pass.is_over() {
            if self.window.is_empty() {
                if let Some(status) = self.ending() {
                    return Ok(Some(status));
                }
                self.save_if_due()?;
            }
            let Some(next) = self.next_batch(&mut pass)? else { break };
            self.state.position = pass.position;
            let is_last = next.is_last;
            let batches = next.index + u64::from(self.batch(next)?);
            self.after_batch(InEpoch { batches, length: pass.length, ends: is_last })?;
            if self.requests.contains(Requests::END_EPOCH) {
                break;
            }
        }
        self.end_epoch()?;
        Ok(None)
    }

    /// Trains on one batch, unless a hook ends the epoch at its start.
    fn batch(&mut self, Numbered { batch, index, is_last }: Numbered) -> Result<bool> {
        let details = Details { batch: Some(index), ..Details::default() };
        self.unsaved = true;
        self.state.progress.batches.reach(|stages| &mut stages.ready);
        self.emit(EventKind::BatchStart, details)?;
        if self.requests.contains(Requests::END_EPOCH) {
            return Ok(false);
        }
        self.state.progress.batches.reach(|stages| &mut stages.started);
        self.accumulate(batch, details, is_last)?;
        self.state.progress.batches.reach(|stages| &mut stages.processed);
        self.emit(EventKind::BatchEnd, details)?;
        self.state.progress.batches.reach(|stages| &mut stages.completed);
        Ok(true)
    }

    /// Does what is due after a batch, in order. A validation can end the epoch or the run, which
    /// can make an update due, and a validation after that.
    fn after_batch(&mut self, at: InEpoch) -> Result<()> {
        loop {
            let ends = at.ends || self.requests.contains(Requests::END_EPOCH);
            if ends || self.stops() {
                self.end_window_early()?;
            }
            self.log_step()?;
            if !self.take_validation_due(InEpoch { ends, ..at }) {
                return self.move_schedulers_after_validation();
            }
            self.validate()?;
            if !ends {
                self.report.show(&self.state.progress);
            }
        }
    }

    fn take_validation_due(&mut self, at: InEpoch) -> bool {
        let requested = self.take_request(Requests::VALIDATE);
        let due = cadence::validation_is_due(&self.config.trainer, &self.state.progress, at);
        self.can_validate() && (requested || due || (at.ends && self.validates_on_stop()))
    }

    /// Whether there is a validation set, and anything new to validate.
    fn can_validate(&self) -> bool {
        let batches = self.state.progress.batches.total.completed;
        self.has_split(Split::Validation) && self.state.validated_after != Some(batches)
    }

    fn validates_on_stop(&self) -> bool {
        self.stops()
            && cadence::is_validation_epoch(&self.config.trainer, self.state.progress.epoch)
    }

    /// Whether a hook or the clock ends the run now.
    fn stops(&self) -> bool {
        (self.state.stop_requested || self.state.out_of_time)
            && cadence::may_stop(&self.config.trainer, &self.state.progress)
    }

    fn ending(&self) -> Option<Status> {
        if self.stops() && self.state.stop_requested {
            Some(Status::Stopped)
        } else if self.stops() || cadence::is_at_limit(&self.config.trainer, &self.state.progress) {
            Some(Status::Finished)
        } else {
            self.interrupted.then_some(Status::Interrupted)
        }
    }

    fn start_epoch(&mut self) -> Result<()> {
        let progress = &mut self.state.progress;
        (progress.batches.epoch, progress.scheduler_steps.epoch) =
            (Stages::default(), Stages::default());
        (self.state.in_epoch, self.unsaved) = (true, true);
        self.emit(EventKind::EpochStart, Details::default())
    }

    fn end_epoch(&mut self) -> Result<()> {
        self.take_request(Requests::END_EPOCH);
        self.announce_epoch_end()?;
        self.move_epoch_schedulers()?;
        self.state.progress.epoch += 1;
        (self.state.in_epoch, self.state.position, self.unsaved) = (false, Position::Start, true);
        if self.config.checkpoint.every_n_steps.is_none() {
            self.requests |= Requests::SAVE;
        }
        Ok(())
    }

    fn announce_epoch_end(&mut self) -> Result<()> {
        self.log_epoch()?;
        self.emit(EventKind::EpochEnd, Details::default())?;
        self.report.show(&self.state.progress);
        Ok(())
    }

    /// The events after the last checkpoint, which a resume takes back.
    fn close(&mut self, status: Status) -> Result<()> {
        let relied_on = self.state.spared();
        if self.state.in_epoch {
            if self.can_validate() && self.validates_on_stop() {
                self.validate()?;
            }
            self.announce_epoch_end()?;
        }
        if status == Status::Finished && self.state.out_of_time {
            tracing::info!("trainer.max_time is up");
        }
        self.save_final_weights(&relied_on)?;
        self.emit(EventKind::FitEnd, Details::default())?;
        if self.has_split(Split::Test) {
            self.evaluate_split(Split::Test)?;
            self.report.show(&self.state.progress);
        }
        Ok(())
    }

    fn open_training_pass(&mut self) -> Result<Pass> {
        let _span = self.profiler.span("data");
        let draw = Draw { seed: self.config.seed, epoch: self.state.progress.epoch };
        self.note_place("training");
        let source = self.sources.train.as_mut().context("there is no training set")?;
        let contents = source.open(draw.epoch, self.ranks.rank(), self.ranks.count())?;
        let cut = cadence::training_cut(self.config);
        Pass::new(
            contents,
            cut,
            draw,
            self.state.position,
            self.ranks.as_ref(),
            self.engine.uploader(),
        )
    }

    pub(super) fn next_batch(&mut self, pass: &mut Pass) -> Result<Option<Numbered>> {
        self.ranks.check()?;
        let _span = self.profiler.span("data");
        let next = pass.next(self.ranks.as_ref())?;
        if pass.met_empty_batch() && self.said.once("empty batch") {
            tracing::warn!(
                audience = "all",
                "skipping a batch without rows, and any more without a word"
            );
        }
        Ok(next)
    }

    pub(super) fn take_request(&mut self, request: Requests) -> bool {
        let made = self.requests.contains(request);
        self.requests = self.requests.without(request);
        made
    }
}
