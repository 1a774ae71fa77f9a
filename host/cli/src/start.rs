//! How a run starts, the same for the command and the library.

use std::path::{Path, PathBuf};

use anyhow::Result;
use roundpen_core::checkpoint::{self, Checkpoint};
use roundpen_core::config::RunConfig;
use roundpen_core::data::{Scorer, Sources};
use roundpen_core::engine::Engine;
use roundpen_core::folder::{self, FolderLock};
use roundpen_core::session;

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
    /// A launcher has started the ranks again, so they go on from what the failed attempt saved.
    pub(crate) fn after_restart(&mut self, out: &Path) {
        if !matches!(self, Self::From(_)) || checkpoint::has_any(out) {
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
    Ok(lock)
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
