//! The core's `Engine`, on libtorch.

mod accumulator;
mod ema;
mod evaluation;
mod exchange;
mod finite_check;
mod foreign;
mod fsdp;
mod hidden_state;
mod inspection;
mod optimizer;
mod partition;
mod plan;
mod runner;
mod saving;
mod scaler;
mod scoring;
mod tally;
#[cfg(test)]
mod tests;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use accumulator::{Accumulator, Reduced};
use anyhow::{Result, bail, ensure};
use ema::Ema;
use evaluation::TorchEvaluation;
use inspection::View;
use optimizer::Optimizer;
use roundpen_core::config::{OnNonFinite, OptimizerConfig, Precision, TrainingConfig};
use roundpen_core::data::{Staged, Uploader};
use roundpen_core::engine::{
    Engine, EngineState, Evaluation, Gradients, Listener, ManualOptimization, MicroBatch,
    ParameterGroup, Reduction, Selection, Signals, Tensors,
};
use roundpen_core::metrics::Metrics;
use roundpen_core::ranks::Ranks;
use roundpen_core::weights::TensorSource;
use runner::{Loss, LossWeight, Runner, no_such_loss};
use tch::{Device, Tensor};
use weights::{Backup, Weights};

use crate::arrays::upload;
use crate::config::ModelConfig;
use crate::errors::{attempt, readable};
use crate::foreign::ForeignOptimizer;
use crate::group::Group;
use crate::model::Model;
use crate::pass::{Mode, NamedTensors};

const MIB: f64 = (1 << 20) as f64;

/// A model with its optimizers, on one rank.
pub struct TorchEngine {
    runner: Runner,
    weights: Weights,
    /// One for each optimizer.
    accumulators: Vec<Accumulator>,
    group: Option<Arc<Group>>,
    ema: Option<Ema>,
    /// `trainer.shard_optimizer`: ranks divide the optimizers' state, but not the weights.
    divides_state: bool,
    saves_trained_only: bool,
    /// Whether a hook may read a training batch's outputs. Otherwise they are freed before the
    /// backward pass, which lowers peak memory.
    keeps_outputs: bool,
    /// Whether the run can go on after gradients that are not applied. The buffers must then be put
    /// back as they were before the step.
    may_skip_updates: bool,
    before_step: Backup,
}

impl TorchEngine {
    /// Moves the model to `device`, loads the starting weights and sets up the optimizers. All
    /// mistakes in `[model]` and `[[optimizer]]` show here. It is not collective.
    pub fn new(
        model: Box<dyn Model>,
        model_config: &ModelConfig,
        config: &TrainingConfig,
        device: Device,
    ) -> Result<Self> {
        Self::with_optimizers(model, Vec::new(), model_config, config, device)
    }

    /// As [`TorchEngine::new`], with one of `optimizers` for each of the run's, or with none.
    pub fn with_optimizers(
        model: Box<dyn Model>,
        optimizers: Vec<Box<dyn ForeignOptimizer>>,
        model_config: &ModelConfig,
        config: &TrainingConfig,
        device: Device,
    ) -> Result<Self> {
        Self::build(model, optimizers, model_config, config, device).map_err(readable)
    }

