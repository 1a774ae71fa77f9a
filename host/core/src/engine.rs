//! What the loop needs of a model and its optimizers.
//!
//! No call waits for the device to say how a step went. The engine itself skips an update whose
//! gradients cannot be applied, and the loop reads the [`StepResult`] when it needs it.
//! Every rank makes the same calls.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::array::Array;
use crate::data::{BatchObject, Outputs, Staged, Uploader};
use crate::event_kind::EventKind;
use crate::metrics::{Metrics, Sums};
use crate::profile::Profiler;
use crate::tracking::TrackerHandle;
use crate::weights::TensorSource;

/// A model with its optimizers, on one rank.
pub trait Engine {
    /// Its tensors, for hooks.
    fn tensors(&self) -> Box<dyn Tensors + '_>;

    /// The parameter groups, with the values that the run file gives them.
    fn groups(&self) -> Vec<ParameterGroup>;

    /// What must be equal between ranks, and between a checkpoint and the run that resumes it,
    /// such as each parameter's shape.
    fn identity(&self) -> BTreeMap<String, String>;

    /// The SHA-256 of the model's file, if it has one. That may take seconds.
    fn model_file_hash(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// What copies batches to the device ahead of their step, if they need copying.
    fn uploader(&self) -> Option<Uploader> {
        None
    }

    /// The model, if it has callbacks of its own, as one in Python can.
    fn listener(&self) -> Option<&dyn Listener> {
        None
    }

    /// The model, if it calls backward and steps its optimizers itself. [`Engine::accumulate`] then
    /// runs its step, and [`Engine::reduce`] has only its scalars to average.
    fn manual_optimization(&self) -> Option<&dyn ManualOptimization> {
        None
    }

    /// Between steps: freezes the parameter groups of these names, and unfreezes all others.
    fn freeze(&mut self, _groups: &BTreeSet<String>) -> Result<()> {
        Ok(())
    }

    /// Sets the named values that the model reads.
    fn set_values(&mut self, _values: &Metrics) -> Result<()> {
        Ok(())
    }

    /// Before a batch: gives the model the hidden state that the last one left, or else none.
    fn carry_state(&mut self, _continues: bool) -> Result<()> {
        Ok(())
    }

    /// Runs a forward and a backward pass, and adds the gradient, times the loss's weight, to what
    /// the optimizer has accumulated. A batch without samples adds nothing.
    fn accumulate(&mut self, batch: MicroBatch<'_>) -> Result<()>;

    /// Collective: averages what `optimizer` has accumulated over all ranks. `signals` and the
    /// model's scalars travel with the gradients, and so cost no message of their own.
    fn reduce(&mut self, optimizer: usize, signals: Signals) -> Result<Reduction<'_>>;

    /// Comes after the last reduction of each step, which is the run's `step`th.
    fn end_step(&mut self, _step: u64) -> Result<()> {
        Ok(())
    }

    /// Collective: switches to evaluation, with the main rank's buffers on every rank, and with the
    /// averaged weights if there are any. Gradients that have been accumulated stay as they are.
    fn evaluation(&mut self) -> Result<Box<dyn Evaluation + '_>>;

    /// This rank's weights, at any moment.
    fn weights(&self, selection: Selection) -> Box<dyn TensorSource + '_>;

    /// As [`Engine::weights`], with moving averages for values, if the run keeps those.
    fn averaged_weights(&self, _selection: Selection) -> Option<Box<dyn TensorSource + '_>> {
        None
    }

    /// All that a checkpoint keeps, between steps. Reading the optimizers' tensors is collective:
    /// each rank reads all that it is offered, in the order of [`crate::weights::file_order`].
    fn state(&mut self) -> Result<EngineState<'_>>;

    /// Loads a state. Every rank reads the same tensors in the same order.
    fn restore(&mut self, state: EngineState<'_>) -> Result<()>;

    /// Figures about the device, such as its memory in use, named without a prefix.
    fn device_metrics(&mut self) -> Result<Metrics> {
        Ok(Metrics::new())
    }
}

/// The callbacks of a model, such as a `LightningModule`'s hooks.
pub trait Listener {
    /// Gives it this rank's tracker handle, before all else.
    fn attach(&self, trackers: &TrackerHandle) -> Result<()>;

    /// Sets the step, epoch and batch of the coming passes and events. Cheap.
    fn note_place(&self, place: Place);

    /// Tells it of the start or the end of training, an epoch or an evaluation, on every rank. It
    /// sees `metrics`, and gives more to log, without their prefix.
    fn notify(&self, event: EventKind, metrics: &Metrics) -> Result<Metrics>;

    /// Splits a batch along time, and gives each part with its length.
    fn split_batch(&self, batch: &BatchObject) -> Result<Vec<(BatchObject, usize)>>;
}

/// A model that steps its optimizers and schedulers itself.
pub trait ManualOptimization {
    /// Gives its optimizers the values that schedulers have set.
    fn set_groups(&self, groups: &[ParameterGroup]) -> Result<()>;

    /// The values that each group has now, and the steps of schedulers since the last call.
    fn take_moves(&self) -> Result<(Vec<Metrics>, Vec<SchedulerMove>)>;
}

/// One call of a scheduler's `step` by the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchedulerMove {
    /// The scheduler's name.
    pub scheduler: String,
    /// The metric that the model gave it.
    pub metric: Option<f64>,
    /// Whether the scheduler has already stepped, as one that is defined in Python has.
    pub is_made: bool,
}

/// The step, epoch and batch that a run has reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The updates made so far.
    pub step: u64,
    /// From 0.
    pub epoch: u64,
    /// From 0, within the pass.
    pub batch: u64,
    /// The position of the dataset among those that are evaluated together.
    pub dataset: usize,
    /// Whether this is the sanity check before training.
    pub is_sanity_check: bool,
}

