//! What a front end asks to be run.

use std::path::PathBuf;

use anyhow::Result;

use crate::config::RunConfig;
use crate::start::{InspectedFolder, Resume};

/// What is to be run.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The settings.
    pub config: &'a RunConfig,
    /// Where the weights come from.
    pub weights: &'a Weights,
    /// Where the run writes.
    pub output: Output,
    /// Whether this process is the main rank, or checks the input on its behalf.
    pub is_main: bool,
    /// Whether this process is to hold the run folder's lock.
    pub locks_folder: bool,
    /// Whether to time each stage and plugin.
    pub profile: bool,
}

impl<'a> Request<'a> {
    /// The run folder, if this process is to hold its lock and may.
    pub fn inspect_folder(&self) -> Result<Option<InspectedFolder<'a>>> {
        let resumes = matches!(self.weights, Weights::Trained(resume) if *resume != Resume::Never);
        (self.locks_folder && self.output == Output::RunFolder)
            .then(|| InspectedFolder::new(&self.config.out, resumes))
            .transpose()
    }
}

/// Where a run's weights come from.
pub enum Weights {
    /// It trains them, from the start or from a checkpoint.
    Trained(Resume),
    /// It only runs those at this path.
    Loaded(PathBuf),
    /// It only runs those that the engine has.
    Current,
}

impl Weights {
    /// Whether the run trains them.
    pub fn is_trained(&self) -> bool {
        matches!(self, Self::Trained(_))
    }
}

/// Where a run writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    /// In the run folder.
    RunFolder,
    /// In a temporary folder, and without trackers.
    Temporary,
    /// Nowhere, and without any plugin.
    Nowhere,
}
