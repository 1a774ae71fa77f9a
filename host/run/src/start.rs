//! Where a run starts, and in which folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Sources;
use roundpen_core::engine::Engine;
use roundpen_core::folder::{self, FolderLock};
use roundpen_core::storage;
use roundpen_loop::checkpoint::{self, Checkpoint};

/// In a run folder: which torchrun started the run.
const TORCHRUN_JOB: &str = ".torchrun";

/// Where training starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// At the beginning; a run folder that is used is refused.
    #[default]
    Never,
    /// At the newest whole checkpoint in the run folder, or at the beginning if there is none. A
    /// finished run without one is refused.
    Newest,
    /// At this checkpoint.
    From(PathBuf),
}

impl Resume {
    /// Ranks that a launcher has started again go on from what the failed attempt saved. torchrun
    /// also restarts ranks that refused a used folder, and those must refuse it again.
    #[doc(hidden)]
    pub fn after_restart(&mut self, by_our_launcher: bool, out: &Path) {
        let is_same_job =
            || by_our_launcher || fs::read_to_string(out.join(TORCHRUN_JOB)).ok() == torchrun_job();
        let has_own_start = matches!(self, Self::From(_)) && !checkpoint::has_any(out);
        if is_same_job() && !has_own_start {
            *self = Self::Newest;
        }
    }

    /// On the main rank: the checkpoint to go on from, once it is known to fit.
    pub(crate) fn checkpoint(
        &self,
        config: &TrainingConfig,
        engine: &dyn Engine,
        sources: &Sources,
    ) -> Result<Option<Checkpoint>> {
        let found = match self {
            Self::Never => None,
            Self::Newest => checkpoint::newest(&config.out)?,
            Self::From(path) => Some(Checkpoint::open(path)?),
        };
        match &found {
            Some(checkpoint) => roundpen_loop::check_resume(checkpoint, config, engine, sources)?,
            None if *self == Self::Newest => {
                let index = format!("{}.index.json", folder::FINAL_WEIGHTS);
                ensure!(
                    ![folder::FINAL_WEIGHTS, &index]
                        .iter()
                        .any(|name| config.out.join(name).exists()),
                    "{} holds a finished run, but no whole checkpoint to resume from. To train anew, \
                     choose another folder with --out; to go on from its weights, also set \
                     model.weights to its {}",
                    config.out.display(),
                    folder::FINAL_WEIGHTS
                );
                tracing::info!(
                    "no checkpoint in {}; starting from the beginning",
                    config.out.display()
                );
            }
            None => {}
        }
        Ok(found)
    }
}

/// A run folder that may be used. It is unchanged until [`InspectedFolder::claim`].
pub struct InspectedFolder<'a> {
    out: &'a Path,
    resuming: bool,
    /// Its lock, if it has one already.
    held: Option<FolderLock>,
}

impl<'a> InspectedFolder<'a> {
    /// Refuses a folder that another run has or, without `resuming`, has had.
    pub(crate) fn new(out: &'a Path, resuming: bool) -> Result<Self> {
        let held = FolderLock::take_existing(out)?;
        folder::check_usable(out, resuming)?;
        Ok(Self { out, resuming, held })
    }

    /// Takes the folder, once all input is known to be good.
    pub fn claim(self) -> Result<FolderLock> {
        let Self { out, resuming, held } = self;
        // The folder may have been removed while the input was read.
        let held = held.filter(|lock| lock.check().is_ok());
        let lock = held.map_or_else(|| FolderLock::take(out), Ok)?;
        // Another run may have come and gone since the inspection.
        folder::check_usable(out, resuming)?;
        if let Some(job) = torchrun_job() {
            storage::replace(&out.join(TORCHRUN_JOB), job.as_bytes())?;
        }
        Ok(lock)
    }
}

/// What tells one torchrun from the next: its id, which has a fixed default, and its process.
fn torchrun_job() -> Option<String> {
    let id = std::env::var("TORCHELASTIC_RUN_ID").ok()?;
    Some(format!("{id} {}", std::os::unix::process::parent_id()))
}
