//! The end of a session, good or bad: the summary, the trackers and the other ranks.

use std::time::Duration;

use anyhow::Result;

use super::Session;
use super::meeting::Notes;
use crate::folder::Summary;
use crate::plugin::{Details, EventKind};
use crate::run::Status;
use crate::{logging, weights};

/// After a signal or a failure someone is waiting, often with a SIGKILL at hand.
const HURRIED_WAIT: Duration = Duration::from_secs(5);

impl Session<'_> {
    pub(super) fn conclude(mut self, status: Result<Status>) -> Summary {
        self.report.watcher = None;
        // No rank reports success before the checkpoint is on disk.
        let status = status.and_then(|status| {
            self.writer.wait()?;
            self.meet(Notes::default())?;
            Ok(status)
        });
        let mut summary = self.summary(*status.as_ref().unwrap_or(&Status::Failed));
        if let Err(error) = status {
            self.fail(&error, &mut summary);
        }
        if let Err(error) = self.finish(&mut summary) {
            tracing::error!("{error:#}");
            summary.status = Status::Failed;
            summary.error.get_or_insert(format!("{error:#}"));
        }
        logging::close_file();
        summary
    }

    fn summary(&self, status: Status) -> Summary {
        let progress = &self.state.progress;
        let mut summary =
            Summary::new(status, &self.trackers.run().id, progress.step, progress.epoch);
        summary.metrics = self.state.metrics.clone();
        summary.metrics.extend(self.state.logged.clone());
        summary
    }

    /// Makes no collective call, since the other ranks may be anywhere, or gone.
    fn fail(&mut self, error: &anyhow::Error, summary: &mut Summary) {
        let own = format!("{error:#}");
        let account = self.ranks.fail(&own);
        logging::show(&logging::take_ordered());
        if account.is_some() {
            tracing::debug!("this rank's own error: {own}");
        }
        let cause = account.unwrap_or(own);
        tracing::error!("{cause}");
        summary.error = Some(cause.clone());

        // Written early, it tells a launcher that this rank is winding down by itself.
        let out = self.main_folder();
        let early = out.as_ref().map_or(Ok(()), |out| summary.write(out));
        let hooks =
            self.emit(EventKind::Failure, Details { error: Some(&cause), ..Details::default() });
        let has_trained = self.state.progress.batches.total.ready > 0;
        let weights = out.filter(|_| has_trained).map_or(Ok(()), |out| {
            weights::save(&self.engine.snapshot_weights()?, &out.join("failed.safetensors"))
        });
        for error in [early, hooks, weights, self.writer.wait()].into_iter().filter_map(Result::err)
        {
            tracing::warn!(audience = "all", "while ending the failed run: {error:#}");
        }
    }

    fn finish(&mut self, summary: &mut Summary) -> Result<()> {
        if self.state.non_finite_windows > 0 {
            tracing::warn!(
                "updates skipped because they were not finite: {}",
                self.state.non_finite_windows
            );
        }
        let patient = matches!(summary.status, Status::Finished | Status::Stopped);
        let wait = self.config.trainer.tracker_wait.0;
        let wait = if patient { wait } else { wait.min(HURRIED_WAIT) };
        let delivered =
            self.tracking.take().map_or(Ok(Vec::new()), |t| t.finish(summary.status, wait));
        summary.trackers = delivered.as_ref().cloned().unwrap_or_default();
        if let Some(out) = self.main_folder() {
            summary.write(&out)?;
        }
        if self.profiler.is_on() {
            let time = |t: &crate::tracking::Delivery| {
                (format!("tracker \"{}\"", t.name), Duration::from_secs_f64(t.seconds))
            };
            self.profiler.finish(&summary.trackers.iter().map(time).collect::<Vec<_>>())?;
        }
        delivered.map(drop)
    }
}
