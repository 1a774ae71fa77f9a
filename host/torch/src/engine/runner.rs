//! Forward passes: from a batch to the model's outputs, its loss and its metrics.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, ensure};
use roundpen_core::config::Precision;
use roundpen_core::data::{Batch, Staged};
use roundpen_core::logging::LogMemory;
use roundpen_core::suggest::hint;
use tch::{Device, Kind, Tensor};

use super::number::{Number, Placement};
use super::tally::Tally;
use super::window::Loss;
use crate::arrays::{to_tensor, upload};
use crate::bridge::state::{self, Autocast};
use crate::model::{Mode, Model, NamedTensors};

/// New batch shapes beyond this many are logged at debug level.
const SHAPES_WORTH_SAYING: usize = 3;

pub struct Runner {
    pub model: Box<dyn Model>,
    /// Of the latest batch.
    pub inputs: NamedTensors,
    pub outputs: NamedTensors,
    place: Placement,
    precision: Precision,
    shapes: LogMemory,
    shape_count: usize,
}

impl Runner {
    pub fn new(model: Box<dyn Model>, precision: Precision, place: Placement) -> Self {
        let (inputs, outputs, shapes) = Default::default();
        Self { model, inputs, outputs, place, precision, shapes, shape_count: 0 }
    }

    /// Runs the model, and gives the weight of its means; `None` for a batch without rows.
    pub fn run(&mut self, staged: Staged, mode: Mode, seed: u64) -> Result<Option<Number>> {
        let (rows, device) = (staged.batch.rows, self.place.device);
        (self.inputs, self.outputs) = Default::default();
        if rows == 0 {
            return Ok(None);
        }
        self.note_shape(&staged.batch);
        self.model.check_batch(&staged.batch, mode)?;
        self.inputs = input_tensors(staged, device)?;
        state::seed(self.place.device, seed)?;
        let _autocast = match self.precision {
            Precision::Full => None,
            mixed => Some(Autocast::enter(self.place.device, mixed == Precision::Bf16Mixed)?),
        };
        let _no_grad = (mode == Mode::Evaluation).then(tch::no_grad_guard);
        // Most of tch's methods panic on a wrong shape, and the other ranks must hear of it.
        let forward = AssertUnwindSafe(|| self.model.forward(&self.inputs, mode));
        self.outputs = catch_unwind(forward).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            anyhow!(
                "the model panicked: {}",
                text.split("\\nException raised").next().unwrap_or(text)
            )
        })??;

        let Some(weight) = self.outputs.find("weight") else {
            return Ok(Some(Number::Known(rows as f64)));
        };
        let weight = Number::of(&scalar("weight", weight)?, self.place.queued())?;
        if let Number::Known(weight) = weight {
            ensure!(weight >= 0.0 || weight.is_nan(), "the model's weight is {weight}, below 0");
        }
        Ok(Some(weight))
    }

    /// Adds the latest scalars to `tally`, except those that `is_foreign`.
    pub fn count(
        &self,
        tally: &mut Tally,
        weight: &Number,
        is_foreign: impl Fn(&str) -> bool,
    ) -> Result<()> {
        for (name, output) in self.outputs.iter() {
            let is_scalar = output.dim() == 0 || (name == "loss" && output.numel() == 1);
            if is_scalar && name != "weight" && !is_foreign(name) {
                tally.add(
                    name,
                    &Number::of(&scalar(name, output)?, self.place.queued())?,
                    weight,
                )?;
            }
        }
        Ok(())
    }

    /// The latest output of that name, as a loss.
    pub fn loss(&self, name: &str, weight: Number) -> Result<Loss> {
        let names = self.outputs.iter().map(|(name, _)| name);
        let output = self.outputs.find(name).with_context(|| no_such_loss(name, names))?;
        let mut tensor = scalar(name, output)?;
        ensure!(
            tensor.requires_grad() || weight.is(0.0),
            "the output \"{name}\" does not depend on any parameter that trains; \
             check model.freeze, and that the model does not detach it"
        );
        // Times its weight and the loss scale, it would not fit in 16 bits.
        if matches!(tensor.f_kind()?, Kind::Half | Kind::BFloat16) {
            tensor = tensor.f_to_kind(Kind::Float)?;
        }
        Ok(Loss { value: Number::of(&tensor, self.place.queued())?, tensor, weight })
    }

    fn note_shape(&mut self, batch: &Batch) {
        let shapes: Vec<_> = batch.tensors.iter().map(|(name, a)| (name, a.shape())).collect();
        if !self.shapes.once(&shapes) {
            return;
        }
        let shapes: Vec<_> =
            shapes.iter().map(|(name, shape)| format!("{name} {shape:?}")).collect();
        self.shape_count += 1;
        if self.shape_count <= SHAPES_WORTH_SAYING {
            tracing::info!("new batch shape: {}", shapes.join(", "));
        } else {
            tracing::debug!("new batch shape: {}", shapes.join(", "));
        }
    }
}

/// The batch on `device`. On the CPU, tensors take over the arrays' memory.
fn input_tensors(Staged { batch, uploaded }: Staged, device: Device) -> Result<NamedTensors> {
    let tensors = match uploaded.and_then(|uploaded| uploaded.downcast::<Vec<Tensor>>().ok()) {
        Some(tensors) => *tensors,
        None if device != Device::Cpu => upload(&batch, device)?,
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