    fn build(
        mut model: Box<dyn Model>,
        optimizers: Vec<Box<dyn ForeignOptimizer>>,
        model_config: &ModelConfig,
        config: &TrainingConfig,
        device: Device,
    ) -> Result<Self> {
        if let Some(names) = model.output_names() {
            for loss in config.optimizer.iter().map(|optimizer| optimizer.loss()) {
                let names = || names.iter().map(String::as_str);
                ensure!(names().any(|name| name == loss), no_such_loss(loss, names()));
            }
        }
        ensure!(
            !config.trainer.is_sharded() || model.foreign().is_some(),
            "trainer.strategy = \"fsdp\" needs a model in Python; use trainer.shard_optimizer"
        );
        model.move_to(device)?;
        let (mut all, trainer) = (model.weights(), &config.trainer);
        if trainer.channels_last {
            weights::put_channels_last(&mut all)?;
        }
        let plans = if config.optimizer.is_empty() {
            // The model is only to be evaluated.
            plan::freeze(&model_config.freeze, &mut all).map(|_| Vec::new())?
        } else if optimizers.is_empty() {
            ensure!(
                config.optimizer.iter().all(|entry| entry.kind != OptimizerConfig::PYTHON),
                "optimizer.kind is \"python\", but the program brings no optimizer; pass one as \
                 optimizer=, or choose another kind"
            );
            let plans = plan::plan(&config.optimizer, &model_config.freeze, &mut all)?;
            plans.into_iter().map(|groups| (groups, None)).collect()
        } else {
            ensure!(
                !trainer.shard_optimizer,
                "trainer.shard_optimizer cannot divide an optimizer in Python; use [optimizer]"
            );
            foreign::plan(optimizers, &model_config.freeze, &mut all)?
        };
        let weights = Weights::new(all, &*model, model_config)?;
        let is_manual = model.foreign().is_some_and(|model| model.manual_optimization().is_some());
        let mut accumulators = Vec::new();
        for (entry, (groups, foreign)) in config.optimizer.iter().zip(plans) {
            let mut optimizer = Optimizer::new(&entry.kind, groups, &weights.all)?;
            optimizer.foreign = foreign;
            if let Some(group) = optimizer.indivisible_group()
                && (trainer.shard_optimizer || trainer.is_sharded())
            {
                bail!(
                    "the optimizer of group \"{group}\" needs whole matrices, so it works with neither \
                     trainer.shard_optimizer nor trainer.strategy = \"fsdp\"; choose another kind"
                );
            }
            accumulators.push(Accumulator::new(
                optimizer,
                entry.loss(),
                config,
                device,
                is_manual,
            )?);
        }
        let trains = !accumulators.is_empty();
        let ema = config.ema.as_ref().filter(|_| trains).map(|ema| Ema::new(ema, &weights));
        Ok(Self {
            runner: Runner::new(model, config, device)?,
            weights,
            accumulators,
            group: None,
            ema,
            divides_state: trainer.shard_optimizer,
            saves_trained_only: model_config.save_trained_only,
            keeps_outputs: config.hooks_read_tensors,
            may_skip_updates: trainer.on_non_finite == OnNonFinite::Skip
                || trainer.precision == Precision::F16Mixed,
            before_step: Backup::default(),
        })
    }

    /// Collective: gives every rank the main rank's weights, and has gradients reduced from now on.
    pub fn join(&mut self, group: Arc<Group>) -> Result<()> {
        attempt(|| {
            ensure!(self.group.is_none(), "the engine has joined its ranks already");
            self.weights.broadcast(&group)?;
            for accumulator in &mut self.accumulators {
                accumulator.join(Arc::clone(&group))?;
                if self.divides_state {
                    accumulator.optimizer.divide(group.rank(), group.count())?;
                }
            }
            self.group = Some(group);
            Ok(())
        })
    }

    /// Runs the model in training mode, and gives the loss of `optimizer` if the batch has one.
    fn forward(&mut self, data: Staged, optimizer: usize, seed: u64) -> Result<Option<Loss>> {
        if self.accumulators.iter().all(Accumulator::is_empty) {
            self.before_step.save(&self.weights)?;
        }
        let has_one_sample = data.batch.rows == 1;
        let Some(weight) = self.runner.run(data, Mode::Training, seed)? else { return Ok(None) };
        // A weight that the model computes can be 0, and the update is then skipped.
        self.may_skip_updates |= matches!(weight, LossWeight::Output(..));
        let is_loss = |name: &str| self.accumulators.iter().any(|other| other.loss == name);
        let loss = match self.manual_optimization() {
            Some(_) => Some(self.runner.manual_result(weight)?),
            None => self.runner.loss(&self.accumulators[optimizer].loss, weight, is_loss)?,
        };
        if has_one_sample
            && !self.runner.model.checks_batch_norm()
            && self.weights.buffers().next().is_some()
            && let Some(Loss { tensor, .. }) = &loss
            && tensor.f_double_value(&[])?.is_finite()
        {
            self.check_statistics()?;
        }
        if !self.keeps_outputs {
            self.runner.outputs = NamedTensors::default();
        }
        Ok(loss)
    }

