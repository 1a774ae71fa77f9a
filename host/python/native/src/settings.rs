//! A run's settings, read and checked by the host.

use std::path::PathBuf;

use anyhow::Result;
use pyo3::prelude::*;
use roundpen::guest::{Guest, RankVariables};
use roundpen_core::logging::{self, Audience};
use roundpen_run::{RunConfig, RunFile};

use crate::calls::value_error;

#[pyclass(frozen)]
pub struct Settings(pub RunConfig);

impl Settings {
    fn of(file: Result<RunFile>) -> PyResult<Self> {
        let read = || {
            logging::install(roundpen_plugin::log_filter(&[])?, Audience::Main);
            let file = file?;
            let mut config = file.settings()?;
            file.find_files(&mut config).map(|()| Self(config))
        };
        read().map_err(value_error)
    }
}

#[pymethods]
impl Settings {
    #[staticmethod]
    fn read(path: PathBuf) -> PyResult<Self> {
        Self::of(RunFile::read(&path))
    }

    #[staticmethod]
    fn from_json(text: &str) -> PyResult<Self> {
        let table = serde_json::from_str::<toml::Table>(text).map_err(Into::into);
        Self::of(table.map(|table| RunFile::of_table(&table)))
    }

    /// Every setting, with the defaults filled in.
    fn json(&self) -> PyResult<String> {
        serde_json::to_string(&self.0).map_err(|error| value_error(error.into()))
    }

    /// The same run as a sweep of the learning rate, in the folder `out`.
    fn sweeping(&self, least: f64, most: f64, steps: u64, out: PathBuf) -> PyResult<Self> {
        let mut config = self.0.clone();
        config.sweep_learning_rate((least, most), steps).map_err(value_error)?;
        Ok(Self(RunConfig { out, ..config }))
    }

    fn timeout(&self) -> f64 {
        self.0.trainer.timeout.0.as_secs_f64()
    }

    fn gpus(&self) -> PyResult<usize> {
        Guest::gpus(&self.0.trainer).map_err(value_error)
    }

    fn ranks_to_start(&self) -> PyResult<Vec<RankVariables>> {
        Guest::ranks_to_start(&self.0.trainer).map_err(value_error)
    }

    fn planned_updates(&self, samples: Option<usize>) -> PyResult<Option<u64>> {
        Ok(roundpen_loop::planned_updates(&self.0.training().map_err(value_error)?, samples))
    }
}
