//! Saves the final weights, and logs them and checkpoints as artifacts (`checkpoint.log_model`).

use std::fs::File;

use anyhow::{Context, Result};
use roundpen_core::engine::Selection;

use crate::checkpoint;
use crate::config::LogModel;
use crate::session::Session;

impl Session<'_> {
    /// Collective: writes the final weights, and their averages.
    pub(crate) fn save_final_weights(&mut self) -> Result<()> {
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

    /// After a checkpoint has been saved or resumed from: logs its files if `log_model` asks for that,
    /// and waits for the write to end if a tracker or a hook will read them.
    pub(crate) fn publish_checkpoint(&mut self, name: &str) -> Result<()> {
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
}
