//! One rank's attempt at a run. `roundpen._track` finds the rank, and converts the arguments.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use roundpen_core::logging::{self, Audience};
use roundpen_core::run::{RunInfo, Status};
use roundpen_core::tracking::{RunFolder, Standalone};

use crate::error::value_error;
use crate::settings::Settings;
use crate::trackers::Trackers;

/// How long trackers get after a failure or Ctrl-C, when a SIGKILL may soon follow.
const HURRIED_WAIT: Duration = Duration::from_secs(5);

#[pyclass(frozen)]
pub struct Attempt {
    run: Arc<Standalone>,
    tracker_wait: Duration,
}

/// The id that the run in `out` has, or will have.
#[pyfunction]
pub fn run_id(out: PathBuf, rank: usize, proposed_id: Option<String>) -> PyResult<String> {
    RunFolder::agree_on_id(&out, rank, proposed_id).map_err(value_error)
}

/// Runs `work` without the GIL. Once a run has begun, every error comes from its files.
fn on_disk<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(|error| PyOSError::new_err(format!("{error:#}")))
}

#[pymethods]
impl Attempt {
    /// Every rank checks all the input, before any writes to `out`.
    #[new]
    fn new(
        py: Python<'_>,
        out: PathBuf,
        settings: &str,
        rank_and_ranks: (usize, usize),
        resumes: bool,
        proposed_id: Option<String>,
    ) -> PyResult<Self> {
        let (rank, ranks) = rank_and_ranks;
        let open = || {
            logging::install(roundpen_plugin::log_filter(&[])?, Audience::Main);
            logging::set_rank(rank, ranks);
            let settings = Settings::from_json(settings)?;
            RunFolder::inspect(&out, rank, resumes)?;
            let plugins = settings.load_plugins()?;
            let id = RunFolder::agree_on_id(&out, rank, proposed_id)?;
            let name = settings.name.clone();
            let info = RunInfo { id, name, folder: out, seed: 0, rank, ranks };
            let folder = RunFolder::claim(&info, resumes, &settings.for_replay(ranks)?)?;
            if rank == 0 {
                roundpen_sandbox::record_plugins(&info.folder, &plugins)?;
            }
            let run = Standalone::open(folder, info, settings.entries(&plugins))?;
            Ok(Self { run, tracker_wait: settings.tracker_wait.0 })
        };
        py.detach(open).map_err(value_error)
    }

    fn handle(&self) -> Trackers {
        Trackers(self.run.handle())
    }

    fn rewind(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        on_disk(py, || self.run.rewind(step))
    }

    fn keep_history(&self, py: Python<'_>) {
        py.detach(|| self.run.keep_history());
    }

    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        on_disk(py, || self.run.sync())
    }

    /// Gives the summary as JSON, which is `null` on a rank without a journal.
    fn finish(&self, py: Python<'_>, status: &str) -> PyResult<String> {
        on_disk(py, || {
            let status = serde_json::from_value(status.into())?;
            let is_patient = matches!(status, Status::Finished | Status::Stopped);
            let longest = if is_patient { Duration::MAX } else { HURRIED_WAIT };
            let summary = self.run.finish(status, self.tracker_wait.min(longest))?;
            Ok(serde_json::to_string(&summary)?)
        })
    }
}