    fn rank(&self) -> usize {
        self.group.as_ref().map_or(0, |group| group.rank())
    }

    fn view(&self) -> View<'_> {
        View { runner: &self.runner, weights: &self.weights, gradients: None }
    }

    fn synchronize(&mut self) -> Result<()> {
        attempt(|| self.accumulators.iter_mut().try_for_each(Accumulator::synchronize))
    }

    /// Batch norm over one value stores NaN in its statistics without an error.
    fn check_statistics(&self) -> Result<()> {
        let has_nan = |tensor: &Tensor| -> Result<bool> {
            Ok(tensor.f_isnan()?.f_any()?.f_int64_value(&[])? != 0)
        };
        for (buffer, before) in self.weights.buffers().zip(self.before_step.tensors()) {
            ensure!(
                !has_nan(&buffer.tensor)? || has_nan(before)?,
                "a batch of one row made {} NaN, as batch norm over one value does; \
                 set data.drop_last = true, or give each rank two rows or more",
                buffer.name
            );
        }
        Ok(())
    }
}

impl Engine for TorchEngine {
    fn tensors(&self) -> Box<dyn Tensors + '_> {
        Box::new(self.view())
    }

    fn groups(&self) -> Vec<ParameterGroup> {
        let mut groups = Vec::new();
        for (optimizer, accumulator) in self.accumulators.iter().enumerate() {
            let Optimizer { groups: planned, foreign, .. } = &accumulator.optimizer;
            for (n, plan::PlannedGroup { name, rates, .. }) in planned.iter().enumerate() {
                let values = foreign
                    .as_ref()
                    .map_or_else(|| rates.values(), |foreign| foreign.values[n].clone());
                groups.push(ParameterGroup { name: name.clone(), optimizer, values });
            }
        }
        groups
    }

    fn identity(&self) -> BTreeMap<String, String> {
        let mut identity = self.runner.model.identity();
        identity.extend(self.weights.identity());
        for (n, Accumulator { optimizer, .. }) in self.accumulators.iter().enumerate() {
            let kind = optimizer.foreign.as_ref().map(|foreign| foreign.optimizer.kind());
            let (kind, count) =
                (kind.unwrap_or_else(|| optimizer.kind.clone()), optimizer.parameters.len());
            identity.insert(format!("optimizer.{n}.kind"), kind);
            identity.insert(format!("optimizer.{n}.params"), format!("{count} tensors"));
        }
        identity
    }

    fn model_file_hash(&self) -> Result<Option<String>> {
        self.weights
            .file_hash
            .clone()
            .map_or_else(|| self.runner.model.file_hash(), |h| Ok(Some(h)))
    }

    fn uploader(&self) -> Option<Uploader> {
        let device = Some(self.runner.device).filter(|&device| device != Device::Cpu)?;
        Some(Arc::new(move |batch| Ok(Box::new(attempt(|| upload(batch, device))?))))
    }

    fn listener(&self) -> Option<&dyn Listener> {
        Some(self.runner.model.foreign()?)
    }

    fn manual_optimization(&self) -> Option<&dyn ManualOptimization> {
        self.runner.model.foreign()?.manual_optimization()
    }

    fn freeze(&mut self, groups: &BTreeSet<String>) -> Result<()> {
        attempt(|| {
            self.accumulators.iter_mut().try_for_each(|accumulator| accumulator.freeze(groups))
        })
    }

    fn set_values(&mut self, values: &Metrics) -> Result<()> {
        attempt(|| self.runner.set_values(values))
    }

    fn carry_state(&mut self, continues: bool) -> Result<()> {
        self.runner.carry_state(continues, Mode::Training)
    }

    fn accumulate(&mut self, batch: MicroBatch<'_>) -> Result<()> {
        let MicroBatch { data, optimizer, seed, is_last, profiler } = batch;
        let span = profiler.span("forward");
        let loss = attempt(|| self.forward(data, optimizer, seed))?;
        drop(span);
        let _span = profiler.span("backward");
        attempt(|| self.accumulators[optimizer].backward(loss, is_last))?;
        self.runner.end_pass()
    }

    fn reduce(&mut self, optimizer: usize, signals: Signals) -> Result<Reduction<'_>> {
        let (reduced, result) = attempt(|| self.accumulators[optimizer].reduce(signals))?;
        let gradients = Box::new(TorchGradients { engine: self, optimizer, reduced });
        Ok(Reduction { gradients, result: Box::new(|| attempt(result)) })
    }

    fn end_step(&mut self, step: u64) -> Result<()> {
        self.ema.as_mut().map_or(Ok(()), |ema| attempt(|| ema.end_step(step, &self.weights)))
    }

    fn evaluation(&mut self) -> Result<Box<dyn Evaluation + '_>> {
        let Self { runner, weights, ema, group, .. } = self;
        let (ema, group) = (ema.as_ref(), group.as_deref());
        Ok(Box::new(attempt(|| TorchEvaluation::begin(runner, weights, ema, group))?))
    }

    fn weights(&self, selection: Selection) -> Box<dyn TensorSource + '_> {
        self.select(selection, None)
    }

    fn averaged_weights(&self, selection: Selection) -> Option<Box<dyn TensorSource + '_>> {
        Some(self.select(selection, Some(self.ema.as_ref()?)))
    }

    fn state(&mut self) -> Result<EngineState<'_>> {
        self.synchronize()?;
        self.gather_state()
    }

    fn restore(&mut self, state: EngineState<'_>) -> Result<()> {
        self.synchronize()?;
        attempt(|| self.restore_state(state))
    }

    fn device_metrics(&mut self) -> Result<Metrics> {
        self.synchronize()?;
        let mut metrics = Metrics::new();
        if let Device::Cuda(gpu) = self.runner.device
            && let Ok((free, total)) = crate::cuda::memory(gpu)
        {
            metrics.insert("gpu_memory_mib".into(), (total - free) as f64 / MIB);
        }
        if self.divides_state || self.weights.are_sharded() {
            let bytes: usize = self
                .accumulators
                .iter()
                .map(|accumulator| accumulator.optimizer.state_size())
                .sum();
            metrics.insert("optimizer_state_mib".into(), bytes as f64 / MIB);
        }
        if let Some(scaler) =
            self.accumulators.iter().find_map(|accumulator| accumulator.scaler.as_ref())
        {
            metrics.insert("loss_scale".into(), scaler.scale);
        }
        Ok(metrics)
    }
}

