//! Forward passes: from a batch to the model's outputs, its loss and its metrics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roundpen_core::config::{Precision, TrainingConfig};
use roundpen_core::data::{Batch, Staged};
use roundpen_core::logging::LogMemory;
use roundpen_core::metrics::Metrics;
use roundpen_core::suggest::hint;
use tch::{Device, Kind, Tensor};

use super::hidden_state::HiddenState;
use crate::arrays::{to_tensor, upload};
use crate::bridge::state::{self, Autocast};
use crate::bridge::transfer::Readback;
use crate::foreign::{MANUAL_OUTCOME, Pass};
use crate::model::Model;
use crate::pass::{Mode, NamedTensors};

/// New batch shapes beyond this many are logged at debug level.
const SHAPES_LOGGED_AT_INFO: usize = 3;

/// What a batch's loss and other scalars are means over.
pub enum LossWeight {
    /// Its samples, times their length if they were split along time.
    Samples(f64),
    /// The model's output `weight`, as `float64` on the device and on its way to the host.
    Output(Tensor, Readback),
}

impl LossWeight {
    /// Waits for the forward pass if the model computes it.
    pub fn read(&self) -> Result<f64> {
        let weight = match self {
            Self::Samples(count) => *count,
            Self::Output(_, readback) => readback.wait(Duration::MAX)?[0],
        };
        ensure!(weight >= 0.0 || weight.is_nan(), "the model's weight is {weight}, below 0");
        Ok(weight)
    }
}

/// A forward pass that awaits its backward pass.
pub struct Loss {
    pub tensor: Tensor,
    pub weight: LossWeight,
    /// The loss itself, and then the scalars that are logged with it.
    pub scalars: Vec<(String, Tensor)>,
    /// Whether it counts for nothing. Its backward pass still joins the other ranks' collectives.
    pub is_stand_in: bool,
}

pub struct Runner {
    pub model: Box<dyn Model>,
    /// The latest batch's tensors.
    pub inputs: NamedTensors,
    pub outputs: NamedTensors,
    pub device: Device,
    precision: Precision,
    /// `[values]`. A model in Python has a copy, and the others get `value_tensors` with each batch.
    pub values: Metrics,
    value_tensors: NamedTensors,
    /// `None` if the run carries no hidden state, or the model is in Python and keeps its own.
    pub hidden_state: Option<HiddenState>,
    pub ran_stand_in: bool,
    shapes: LogMemory,
    shape_count: usize,
}

impl Runner {
    pub fn new(model: Box<dyn Model>, config: &TrainingConfig, device: Device) -> Result<Self> {
        let (inputs, outputs, values, value_tensors, shapes) = Default::default();
        let carries = config.trainer.has_hidden_state() && model.foreign().is_none();
        let mut runner = Self {
            model,
            inputs,
            outputs,
            device,
            precision: config.trainer.precision,
            values,
            value_tensors,
            hidden_state: carries.then(HiddenState::default),
            ran_stand_in: false,
            shapes,
            shape_count: 0,
        };
        runner.set_values(&config.values).map(|()| runner)
    }

    pub fn set_values(&mut self, values: &Metrics) -> Result<()> {
        self.values.clone_from(values);
        if let Some(model) = self.model.foreign() {
            return model.set_values(values);
        }
        let tensor = |value: f64| Tensor::f_scalar_tensor(value, (Kind::Float, self.device));
        let tensors = values.iter().map(|(name, &value)| Ok((name, tensor(value)?)));
        self.value_tensors = tensors.collect::<Result<_>>()?;
        Ok(())
    }

    /// Before a batch: keeps the hidden state that the last one left, or drops it.
    pub fn carry_state(&mut self, continues: bool, mode: Mode) -> Result<()> {
        if let Some(state) = &mut self.hidden_state {
            state.carry(continues);
        }
        self.model.foreign().map_or(Ok(()), |model| model.carry_state(continues, mode))
    }

