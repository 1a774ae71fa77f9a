//! The optimizers and schedulers of `roundpen._training.optimizers`, as the host's.

use anyhow::Result;
use pyo3::intern;
use pyo3::prelude::*;
use roundpen_core::engine::ParameterGroup;
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::{Plan, Scheduler};
use roundpen_torch::NamedTensors;
use roundpen_torch::foreign::{ForeignGroup, ForeignOptimizer};

use crate::calls::call;
use crate::tensors;

pub struct PythonOptimizer {
    object: Py<PyAny>,
    kind: String,
}

impl PythonOptimizer {
    pub fn new(object: Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { kind: object.getattr("kind")?.extract()?, object: object.unbind() })
    }
}

impl ForeignOptimizer for PythonOptimizer {
    fn kind(&self) -> String {
        self.kind.clone()
    }

    fn groups(&self) -> Result<Vec<ForeignGroup>> {
        let groups: Vec<_> = call(|py| self.object.call_method0(py, "groups")?.extract(py))?;
        let group = |(name, values, parameters)| ForeignGroup { name, values, parameters };
        Ok(groups.into_iter().map(group).collect())
    }

    fn step(&self, values: &[Metrics]) -> Result<()> {
        call(|py| self.object.call_method1(py, intern!(py, "step"), (values,)).map(drop))
    }

    fn save(&self) -> Result<(NamedTensors, Vec<u8>)> {
        call(|py| {
            let (state, rest) = self.object.bind(py).call_method0("save")?.extract()?;
            Ok((tensors::from_dict(&state)?, rest))
        })
    }

    fn tensor_names(&self, rest: &[u8]) -> Result<Vec<String>> {
        call(|py| self.object.call_method1(py, "tensor_names", (rest,))?.extract(py))
    }

    fn restore(&self, state: NamedTensors, rest: &[u8]) -> Result<()> {
        call(|py| {
            self.object.call_method1(py, "restore", (tensors::to_dict(py, &state)?, rest)).map(drop)
        })
    }
}

pub struct PythonScheduler(pub Py<PyAny>);

impl Scheduler for PythonScheduler {
    /// A `torch.optim` scheduler sets the first values in its constructor.
    fn start(&mut self, _: Plan, _: &mut [ParameterGroup]) -> Result<()> {
        Ok(())
    }

    fn step(&mut self, metric: Option<f64>, groups: &mut [ParameterGroup]) -> Result<()> {
        let old: Vec<_> = groups.iter().map(|group| &group.values).collect();
        let new: Vec<Metrics> =
            call(|py| self.0.call_method1(py, intern!(py, "step"), (metric, old))?.extract(py))?;
        groups.iter_mut().zip(new).for_each(|(group, values)| group.values = values);
        Ok(())
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        call(|py| self.0.call_method0(py, "save")?.extract(py))
    }

    fn restore(&mut self, state: &[u8], _: &mut [ParameterGroup]) -> Result<()> {
        call(|py| self.0.call_method1(py, "restore", (state,)).map(drop))
    }
}
