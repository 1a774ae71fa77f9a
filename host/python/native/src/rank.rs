//! This process as a rank, and the runs that it takes part in.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use roundpen::guest::{Guest, NotStarted};
use roundpen_core::array::NamedArrays;
use roundpen_core::tracking::Summary;
use roundpen_loop::{Session, Split};
use roundpen_run::{Resume, Weights};
use roundpen_torch::{NamedTensors, to_tensor};

use crate::calls::{self, call, runtime_error, value_error};
use crate::peers::Peers;
use crate::settings::Settings;
use crate::supply::{Job, describe};
use crate::tensors;

/// This process's rank and the number of ranks, if a launcher has started it.
#[pyfunction]
pub fn launched_as() -> PyResult<Option<(usize, usize)>> {
    Guest::launched_as().map_err(value_error)
}

/// Asks a run to save and stop.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Interrupt(Arc<AtomicBool>);

#[pymethods]
impl Interrupt {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn set(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[pyclass(frozen)]
pub struct Rank(Guest);

/// How a run ended, `summary.json` or the reason why it did not begin, and any exception behind that.
type Ending = (&'static str, String, Option<PyErr>);

impl Rank {
    fn run(
        &self,
        py: Python<'_>,
        (settings, weights): (&Settings, Weights),
        (job, interrupt): (Py<PyAny>, &Interrupt),
        work: impl FnOnce(Session<'_>) -> Summary + Send,
    ) -> PyResult<Ending> {
        let (request, job) = ((settings.0.clone(), weights), Job(job));
        let (how, text) = match py.detach(|| self.0.run(request, &job, interrupt.0.clone(), work)) {
            Ok(summary) => {
                ("ended", serde_json::to_string(&summary).map_err(|e| runtime_error(e.into()))?)
            }
            Err(NotStarted::Refused(error)) => ("refused", format!("{error:#}")),
            Err(NotStarted::Failed(error)) => ("failed", format!("{error:#}")),
        };
        Ok((how, text, calls::take_exception(py)))
    }
}

#[pymethods]
impl Rank {
    /// Collective, unless it is to be `alone`.
    #[new]
    fn new(py: Python<'_>, settings: &Settings, alone: bool) -> PyResult<Self> {
        py.detach(|| Guest::connect(&settings.0.trainer, alone)).map(Self).map_err(runtime_error)
    }

    fn seat<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        describe(py, self.0.seat())
    }

    fn peers(&self) -> Peers {
        Peers(self.0.ranks())
    }

    fn fit(
        &self,
        py: Python<'_>,
        settings: &Settings,
        job: Py<PyAny>,
        interrupt: &Interrupt,
        resumes: bool,
        checkpoint: Option<PathBuf>,
    ) -> PyResult<Ending> {
        let resume =
            checkpoint.map_or(if resumes { Resume::Newest } else { Resume::Never }, Resume::From);
        self.run(py, (settings, Weights::Trained(resume)), (job, interrupt), |session| {
            session.fit()
        })
    }

    fn evaluate(
        &self,
        py: Python<'_>,
        settings: &Settings,
        job: Py<PyAny>,
        is_test: bool,
    ) -> PyResult<Ending> {
        let split = if is_test { Split::Test } else { Split::Validation };
        let work = |session: Session<'_>| session.evaluate(split);
        self.run(py, (settings, Weights::Current), (job, &Interrupt::default()), work)
    }

    /// On the main rank, `sink` gets the outputs of a few samples at a time.
    fn predict(
        &self,
        py: Python<'_>,
        settings: &Settings,
        job: Py<PyAny>,
        outputs: Vec<String>,
        sink: Py<PyAny>,
    ) -> PyResult<Ending> {
        let mut sink = |arrays: NamedArrays| {
            let named = arrays.into_iter().map(|(name, array)| Ok((name, to_tensor(array)?)));
            let named = named.collect::<Result<NamedTensors>>()?;
            call(|py| sink.call1(py, (tensors::to_dict(py, &named)?,)).map(drop))
        };
        let work = |session: Session<'_>| session.predict(Split::Test, &outputs, &mut sink);
        self.run(py, (settings, Weights::Current), (job, &Interrupt::default()), work)
    }
}
