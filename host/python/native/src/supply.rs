//! `roundpen._training.job.Job`, as the maker of a run's inputs.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use roundpen::guest::{Seat, Supplied, Supplier};
use roundpen_core::config::{Mistake, within};
use roundpen_core::ranks::Ranks;
use roundpen_run::RunConfig;
use serde::Deserialize;

use crate::calls::{call, value_error};
use crate::data;
use crate::model::PythonModel;
use crate::optimizer::{PythonOptimizer, PythonScheduler};
use crate::peers::Peers;
use crate::settings::Settings;

pub struct Job(pub Py<PyAny>);

/// The tables of the settings that Python may change.
#[derive(Deserialize)]
struct Changes {
    model: roundpen_torch::config::ModelConfig,
    data: roundpen_data::config::DataConfig,
    optimizer: Vec<roundpen_core::config::OptimizerConfig>,
}

impl Job {
    /// Calls `method`, and copies the tables that it returns into `config`.
    fn amend(&self, config: &mut RunConfig, method: &str) -> Result<()> {
        let settings = Settings(config.clone());
        let text: String = call(|py| self.0.call_method1(py, method, (settings,))?.extract(py))?;
        let Changes { model, data, optimizer } = serde_json::from_str(&text)?;
        let checked = within("model", model.check()).and(within("data", data.check()));
        checked.map_err(|Mistake { key, problem }| anyhow!("{key} {problem}"))?;
        (config.model, config.data, config.optimizer) = (model, data, optimizer);
        Ok(())
    }
}

impl Supplier for Job {
    fn supply(&self, config: &mut RunConfig, seat: &Seat, trains: bool) -> Result<Supplied> {
        call(|py| self.0.call_method1(py, "take_seat", (describe(py, seat)?, trains)).map(drop))?;
        self.amend(config, "load")?;
        // Optimizers come second, since their schedules may ask how long the run will be.
        self.amend(config, "make_optimizers")?;
        call(|py| collect(self.0.bind(py)))
    }

    fn meet(&self, ranks: Arc<dyn Ranks>) -> Result<()> {
        call(|py| self.0.setattr(py, "peers", Peers(ranks)))
    }

    fn connect(&self, ranks: Arc<dyn Ranks>) -> Result<()> {
        call(|py| self.0.call_method1(py, "connect", (Peers(ranks),)).map(drop))
    }
}

fn collect(job: &Bound<'_, PyAny>) -> PyResult<Supplied> {
    let optional =
        |name| job.getattr(name)?.extract::<Option<Bound<'_, PyAny>>>().map_err(PyErr::from);
    let list = |name| job.getattr(name)?.try_iter()?.collect::<PyResult<Vec<_>>>();
    let mut supplied = Supplied::default();
    if let Some(model) = optional("model")? {
        supplied.model = Some(Box::new(PythonModel::new(model)?));
    }
    for optimizer in list("optimizers")? {
        supplied.optimizers.push(Box::new(PythonOptimizer::new(optimizer)?));
    }
    for scheduler in list("schedulers")? {
        let entry: String = scheduler.getattr("entry")?.extract()?;
        let entry = serde_json::from_str(&entry).map_err(|error| value_error(error.into()))?;
        supplied.schedulers.push((entry, Box::new(PythonScheduler(scheduler.unbind()))));
    }
    let fits_model = supplied.model.is_none();
    let open = |source| data::open(source, fits_model);
    supplied.train = optional("train")?.map(open).transpose()?;
    supplied.test = optional("test")?.map(open).transpose()?;
    for named in list("val")? {
        let (name, source) = named.extract()?;
        supplied.val.push((name, open(source)?));
    }
    Ok(supplied)
}

/// The fields of `roundpen._training.context.Seat`.
pub fn describe<'py>(py: Python<'py>, seat: &Seat) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    for (name, number) in [
        ("rank", seat.rank),
        ("ranks", seat.ranks),
        ("local_rank", seat.local_rank),
        ("local_ranks", seat.local_ranks),
        ("threads", seat.threads),
    ] {
        fields.set_item(name, number)?;
    }
    let device = match seat.device {
        tch::Device::Cuda(number) => format!("cuda:{number}"),
        _ => "cpu".into(),
    };
    fields.set_item("device", device)?;
    fields.set_item("host", &seat.host)?;
    fields.set_item("uses_nccl", seat.uses_nccl)?;
    Ok(fields)
}