    /// Runs the model, and gives the weight of its means; `None` for a batch with neither samples nor
    /// a stand-in.
    pub fn run(&mut self, mut staged: Staged, mode: Mode, seed: u64) -> Result<Option<LossWeight>> {
        (self.inputs, self.outputs) = Default::default();
        let samples = staged.batch.rows;
        self.ran_stand_in = staged.stand_in.is_some();
        if let Some(stand_in) = staged.stand_in.take() {
            staged = *stand_in;
        }
        let (rows, device, object) = (staged.batch.rows, self.device, staged.object.take());
        if rows == 0 {
            return Ok(None);
        }
        if object.is_none() {
            self.note_shape(&staged.batch);
        }
        self.model.check_batch(&staged.batch, mode)?;
        let time_steps = staged.time_steps.unwrap_or(1);
        self.inputs = input_tensors(staged, device)?;
        self.inputs.0.extend(self.value_tensors.share().0);
        if let Some(state) = &mut self.hidden_state {
            self.inputs.0.extend(state.inputs(&*self.model, rows, device)?.0);
        }
        state::seed(self.device, seed)?;
        let _autocast = match self.precision {
            Precision::Full => None,
            mixed => Some(Autocast::enter(self.device, mixed == Precision::Bf16Mixed)?),
        };
        let _no_grad = (mode == Mode::Evaluation).then(tch::no_grad_guard);
        // Most of tch's methods panic on a wrong shape, and the other ranks must hear of it.
        let forward = AssertUnwindSafe(|| match self.model.foreign() {
            Some(model) => {
                let (object, tensors) = (object.as_deref(), &self.inputs);
                model.run(Pass { object, tensors, samples, mode, seed })
            }
            None => self.model.forward(&self.inputs, mode),
        });
        self.outputs = catch_unwind(forward).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            anyhow!(
                "the model panicked: {}",
                text.split("\\nException raised").next().unwrap_or(text)
            )
        })??;
        if let Some(state) = &mut self.hidden_state {
            state.take_from(&self.outputs)?;
            if state.is_empty() && self.shapes.once("no hidden state") {
                tracing::warn!(
                    "the model has no hidden state to carry; that is an input which the data lacks, \
                     with an output of the same name"
                );
            }
        }

        let Some(weight) = self.outputs.find("weight") else {
            return Ok(Some(LossWeight::Samples((rows * time_steps) as f64)));
        };
        let weight = self.detached("weight", weight)?.f_to_dtype(Kind::Double, false, true)?;
        let readback = Readback::start(&weight)?;
        Ok(Some(LossWeight::Output(weight, readback)))
    }

    /// Ends the latest pass, after its backward pass if it has one.
    pub fn end_pass(&mut self) -> Result<()> {
        if self.ran_stand_in {
            (self.inputs, self.outputs) = Default::default();
        }
        self.model.foreign().map_or(Ok(()), |model| model.end_pass())
    }

    /// The latest outputs that are one number, except those that are to be left out.
    pub fn scalars(&self, leave_out: impl Fn(&str) -> bool) -> Result<Vec<(String, Tensor)>> {
        let is_scalar = |name: &str, output: &Tensor| {
            output.dim() == 0 || (name == "loss" && output.numel() == 1)
        };
        let kept = self.outputs.iter().filter(|&(name, output)| {
            is_scalar(name, output) && name != "weight" && !leave_out(name)
        });
        kept.map(|(name, output)| Ok((name.into(), self.detached(name, output)?))).collect()
    }

    /// The latest output of that name as a loss, unless it has neither a gradient nor any weight.
    /// `losses` are those of all optimizers, each of which is logged with its own pass.
    pub fn loss(
        &self,
        name: &str,
        weight: LossWeight,
        losses: impl Fn(&str) -> bool,
    ) -> Result<Option<Loss>> {
        let names = self.outputs.iter().map(|(name, _)| name);
        let output = self.outputs.find(name).with_context(|| no_such_loss(name, names))?;
        let mut tensor = scalar(name, output)?;
        if !tensor.requires_grad() {
            ensure!(
                weight.read()? == 0.0,
                "the output \"{name}\" does not depend on any parameter that trains; \
                 check model.freeze, and that the model does not detach it"
            );
            return Ok(None);
        }
        // Times its weight and the loss scale, it would not fit in 16 bits.
        if matches!(tensor.f_kind()?, Kind::Half | Kind::BFloat16) {
            tensor = tensor.f_to_kind(Kind::Float)?;
        }
        let mut scalars = self.scalars(losses)?;
        scalars.insert(0, (name.into(), tensor.f_detach()?));
        Ok(Some(Loss { tensor, weight, scalars, is_stand_in: self.ran_stand_in }))
    }

    /// The scalars of a step in manual optimization, where the model has called backward itself.
    pub fn manual_result(&mut self, weight: LossWeight) -> Result<Loss> {
        let tensor = self.outputs.get(MANUAL_OUTCOME)?.f_to_device(self.device)?;
        self.outputs.0.retain(|(name, _)| name != MANUAL_OUTCOME);
        let mut scalars = self.scalars(|_| false)?;
        scalars.insert(0, (MANUAL_OUTCOME.into(), tensor.shallow_clone()));
        Ok(Loss { tensor, weight, scalars, is_stand_in: self.ran_stand_in })
    }

    fn detached(&self, name: &str, output: &Tensor) -> Result<Tensor> {
        let mut value = scalar(name, output)?;
        if value.requires_grad() {
            value = value.f_detach()?;
        }
        Ok(if value.device() == self.device { value } else { value.f_to_device(self.device)? })
    }

    fn note_shape(&mut self, batch: &Batch) {
        let shapes: Vec<_> = batch.tensors.iter().map(|(name, a)| (name, a.shape())).collect();
        if !self.shapes.once(&shapes) {
            return;
        }
        let shapes: Vec<_> =
            shapes.iter().map(|(name, shape)| format!("{name} {shape:?}")).collect();
        self.shape_count += 1;
        if self.shape_count <= SHAPES_LOGGED_AT_INFO {
            tracing::info!("new batch shape: {}", shapes.join(", "));
        } else {
            tracing::debug!("new batch shape: {}", shapes.join(", "));
        }
    }
}

/// The batch on `device`. On the CPU, tensors take over the arrays' memory.
fn input_tensors(Staged { batch, uploaded, .. }: Staged, device: Device) -> Result<NamedTensors> {
    let tensors = match uploaded.and_then(|uploaded| uploaded.downcast::<Vec<Tensor>>().ok()) {
        Some(tensors) => *tensors,
        None if device != Device::Cpu && !batch.tensors.is_empty() => upload(&batch, device)?,
        None => return batch.tensors.into_iter().map(|(n, a)| Ok((n, to_tensor(a)?))).collect(),
    };
    Ok(batch.tensors.into_iter().map(|(name, _)| name).zip(tensors).collect())
}

/// The message for a loss that is not among the outputs `names`.
pub fn no_such_loss<'a>(loss: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    format!(
        "the model has no output \"{loss}\" to minimise (optimizer.loss); {}",
        hint(loss, names)
    )
}

fn scalar(name: &str, output: &Tensor) -> Result<Tensor> {
    if output.dim() == 0 {
        return Ok(output.shallow_clone());
    }
    let shape = output.size();
    ensure!(output.numel() == 1, "the output \"{name}\" has shape {shape:?}; return one number");
    Ok(output.f_squeeze()?)
}