/// Parameters that share their learning rate and other settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParameterGroup {
    /// Unique over all optimizers; `lr/NAME` is its metric where there are several groups.
    pub name: String,
    /// The position of its optimizer in the run file.
    pub optimizer: usize,
    /// What schedulers may set: `lr`, `momentum` (or Adam's first beta) and `weight_decay`.
    pub values: Metrics,
}

/// One of the batches whose gradients make up a step.
pub struct MicroBatch<'a> {
    /// This rank's samples.
    pub data: Staged,
    /// The position of the optimizer whose loss and parameters count.
    pub optimizer: usize,
    /// Seeds the random operators, such as dropout. It differs by batch and by rank.
    pub seed: u64,
    /// Whether it is known to be the step's last, so that its backward pass can start the reduction.
    pub is_last: bool,
    /// Times the two passes.
    pub profiler: &'a Profiler,
}

/// What ranks tell each other in every step. Each is true if it is on any rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signals {
    /// A signal has asked the run to save and stop.
    pub interrupted: bool,
    /// `trainer.max_time` is up.
    pub out_of_time: bool,
    /// Log lines wait to be shown in rank order.
    pub has_log_lines: bool,
}

/// One optimizer's reduced gradients, and the pending result of their reduction.
pub struct Reduction<'a> {
    /// To be applied or discarded.
    pub gradients: Box<dyn Gradients + 'a>,
    /// To be read before the next reduction.
    pub result: PendingResult,
}

/// Gradients that are averaged over a step's batches and all ranks.
pub trait Gradients {
    /// The engine's tensors, these gradients among them.
    fn tensors(&self) -> Box<dyn Tensors + '_>;

    /// Collective: clips and applies them with the current values of `groups`, which lists the
    /// groups of all optimizers. Unless their outcome is [`Outcome::Finite`], no weight changes.
    fn apply(self: Box<Self>, groups: &[ParameterGroup]) -> Result<()>;

    /// Collective: drops them, and undoes what their forward passes did to the buffers.
    fn discard(self: Box<Self>) -> Result<()>;
}

/// Collective: waits until the device has finished a reduction, and gives its result.
pub type PendingResult = Box<dyn FnOnce() -> Result<StepResult>>;

/// What a reduction found. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
pub struct StepResult {
    /// Whether the gradients can be applied.
    pub outcome: Outcome,
    /// The model's scalars, such as `loss`, over the step's batches and all ranks.
    pub scalars: Sums,
    /// What the ranks told each other.
    pub signals: Signals,
}

/// Whether reduced gradients can be applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// They can.
    Finite,
    /// A loss or a gradient is NaN or infinite on some rank.
    NonFinite,
    /// Scaled 16-bit gradients overflowed, which lowers the loss scale.
    Overflow,
    /// No rank had a sample with any weight.
    NoSamples,
}

/// An engine in evaluation mode.
pub trait Evaluation {
    /// Runs the model without gradients. A batch without samples adds nothing.
    fn run(&mut self, data: Staged, seed: u64) -> Result<()>;

    /// As [`Engine::carry_state`], with a state of the evaluation's own.
    fn carry_state(&mut self, _continues: bool) -> Result<()> {
        Ok(())
    }

    /// As [`Engine::listener`].
    fn listener(&self) -> Option<&dyn Listener> {
        None
    }

    /// The engine's tensors, for hooks.
    fn tensors(&self) -> Box<dyn Tensors + '_>;

    /// What the model returned for the latest batch.
    fn outputs(&self) -> Box<dyn Outputs + '_>;

    /// This rank's weighted sums of the model's scalars since the last call.
    fn take_sums(&mut self) -> Result<Sums>;

    /// Returns to training, with this rank's own buffers.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// A family of tensors that a hook can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    /// This rank's share of the latest batch.
    Input,
    /// What the model returned for it.
    Output,
    /// Parameters and buffers.
    Weight,
    /// Reduced gradients before clipping, by parameter; there during `before-update` alone.
    Gradient,
}

/// Read-only access to tensors. Each read may wait for the device; none is collective.
pub trait Tensors {
    /// Fails for a family that this rank does not hold whole.
    fn check(&self, _kind: TensorKind) -> Result<()> {
        Ok(())
    }

    /// The names in one family, each with its shape.
    fn list(&self, kind: TensorKind) -> Vec<(String, Vec<usize>)>;

    /// A copy of one tensor. An unknown name is an error that lists the known ones.
    fn read(&self, kind: TensorKind, name: &str) -> Result<Array>;

    /// The 2-norm of all reduced gradients before clipping; there during `before-update` alone.
    fn gradient_norm(&self) -> Result<Option<f64>>;
}

/// Which of a model's weights are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    /// All that cannot be loaded again from the model's file.
    Checkpoint,
    /// Those to which `model.weights` gave other values than the model came with.
    Replaced,
    /// Those of `model.safetensors`.
    Final,
}

/// All that an engine needs to resume, valid for any number of ranks.
pub struct EngineState<'a> {
    /// Parameters and buffers under PyTorch's names.
    pub weights: Box<dyn TensorSource + 'a>,
    /// The same tensors with moving averages for values, once there are any.
    pub averaged: Option<Box<dyn TensorSource + 'a>>,
    /// The optimizers' tensors. Without them, restoring takes the weights alone.
    pub optimizer: Option<Box<dyn TensorSource + 'a>>,
    /// Whatever else, such as the loss scale.
    pub extra: serde_json::Value,
}

impl<'a> EngineState<'a> {
    /// The weights alone.
    pub fn of_weights(weights: Box<dyn TensorSource + 'a>) -> Self {
        Self { weights, averaged: None, optimizer: None, extra: serde_json::Value::Null }
    }
}
