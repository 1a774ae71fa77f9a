//! What becomes of the weights: the final files, artifacts for the trackers, and the test.

use std::fs::File;

use anyhow::{Context, Result};
use roundpen_core::config::TestWeights;
use roundpen_core::engine::Selection;

use crate::checkpoint;
use crate::config::LogModel;
use crate::evaluator::Split;
use crate::session::Session;

impl Session<'_> {
    /// Collective: writes the final weights, and their averages.
    pub(crate) fn save_results(&mut self) -> Result<()> {
        let _span = self.profiler.span("checkpoint");
        let mut files =
            self.checkpointer.save_final("model", &*self.engine.weights(Selection::Final))?;
        if let Some(averaged) = self.engine.averaged_weights(Selection::Final) {
            files.extend(self.checkpointer.save_final("ema", &*averaged)?);
        }
        let log_model = self.checkpointer.config.log_model;
        if log_model == LogModel::Best {
            self.checkpointer.pinned().iter().try_for_each(|name| self.log_checkpoint(name))?;
        }
        if log_model >= LogModel::Final { self.log_files(&files) } else { Ok(()) }
    }

    /// After a checkpoint has been saved or resumed from: waits for its files if anyone is to read them.
    pub(crate) fn offer_checkpoint(&mut self, name: &str) -> Result<()> {
        let is_logged = self.checkpointer.config.log_model == LogModel::All;
        if is_logged || self.config.hooks_read_checkpoints {
            self.checkpointer.wait()?;
        }
        if is_logged { self.log_checkpoint(name) } else { Ok(()) }
    }

    fn log_checkpoint(&self, name: &str) -> Result<()> {
        let Some(out) = self.checkpointer.main_folder()? else { return Ok(()) };
        // A hook may pin a name that no checkpoint has, and a run may resume from another folder.
        checkpoint::files_of(out, name).map_or(Ok(()), |files| self.log_files(&files))
    }

    /// Logs files of the run folder as artifacts, under their paths in it.
    fn log_files(&self, paths: &[String]) -> Result<()> {
        let Some(out) = self.checkpointer.main_folder()? else { return Ok(()) };
        paths.iter().try_for_each(|path| {
            let log = || self.trackers().log_artifact(path, &mut File::open(out.join(path))?);
            log().with_context(|| format!("cannot log {path} (checkpoint.log_model)"))
        })
    }

    /// Collective: evaluates the test set after training, and leaves the last weights in the model.
    pub(crate) fn test(&mut self) -> Result<()> {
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
        if tested.as_ref().is_err_and(|error| !error.is::<crate::interruption::CutShort>()) {
            return tested;
        }
        self.restore_weights(&last, false).and(tested)
    }

    fn restore_weights(&mut self, name: &str, averaged: bool) -> Result<()> {
        let place = (self.checkpointer.main_folder()?, name);
        checkpoint::restore_weights(place, averaged, self.engine, &*self.peers.ranks)
    }
}
