//! `roundpen._training.model.Model`, as the engine's model.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use pyo3::intern;
use pyo3::prelude::*;
use roundpen_core::data::BatchObject;
use roundpen_core::engine::{Listener, ManualOptimization, ParameterGroup, Place, SchedulerMove};
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::EventKind;
use roundpen_core::tracking::TrackerHandle;
use roundpen_core::weights::Shard;
use roundpen_torch::foreign::{ForeignModel, Pass};
use roundpen_torch::{Mode, Model, NamedTensors, Role, Weight};
use roundpen_track::Trackers;

use crate::calls::call;
use crate::tensors;

pub struct PythonModel {
    object: Py<PyAny>,
    weights: Vec<Weight>,
    place: Cell<Place>,
    manual: Option<Manual>,
}

/// `roundpen._training.manual.Manual`.
struct Manual(Py<PyAny>);

impl PythonModel {
    pub fn new(object: Bound<'_, PyAny>) -> PyResult<Self> {
        let weights = weights_from(&object.call_method0("weights")?)?;
        let manual = object.getattr("manual")?.extract::<Option<Py<PyAny>>>()?.map(Manual);
        Ok(Self { object: object.unbind(), weights, place: Cell::default(), manual })
    }

    fn place(&self) -> (u64, u64, u64, usize, bool) {
        let Place { step, epoch, batch, dataset, is_sanity_check } = self.place.get();
        (step, epoch, batch, dataset, is_sanity_check)
    }
}

fn weights_from(list: &Bound<'_, PyAny>) -> PyResult<Vec<Weight>> {
    let weight = |entry: PyResult<Bound<'_, PyAny>>| {
        let (mut names, tensor, role, shard): (Vec<String>, Bound<'_, PyAny>, String, Option<_>) =
            entry?.extract()?;
        let role = match role.as_str() {
            "trained" => Role::Trained,
            "frozen" => Role::Frozen,
            _ => Role::Buffer,
        };
        let mut weight = Weight::new(names.remove(0), &tensors::from_python(&tensor)?, role);
        weight.aliases = names;
        weight.shard = shard.map(|(start, whole_rows, is_first_replica)| Shard {
            start,
            whole_rows,
            is_first_replica,
        });
        Ok(weight)
    };
    list.try_iter()?.map(weight).collect()
}

impl Model for PythonModel {
    fn weights(&self) -> Vec<Weight> {
        let share = |original: &Weight| {
            let mut weight = Weight::new(&original.name, &original.tensor, original.role);
            (weight.aliases, weight.shard) = (original.aliases.clone(), original.shard);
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

    fn manual_optimization(&self) -> Option<&dyn ManualOptimization> {
        Some(self.manual.as_ref()?)
    }

    fn set_values(&self, values: &Metrics) -> Result<()> {
        call(|py| self.object.call_method1(py, "set_values", (values,)).map(drop))
    }

    fn carry_state(&self, continues: bool, mode: Mode) -> Result<()> {
        let arguments = (continues, mode == Mode::Training);
        call(|py| self.object.call_method1(py, "carry_state", arguments).map(drop))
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
        call(|py| self.object.setattr(py, "run_folder", trackers.run().folder.clone()))?;
        call(|py| self.object.call_method1(py, "attach", (Trackers(trackers.clone()),)).map(drop))
    }

    fn note_place(&self, place: Place) {
        self.place.set(place);
    }

    fn notify(&self, event: EventKind, metrics: &Metrics) -> Result<Metrics> {
        let arguments = (event.name(), self.place(), metrics);
        call(|py| self.object.call_method1(py, "notify", arguments)?.extract(py))
    }

    fn split_batch(&self, batch: &BatchObject) -> Result<Vec<(BatchObject, usize)>> {
        let batch = batch.downcast_ref::<Py<PyAny>>().context("the batch is not Python's")?;
        let parts: Vec<(Py<PyAny>, usize)> =
            call(|py| self.object.call_method1(py, "split_batch", (batch,))?.extract(py))?;
        Ok(parts
            .into_iter()
            .map(|(part, length)| (Arc::new(part) as BatchObject, length))
            .collect())
    }
}

impl ManualOptimization for Manual {
    fn set_groups(&self, groups: &[ParameterGroup]) -> Result<()> {
        let values: Vec<_> = groups.iter().map(|group| &group.values).collect();
        call(|py| self.0.call_method1(py, "set_groups", (values,)).map(drop))
    }

    fn take_moves(&self) -> Result<(Vec<Metrics>, Vec<SchedulerMove>)> {
        let (values, moves): (_, Vec<_>) =
            call(|py| self.0.call_method0(py, "take_moves")?.extract(py))?;
        let named = |(scheduler, metric, is_made)| SchedulerMove { scheduler, metric, is_made };
        Ok((values, moves.into_iter().map(named).collect()))
    }
}