struct TorchGradients<'a> {
    engine: &'a mut TorchEngine,
    optimizer: usize,
    reduced: Reduced,
}

impl Gradients for TorchGradients<'_> {
    fn tensors(&self) -> Box<dyn Tensors + '_> {
        let optimizer = &self.engine.accumulators[self.optimizer].optimizer;
        Box::new(View { gradients: Some((optimizer, &self.reduced)), ..self.engine.view() })
    }

    fn apply(self: Box<Self>, groups: &[ParameterGroup]) -> Result<()> {
        let Self { engine, optimizer, reduced } = *self;
        let accumulator = &mut engine.accumulators[optimizer];
        let current = groups.iter().filter(|group| group.optimizer == optimizer);
        if let Some(foreign) = &mut accumulator.optimizer.foreign {
            foreign.values = current.clone().map(|group| group.values.clone()).collect();
        }
        for (planned, group) in accumulator.optimizer.groups.iter_mut().zip(current) {
            planned.rates.update_from(&group.values);
        }
        attempt(|| {
            if engine.may_skip_updates {
                engine.before_step.restore_if(&engine.weights, &reduced.found_inf)?;
            }
            if let Some(ema) = &mut engine.ema {
                ema.note_update(&reduced.found_inf)?;
            }
            accumulator.apply(reduced)?;
            if let Some(group) = &engine.group {
                accumulator.optimizer.all_gather_parameters(group)?;
            }
            engine.weights.broadcast_buffers(engine.group.as_deref())
        })
    }

    fn discard(self: Box<Self>) -> Result<()> {
        let Self { engine, optimizer, reduced } = *self;
        attempt(|| {
            // The buffers were equal on all ranks when the step began.
            engine.before_step.restore(&engine.weights)?;
            engine.accumulators[optimizer].discard(reduced)
        })
    }
}
