//! The training loop: epochs, batches, optimizer steps and validations.

use anyhow::{Context, Result};
use roundpen_core::config::{Amount, Interval};
use roundpen_core::data::{RngKey, Staged};
use roundpen_core::engine::{MicroBatch, Place, Reduction};
use roundpen_core::plugin::{Details, EventKind, Requests};
use roundpen_core::progress::Stages;
use roundpen_core::random::Random;
use roundpen_core::run::Status;

use crate::batches::{BatchIterator, IndexedBatch, Position};
use crate::cadence::{self, EpochPosition};
use crate::checkpoint::PendingValidation;
use crate::evaluator::Split;
use crate::hooks::Answers;
use crate::interruption::Fallback;
use crate::listener;
use crate::session::{Session, events};

impl Session<'_> {
    /// Trains to the end, then evaluates the test set.
    pub(crate) fn train(&mut self) -> Result<Status> {
        if let Some(pending) = self.start_training()? {
            self.resume_validation(pending)?;
        }
        let status = loop {
            if let Some(status) = self.between_steps()? {
                break status;
            }
            if let Some(status) = self.train_epoch()? {
                break status;
            }
        };
        self.end_training(status)?;
        Ok(status)
    }

    /// Runs the rest of the current epoch, or gives the reason why the run ends inside it.
    fn train_epoch(&mut self) -> Result<Option<Status>> {
        let mut batches = self.open_epoch()?;
        if !self.data.in_epoch {
            if batches.is_over() {
                tracing::warn!(
                    "epoch {} has no training batches; the run ends",
                    self.progress.epoch
                );
                return Ok(Some(Status::Finished));
            }
            self.start_epoch()?;
        }
        while !batches.is_over() || self.data.splits.has_more() {
            if self.accumulation.is_empty() {
                if let Some(status) = self.between_steps()? {
                    return Ok(Some(status));
                }
                self.prepare_for_step(batches.next_index, batches.length)?;
            }
            let (model, ranks) = (self.engine.listener(), &*self.peers.ranks);
            let next =
                self.data.next_batch(&mut batches, self.config, model, ranks, &self.profiler)?;
            let Some((batch, split)) = next else { break };
            self.data.empty_batches.check(&batches);
            let (index, ends, length) = (batch.index, batch.is_last, batches.length);
            let is_inside_batch = self.data.splits.has_more();
            let trained = index + u64::from(self.train_batch(batch, split)? && !is_inside_batch);
            self.after_batch(EpochPosition { batches: trained, length, ends, is_inside_batch })?;
            if self.requests.contains(Requests::END_EPOCH) {
                break;
            }
        }
        self.end_epoch()?;
        Ok(None)
    }

    /// Gives the reason why the run ends here, or else saves a checkpoint if one is due.
    fn between_steps(&mut self) -> Result<Option<Status>> {
        let ending = self.stop.ending(&self.progress, self.peers.is_interrupted());
        if ending.is_none() {
            self.checkpointer.check()?;
            if self.checkpointer.is_due {
                self.save_checkpoint(true)?;
            }
        }
        Ok(ending)
    }

    fn open_epoch(&mut self) -> Result<BatchIterator> {
        let _span = self.profiler.span("data");
        self.note_place();
        let (ranks, rng_key) =
            (&*self.peers.ranks, RngKey { seed: self.config.seed, epoch: self.progress.epoch });
        if let Some(listener) = self.engine.listener() {
            listener.note_place(listener::place_of(&self.progress));
        }
        let source = self.data.source.as_mut().context("there is no training set")?;
        let contents = source.open(rng_key.epoch, ranks.rank(), ranks.count())?;
        let batching = cadence::training_batching(self.config);
        BatchIterator::new(
            contents,
            batching,
            rng_key,
            self.data.position,
            ranks,
            self.engine.uploader(),
        )
    }

    fn start_epoch(&mut self) -> Result<()> {
        self.progress.batches.epoch = Stages::default();
        self.progress.scheduler_steps.epoch = Stages::default();
        (self.data.in_epoch, self.checkpointer.has_unsaved_work) = (true, true);
        self.notify_model(EventKind::EpochStart)?;
        self.emit(EventKind::EpochStart, Details::default())
    }

    /// Trains on one batch. Gives `false` if a hook ended the epoch at `batch-start` instead.
    fn train_batch(&mut self, batch: IndexedBatch, split: Option<u64>) -> Result<bool> {
        let IndexedBatch { data, index, is_last } = batch;
        let details = Details { batch: Some(index), split, ..Details::default() };
        self.checkpointer.has_unsaved_work = true;
        self.progress.batches.reach(|stages| &mut stages.ready);
        self.emit(EventKind::BatchStart, details)?;
        if self.requests.contains(Requests::END_EPOCH) {
            return Ok(false);
        }
        self.progress.batches.reach(|stages| &mut stages.started);
        self.note_place();
        self.log.count_samples(if split > Some(0) { 0 } else { data.batch.rows });
        self.prepare_model(index, split)?;
        self.accumulation.batches += 1;
        (self.accumulation.latest, self.accumulation.split) = (Some(index), split);
        let ends_step =
            is_last || self.accumulation.batches >= self.config.trainer.accumulate_grad_batches;
        self.forward_and_backward(data, ends_step)?;
        if ends_step {
            self.end_step()?;
        }
        self.progress.batches.reach(|stages| &mut stages.processed);
        self.emit(EventKind::BatchEnd, details)?;
        self.progress.batches.reach(|stages| &mut stages.completed);
        Ok(true)
    }

    /// Sets the frozen groups, the position, the hidden state and the scheduled values for a batch.
    fn prepare_model(&mut self, batch: u64, split: Option<u64>) -> Result<()> {
        if self.accumulation.is_empty() {
            self.frozen.apply(self.progress.step, self.schedulers.groups(), self.engine)?;
        }
        if let Some(listener) = self.engine.listener() {
            listener.note_place(Place { batch, ..listener::place_of(&self.progress) });
        }
        let trainer = &self.config.trainer;
        if trainer.has_hidden_state() {
            self.engine.carry_state(split > Some(0) || trainer.carry_state && batch > 0)?;
        }
        self.send_values_to_model()
    }

    /// Accumulates a gradient for each optimizer that is due. At the end of a step, each one updates
    /// before the next one's forward pass.
    fn forward_and_backward(&mut self, mut data: Staged, ends_step: bool) -> Result<()> {
        let (step, rank) = (self.progress.step, self.peers.ranks.rank() as u64);
        let mut optimizers = self.optimizers_due().into_iter().peekable();
        while let Some(optimizer) = optimizers.next() {
            let keys = [self.config.seed, step, self.accumulation.batches, optimizer as u64, rank];
            let is_needed_again = optimizers.peek().is_some();
            self.engine.accumulate(MicroBatch {
                data: if is_needed_again { data.duplicate() } else { std::mem::take(&mut data) },
                optimizer,
                seed: Random::new("training", &keys).next_u64(),
                is_last: ends_step,
                profiler: &self.profiler,
            })?;
            if ends_step {
                self.optimizer_step(optimizer)?;
            }
        }
        Ok(())
    }

    fn optimizer_step(&mut self, optimizer: usize) -> Result<()> {
        // The previous step decides this one's learning rate. The device is busy with the passes that
        // were just queued, so waiting for that step costs nothing now.
        self.synchronize()?;
        let signals = self.peers.own_signals(self.stop.clock_has_run_out());
        let span = self.profiler.span("communication");
        let Reduction { gradients, result } = self.engine.reduce(optimizer, signals)?;
        drop(span);
        self.results.set_pending(optimizer, result, self.progress);

        let mut answers = Answers::default();
        if self.hooks.has_subscriber(EventKind::BeforeUpdate)
            && self.results.read(
                &mut self.progress,
                &mut self.peers,
                &mut self.stop,
                &mut self.log,
            )?
        {
            let optimizer = Some((optimizer, self.config.optimizer[optimizer].name.as_str()));
            let (batch, split) = (self.accumulation.latest, self.accumulation.split);
            let details = Details { batch, split, optimizer, ..Details::default() };
            answers =
                events!(self).emit(EventKind::BeforeUpdate, details, &*gradients.tensors())?;
        }
        let span = self.profiler.span("optimizer");
        if answers.requests.take(Requests::SKIP_UPDATE) {
            self.results.cancel_update();
            gradients.discard()?;
        } else {
            gradients.apply(self.schedulers.groups())?;
        }
        drop(span);
        self.apply_answers(answers)
    }

    /// Counts the step whether or not it changed a weight, so that steps keep pace with the data.
    fn end_step(&mut self) -> Result<()> {
        if self.results.has_untaken_summary() {
            self.synchronize()?;
        }
        self.accumulation = Default::default();
        self.progress.step += 1;
        self.note_place();
        self.engine.end_step(self.progress.step)?;
        self.results.end_step();
        self.checkpointer.after_step(self.progress.step);
        // A hook for `failure` must see the latest step, and ranks cannot synchronize after a failure.
        if self.log.logs_step(self.progress.step)
            || self.schedulers.need_each_step()
            || self.hooks.has_subscriber(EventKind::Failure)
        {
            self.synchronize()?;
        }
        self.sync_manual_optimization()
    }

    /// Collective: waits for the latest step's result, so that the metrics and the learning rates are
    /// up to date. Call it before anything reads them.
    pub(crate) fn synchronize(&mut self) -> Result<()> {
        self.results.read(&mut self.progress, &mut self.peers, &mut self.stop, &mut self.log)?;
        let Some(step) = self.results.take_summary() else { return Ok(()) };
        self.log.record_step(&self.progress, &step.scalars, self.schedulers.metrics());
        self.schedulers.after_step(&step.updated, &mut self.progress, self.log.latest())
    }

    /// Does what is due after a batch, in order. A validation can end the epoch or the run, which
    /// can make a step due, and a validation after that.
    fn after_batch(&mut self, at: EpochPosition) -> Result<()> {
        loop {
            let ends = at.ends || self.requests.contains(Requests::END_EPOCH);
            if !self.accumulation.is_empty()
                && (ends || self.stop.stops_early(&self.progress, false))
            {
                for optimizer in self.optimizers_due() {
                    self.optimizer_step(optimizer)?;
                }
                self.end_step()?;
            }
            self.log.write_step(self.engine)?;
            let is_due = self.requests.take(Requests::VALIDATE)
                || cadence::validation_is_due(
                    &self.config.trainer,
                    &self.progress,
                    (EpochPosition { ends, ..at }, self.accumulation.is_empty()),
                )
                || ends && self.validates_on_stop();
            if !(is_due && self.evaluator.can_validate(&self.progress)) {
                return self.schedulers.after_batch(&mut self.progress, self.log.latest());
            }
            self.prepare_for_validation(at)?;
            self.validate()?;
            if !ends {
                self.log.show(&self.progress);
            }
        }
    }

    pub(crate) fn validates_on_stop(&self) -> bool {
        self.stop.stops_early(&self.progress, self.accumulation.is_empty())
            && cadence::is_validation_epoch(&self.config.trainer, self.progress.epoch)
    }

    pub(crate) fn validate(&mut self) -> Result<()> {
        self.synchronize()?;
        self.progress.validations += 1;
        self.evaluator.validated_after = Some(self.progress.batches.total.completed);
        self.evaluate_split(Split::Validation)?;
        let count = self.progress.validations;
        self.schedulers.after(Interval::Validation, count, &mut self.progress, self.log.latest())
    }

    pub(crate) fn evaluate_split(&mut self, split: Split) -> Result<()> {
        self.log.journal.set_position(self.progress.step, self.progress.epoch);
        self.send_values_to_model()?;
        let (has_fallback, events) = (!matches!(self.fallback, Fallback::None), &mut events!(self));
        let results = self.evaluator.evaluate(split, false, has_fallback, self.engine, events)?;
        self.log.write_results(results)?;
        self.sync_manual_optimization()?;
        self.emit(split.events()[2], Details::default())
    }

    fn end_epoch(&mut self) -> Result<()> {
        self.requests.take(Requests::END_EPOCH);
        self.announce_epoch_end()?;
        // With a limit on the batches, the next epoch may still find samples to learn from.
        if self.config.trainer.limit_train_batches == Amount::ALL {
            self.results.check_learning(self.schedulers.has_updated())?;
        }
        let epochs = self.progress.epoch + 1;
        self.schedulers.after(Interval::Epoch, epochs, &mut self.progress, self.log.latest())?;
        (self.progress.epoch, self.data.in_epoch, self.data.position) =
            (epochs, false, Position::Start);
        self.data.splits = Default::default();
        self.checkpointer.after_epoch();
        Ok(())
    }

    pub(crate) fn announce_epoch_end(&mut self) -> Result<()> {
        self.synchronize()?;
        self.log.write_epoch(self.engine)?;
        self.notify_model(EventKind::EpochEnd)?;
        self.emit(EventKind::EpochEnd, Details::default())?;
        self.log.show(&self.progress);
        Ok(())
    }

    /// Runs the validation that a signal cut short, and what follows it in [`Self::train_epoch`].
    fn resume_validation(&mut self, pending: PendingValidation) -> Result<()> {
        self.requests |= pending.requests | Requests::VALIDATE;
        self.schedulers.set_waiting_steps(&pending.waiting_steps);
        // A checkpoint may have been due, and the one that the run resumed from is now out of date.
        self.checkpointer.is_due = true;
        self.after_batch(pending.at)?;
        if pending.at.ends || self.requests.contains(Requests::END_EPOCH) {
            self.end_epoch()?;
        }
        Ok(())
    }
}
