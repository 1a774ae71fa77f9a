//! The tracker handle. `roundpen._trackers` converts its arguments.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use pyo3::prelude::*;
use roundpen_core::metrics::Metrics;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking::{At, Histogram, Table, TrackerHandle};

use crate::error::value_error;

/// The handle as a Python object.
#[pyclass(frozen)]
pub struct Trackers(pub TrackerHandle);

/// The journal may wait for the disk, so the GIL is released.
fn send(py: Python<'_>, log: impl FnOnce() -> Result<()> + Send) -> PyResult<()> {
    py.detach(log).map_err(value_error)
}

#[pymethods]
impl Trackers {
    /// A handle that checks its arguments, and belongs to no run.
    #[new]
    fn new() -> Self {
        let (id, name, folder) = Default::default();
        let run = RunInfo { id, name, folder, seed: 0, rank: 0, ranks: 1 };
        Self(TrackerHandle::new(run, Vec::new(), None))
    }

    fn run_id(&self) -> &str {
        &self.0.run().id
    }

    fn names(&self) -> Vec<&str> {
        self.0.names().collect()
    }

    fn is_active(&self) -> bool {
        self.0.is_active()
    }

    fn named(&self, name: &str) -> PyResult<Self> {
        self.0.named(name).map(Self).map_err(value_error)
    }

    fn at(&self, step: Option<u64>, epoch: Option<u64>, is_side_count: bool) -> Self {
        Self(self.0.at(At { step, epoch, is_side_count }))
    }

    fn log_scalars(&self, py: Python<'_>, values: Metrics) -> PyResult<()> {
        send(py, || self.0.log_scalars(values))
    }

    fn log_config(&self, py: Python<'_>, json: &str) -> PyResult<()> {
        send(py, || self.0.log_config(serde_json::from_str(json)?))
    }

    fn log_text(&self, py: Python<'_>, name: &str, text: &str) -> PyResult<()> {
        send(py, || self.0.log_text(name, text))
    }

    fn log_image(
        &self,
        py: Python<'_>,
        name: &str,
        shape: (u32, u32, u8),
        pixels: &[u8],
    ) -> PyResult<()> {
        let (height, width, channels) = shape;
        send(py, || self.0.log_image(name, width, height, channels, pixels))
    }

    fn log_histogram(
        &self,
        py: Python<'_>,
        name: String,
        edges: Vec<f64>,
        counts: Vec<u64>,
        sum: f64,
        sum_of_squares: f64,
    ) -> PyResult<()> {
        send(py, || self.0.log_histogram(Histogram { name, edges, counts, sum, sum_of_squares }))
    }

    fn log_table(
        &self,
        py: Python<'_>,
        name: String,
        columns: Vec<String>,
        json_rows: &str,
    ) -> PyResult<()> {
        send(py, || {
            self.0.log_table(Table { name, columns, rows: serde_json::from_str(json_rows)? })
        })
    }

    fn log_artifact(&self, py: Python<'_>, name: &str, path: PathBuf) -> PyResult<()> {
        send(py, || {
            let unreadable = || format!("cannot read {}", path.display());
            // Only a rank that reads it would notice otherwise.
            ensure!(!path.is_dir(), "{} is a folder; log each of its files", path.display());
            self.0.log_artifact(name, &mut File::open(&path).with_context(unreadable)?)
        })
    }
}
