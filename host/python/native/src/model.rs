//! `roundpen._training.model.Model`, as the engine's model.

use std::cell::Cell;

use anyhow::{Result, bail};
use pyo3::intern;
use pyo3::prelude::*;
use roundpen_core::engine::{Listener, Place};
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::EventKind;
use roundpen_core::tracking::TrackerHandle;
use roundpen_torch::foreign::{ForeignModel, Pass};
use roundpen_torch::{Mode, Model, NamedTensors, Role, Weight};

use crate::calls::call;
use crate::tensors;
use crate::trackers::Trackers;

pub struct PythonModel {
    object: Py<PyAny>,
    weights: Vec<Weight>,
    place: Cell<Place>,
}

impl PythonModel {
    pub fn new(object: Bound<'_, PyAny>) -> PyResult<Self> {
        let weights = weights_from(&object.call_method0("weights")?)?;
        Ok(Self { object: object.unbind(), weights, place: Cell::default() })
    }

    fn place(&self) -> (u64, u64, u64, usize, bool) {
        let Place { step, epoch, batch, dataset, is_sanity_check } = self.place.get();
        (step, epoch, batch, dataset, is_sanity_check)
    }
}

fn weights_from(list: &Bound<'_, PyAny>) -> PyResult<Vec<Weight>> {
    let weight = |entry: PyResult<Bound<'_, PyAny>>| {
        let (mut names, tensor, role): (Vec<String>, Bound<'_, PyAny>, String) =
            entry?.extract()?;
        let role = match role.as_str() {
            "trained" => Role::Trained,
            "frozen" => Role::Frozen,
            _ => Role::Buffer,
        };
        let mut weight = Weight::new(names.remove(0), &tensors::from_python(&tensor)?, role);
        weight.aliases = names;
        Ok(weight)
    };
    list.try_iter()?.map(weight).collect()
}

impl Model for PythonModel {
    fn weights(&self) -> Vec<Weight> {
        let share = |own: &Weight| {
            let mut weight = Weight::new(&own.name, &own.tensor, own.role);
            weight.aliases.clone_from(&own.aliases);
            weight
        };
        self.weights.iter().map(share).collect()
    }

    fn forward(&mut self, _: &NamedTensors, _: Mode) -> Result<NamedTensors> {
        bail!("a model in Python runs through `ForeignModel::run`")
    }

    fn file_hash(&self) -> Result<Option<String>> {
        call(|py| self.object.call_method0(py, "frozen_hash")?.extract(py))
    }

    fn checks_batch_norm(&self) -> bool {
        true
    }

    fn foreign(&self) -> Option<&dyn ForeignModel> {
        Some(self)
    }
}

impl ForeignModel for PythonModel {
    fn run(&self, Pass { object, tensors, samples, mode, seed }: Pass<'_>) -> Result<NamedTensors> {
        call(|py| {
            let object = object.and_then(|object| object.downcast_ref::<Py<PyAny>>());
            let batch = match object {
                Some(batch) => batch.bind(py).clone(),
                None => {
                    let all = tensors::to_dict(py, tensors)?;
                    self.object.bind(py).call_method1(intern!(py, "select"), (all,))?
                }
            };
            let arguments = (batch, samples, mode == Mode::Training, seed, self.place());
            tensors::from_dict(&self.object.bind(py).call_method1(intern!(py, "run"), arguments)?)
        })
    }

    fn end_pass(&self) -> Result<()> {
        call(|py| self.object.call_method0(py, intern!(py, "end_pass")).map(drop))
    }

    fn reshaped_buffers(&self) -> Result<Vec<Weight>> {
        call(|py| weights_from(&self.object.bind(py).call_method0("reshaped_buffers")?))
    }

    fn save(&self) -> Result<Vec<u8>> {
        call(|py| self.object.call_method0(py, "save")?.extract(py))
    }

    fn restore(&self, state: &[u8]) -> Result<()> {
        call(|py| self.object.call_method1(py, "restore", (state,)).map(drop))
    }
}

impl Listener for PythonModel {
    fn attach(&self, trackers: &TrackerHandle) -> Result<()> {
        call(|py| self.object.call_method1(py, "attach", (Trackers(trackers.clone()),)).map(drop))
    }

    fn note_place(&self, place: Place) {
        self.place.set(place);
    }

    fn notify(&self, event: EventKind, metrics: &Metrics) -> Result<Metrics> {
        let arguments = (event.name(), self.place(), metrics);
        call(|py| self.object.call_method1(py, "notify", arguments)?.extract(py))
    }
}
