//! How a run starts, the same for the command and the library.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use roundpen_core::checkpoint::{self, Checkpoint};
use roundpen_core::config::RunConfig;
use roundpen_core::data::{Scorer, Sources};
use roundpen_core::engine::Engine;
use roundpen_core::folder::{self, FolderLock};
use roundpen_core::{session, storage};

use crate::launch::Member;

/// In a run folder: which torchrun started the run.
const TORCHRUN_JOB: &str = ".torchrun";

/// Where training starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// At the beginning; a run folder that is used is refused.
    #[default]
    Never,
    /// At the newest whole checkpoint in the run folder, or at the beginning if there is none.
    Newest,
    /// At this checkpoint.
    From(PathBuf),
}

impl Resume {
    /// Ranks that a launcher has started again go on from what the failed attempt saved. torchrun
    /// also restarts ranks that refused a used folder, and those must refuse it again.
    pub(crate) fn after_restart(&mut self, member: &Member, out: &Path) {
        let is_same_job =
            || member.is_ours || fs::read_to_string(out.join(TORCHRUN_JOB)).ok() == torchrun_job();
        let has_own_start = matches!(self, Self::From(_)) && !checkpoint::has_any(out);
        if member.is_restart && is_same_job() && !has_own_start {
            *self = Self::Newest;
        }
    }

    /// On the main rank: the checkpoint to go on from, once it is known to fit.
    pub(crate) fn checkpoint(
        &self,
        config: &RunConfig,
        engine: &dyn Engine,
        sources: &Sources,
    ) -> Result<Option<Checkpoint>> {
        let found = match self {
            Self::Never => None,
            Self::Newest => checkpoint::newest(&config.out)?,
            Self::From(path) => Some(Checkpoint::open(path)?),
        };
        match &found {
            Some(checkpoint) => session::check_resume(checkpoint, config, engine, sources)?,
            None if *self == Self::Newest => {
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

/// Takes the run folder, unless another run has it or, without `resuming`, has had it.
pub(crate) fn claim_folder(out: &Path, resuming: bool) -> Result<FolderLock> {
    let held = FolderLock::take_existing(out)?;
    folder::check_usable(out, resuming)?;
    let lock = held.map_or_else(|| FolderLock::take(out), Ok)?;
    // Another run may have come and gone while this one waited for the lock.
    folder::check_usable(out, resuming)?;
    if let Some(job) = torchrun_job() {
        storage::replace(&out.join(TORCHRUN_JOB), job.as_bytes())?;
    }
    Ok(lock)
}

/// What tells one torchrun from the next: its id, which has a fixed default, and its process.
fn torchrun_job() -> Option<String> {
    let id = std::env::var("TORCHELASTIC_RUN_ID").ok()?;
    Some(format!("{id} {}", std::os::unix::process::parent_id()))
}

/// What computes the run file's `[[metric]]` tables, if it has any.
pub(crate) fn scorer(
    config: &RunConfig,
    class_names: Option<&[String]>,
) -> Result<Option<Box<dyn Scorer>>> {
    (!config.metric.is_empty())
        .then(|| roundpen_data::scorer(&config.metric, class_names))
        .transpose()
}
