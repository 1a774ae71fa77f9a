//! A session's entry points, and what happens before and after the loop, also when it fails.

use std::time::Duration;

use anyhow::Result;
use roundpen_core::array::NamedArrays;
use roundpen_core::config::TestWeights;
use roundpen_core::engine::Selection;
use roundpen_core::plugin::{Details, EventKind};
use roundpen_core::run::Status;
use roundpen_core::tracking::{Delivery, Summary};
use roundpen_core::{logging, weights};

use crate::checkpoint;
use crate::checkpoint::PendingValidation;
use crate::evaluator::Split;
use crate::interruption::{EvaluationInterrupted, Fallback};
use crate::session::{Session, events};

/// How long trackers get after a signal or a failure, when a SIGKILL may soon follow.
const SHORT_TRACKER_WAIT: Duration = Duration::from_secs(5);

impl Session<'_> {
    /// Trains to the end, then evaluates the test set. A failure is logged, and is in the summary.
    pub fn fit(mut self) -> Summary {
        let status = match self.train() {
            Err(error) if error.is::<EvaluationInterrupted>() => {
                self.fall_back().map(|()| Status::Interrupted)
            }
            status => status,
        };
        self.conclude(status)
    }

    /// Evaluates the weights as they are. A failure is logged, and is in the summary.
    pub fn evaluate(mut self, split: Split) -> Summary {
        let status =
            self.hooks.start(self.log.trackers()).and_then(|()| self.evaluate_split(split));
        self.conclude(status.map(|()| Status::Finished))
    }

    /// Runs the model over every sample of `split`. The main rank's `sink` gets the `outputs` of a few
    /// samples at a time, in input order; without names, it gets each output that has a value per sample.
    pub fn predict(
        mut self,
        split: Split,
        outputs: &[String],
        sink: &mut dyn FnMut(NamedArrays) -> Result<()>,
    ) -> Summary {
        let status = self.evaluator.predict(split, outputs, sink, self.engine, &*self.peers.ranks);
        self.conclude(status.map(|()| Status::Finished))
    }

    /// Collective: starts the plugins, resumes from the checkpoint if there is one, and emits
    /// `fit-start`. Gives the validation that a signal cut short in the earlier attempt, if any.
    pub(crate) fn start_training(&mut self) -> Result<Option<PendingValidation>> {
        let start = self.checkpointer.resume_from.as_ref();
        let pending = start.and_then(|start| start.saved.state.pending_validation.clone());
        self.checkpointer.check_shared_folder(&self.trackers().run().id)?;
        let missing = self.copy_pinned_checkpoints()?;
        let resumed_from = self.start_plugins()?;
        if let Some(name) = &resumed_from {
            // Its files were logged after it was saved, and resuming has undone those records.
            self.publish_checkpoint(name)?;
            let (checkpoint, missing_checkpoints) = (Some(name.as_str()), missing.as_deref());
            self.emit(
                EventKind::CheckpointLoaded,
                Details { checkpoint, missing_checkpoints, ..Details::default() },
            )?;
        }
        self.notify_model(EventKind::FitStart)?;
        self.emit(EventKind::FitStart, Details::default())?;
        if resumed_from.is_none() {
            self.sanity_check()?;
        }
        self.peers.barrier()?;
        self.stop.start_clock();
        self.log.start_clock();
        Ok(pending)
    }

    /// Tries the validation sets before training. Hooks see the metrics, and nothing else does.
    fn sanity_check(&mut self) -> Result<()> {
        if self.config.trainer.num_sanity_val_steps == 0 || !self.evaluator.has(Split::Validation) {
            return Ok(());
        }
        let (details, before) =
            (Details { sanity: true, ..Details::default() }, self.log.latest().clone());
        self.emit(EventKind::SanityStart, details)?;
        // A signal does not cut a short check off, so that the run still saves its first checkpoint.
        let is_long = !(1..=2).contains(&self.config.trainer.num_sanity_val_steps);
        let events = &mut events!(self);
        let results =
            self.evaluator.evaluate(Split::Validation, true, is_long, self.engine, events)?;
        self.log.set_latest(before.clone().into_iter().chain(results).collect());
        self.emit(EventKind::ValidationEnd, details)?;
        self.emit(EventKind::SanityEnd, details)?;
        self.log.set_latest(before);
        Ok(())
    }

    /// Collective: saves the last checkpoint. Unless a signal ended the run, it then writes the final
    /// weights and runs the test.
    pub(crate) fn end_training(&mut self, status: Status) -> Result<()> {
        self.synchronize()?;
        if status != Status::Interrupted {
            self.results.check_learning(self.schedulers.has_updated())?;
        }
        // Saved before the closing events, so that extending the run equals never having stopped.
        if self.checkpointer.has_unsaved_work {
            self.save_checkpoint(false)?;
        }
        if status == Status::Interrupted {
            return Ok(());
        }
        self.fallback = Fallback::Disk;
        let pinned_by_last_checkpoint = self.checkpointer.pinned();
        if self.data.in_epoch {
            if self.evaluator.can_validate(&self.progress) && self.validates_on_stop() {
                self.validate()?;
            }
            self.announce_epoch_end()?;
        }
        if status == Status::Finished && self.stop.is_out_of_time() {
            tracing::info!("trainer.max_time is up");
        }
        self.notify_model(EventKind::FitEnd)?;
        self.checkpointer.prune_at_end(&pinned_by_last_checkpoint)?;
        self.save_final_weights()?;
        self.emit(EventKind::FitEnd, Details::default())?;
        if self.evaluator.has(Split::Test) {
            self.test()?;
            self.log.show(&self.progress);
        }
        Ok(())
    }

    /// Collective: evaluates the test set after training, and leaves the last weights in the model.
    fn test(&mut self) -> Result<()> {
        let (step, averaged) = (self.progress.step, self.config.ema.is_some());
        let last = checkpoint::name_at(step, 0);
        let best = match self.config.trainer.test_weights {
            TestWeights::Last => None,
            TestWeights::Best => self.hooks.first_pin(&self.checkpointer.pins).or_else(|| {
                tracing::warn!(
                    "trainer.test_weights is \"best\", but no checkpoint has been ranked"
                );
                None
            }),
        };
        let kind = if averaged { "averaged weights" } else { "weights" };
        match &best {
            Some(name) => tracing::info!("the test uses the best {kind}, of checkpoint {name}"),
            None => tracing::info!("the test uses the last {kind}, of step {step}"),
        }
        let Some(best) = best.filter(|name| *name != last) else {
            return self.evaluate_split(Split::Test);
        };
        self.restore_weights(&best, averaged)?;
        let tested = self.evaluate_split(Split::Test);
        // After a failure the other ranks may be gone.
        if tested.as_ref().is_err_and(|error| !error.is::<EvaluationInterrupted>()) {
            return tested;
        }
        self.restore_weights(&last, false).and(tested)
    }

    fn restore_weights(&mut self, name: &str, averaged: bool) -> Result<()> {
        let location = (self.checkpointer.main_folder()?, name);
        checkpoint::restore_weights(location, averaged, self.engine, &*self.peers.ranks)
    }

    /// Waits for the last checkpoint and the trackers, and turns the outcome into a summary.
    fn conclude(mut self, status: Result<Status>) -> Summary {
        self.log.watcher = None;
        // No rank reports success before the checkpoint is on disk.
        let status = status.and_then(|status| {
            self.checkpointer.wait()?;
            self.peers.barrier()?;
            Ok(status)
        });
        // If the run folder was deleted, report that: it explains any other error.
        let status = self.checkpointer.guard.check().and(status);
        let (id, progress) = (&self.trackers().run().id, self.progress);
        let mut summary = Summary::new(
            *status.as_ref().unwrap_or(&Status::Failed),
            id,
            progress.step,
            progress.epoch,
        );
        summary.metrics = self.log.for_summary();
        if let Err(error) = status {
            self.fail(&error, &mut summary);
        }
        // Without the run folder there is no journal to finish, and nowhere to write the summary.
        if self.checkpointer.guard.check().is_ok()
            && let Err(error) = self.finish(&mut summary)
        {
            tracing::error!("{error:#}");
            summary.status = Status::Failed;
            summary.error.get_or_insert(format!("{error:#}"));
        }
        logging::close_file();
        summary
    }

    /// Makes no collective call, since the other ranks may be anywhere, or gone.
    fn fail(&mut self, error: &anyhow::Error, summary: &mut Summary) {
        let own = format!("{error:#}");
        let root_cause = self.peers.ranks.fail(&own);
        logging::show(&logging::take_ordered());
        if root_cause.is_some() {
            tracing::debug!("this rank's own error: {own}");
        }
        let cause = root_cause.unwrap_or(own);
        tracing::error!("{cause}");
        summary.error = Some(cause.clone());
        self.log.journal.set_position(self.progress.step, self.progress.epoch);

        // The summary is written early, to tell a launcher that this rank is shutting down by itself.
        let early =
            self.checkpointer.main_folder().ok().flatten().map_or(Ok(()), |out| summary.write(out));
        let hooks =
            self.emit(EventKind::Failure, Details { error: Some(&cause), ..Details::default() });
        // One rank's shards would be of no use.
        let has_trained =
            self.progress.batches.total.ready > 0 && !self.config.trainer.is_sharded();
        let weights =
            self.checkpointer.main_folder().ok().flatten().filter(|_| has_trained).map_or(
                Ok(()),
                |out| {
                    weights::save(
                        &*self.engine.weights(Selection::Checkpoint),
                        &out.join("failed.safetensors"),
                    )
                },
            );
        for error in
            [early, hooks, weights, self.checkpointer.wait()].into_iter().filter_map(Result::err)
        {
            tracing::warn!(audience = "all", "while ending the failed run: {error:#}");
        }
    }

    fn finish(self, summary: &mut Summary) -> Result<()> {
        if let skipped @ 1.. = self.results.non_finite_updates {
            tracing::warn!("updates skipped because they were not finite: {skipped}");
        }
        let ended_normally = matches!(summary.status, Status::Finished | Status::Stopped);
        let wait = self.config.trainer.tracker_wait.0;
        let delivered = self.log.finish(
            summary.status,
            if ended_normally { wait } else { wait.min(SHORT_TRACKER_WAIT) },
        );
        summary.trackers = delivered.as_ref().cloned().unwrap_or_default();
        if let Some(out) = self.checkpointer.main_folder()? {
            summary.write(out)?;
        }
        let time =
            |t: &Delivery| (format!("tracker \"{}\"", t.name), Duration::from_secs_f64(t.seconds));
        self.profiler.finish(&summary.trackers.iter().map(time).collect::<Vec<_>>())?;
        delivered.map(drop)
    }
}
