//! The core's `Engine`, on libtorch.

mod accumulator;
mod exchange;
mod finite_check;
mod foreign;
mod inspection;
mod optimizer;
mod plan;
mod runner;
mod scaler;
mod scoring;
mod shards;
mod tally;
#[cfg(test)]
mod tests;
mod weights;

use std::collections::BTreeMap;
use std::sync::Arc;

use accumulator::{Accumulator, Reduced};
use anyhow::{Result, bail, ensure};
use foreign::JoinedState;
use inspection::View;
use optimizer::{Optimizer, OptimizerState};
use roundpen_core::config::{OnNonFinite, OptimizerKind, Precision, TrainingConfig};
use roundpen_core::data::{Outputs, Staged, Uploader};
use roundpen_core::engine::{
    Engine, EngineState, Evaluation, Gradients, Listener, MicroBatch, ParameterGroup, Reduction,
    Selection, Signals, Tensors,
};
use roundpen_core::metrics::{Metrics, Sums};
use roundpen_core::ranks::Ranks;
use roundpen_core::storage::Bytes;
use roundpen_core::weights::TensorSource;
use runner::{Loss, LossWeight, Runner, no_such_loss};
use scaler::Scaler;
use serde::{Deserialize, Serialize};
use tally::Tally;
use tch::{Device, Tensor};
use weights::{Amended, Backup, Weights};

use crate::arrays::upload;
use crate::config::ModelConfig;
use crate::errors::{attempt, readable};
use crate::foreign::ForeignOptimizer;
use crate::group::Group;
use crate::model::{Mode, Model, NamedTensors, Role};

const MIB: f64 = (1 << 20) as f64;

/// A model with its optimizers, on one rank.
pub struct TorchEngine {
    runner: Runner,
    weights: Weights,
    /// One for each optimizer.
    accumulators: Vec<Accumulator>,
    group: Option<Arc<Group>>,
    shards: bool,
    saves_trained_only: bool,
    /// Whether a hook may read a training batch's outputs. Otherwise they go before the backward
    /// pass, which lowers the peak of memory.
    keeps_outputs: bool,
    /// Whether the run can go on after gradients that are not applied. The buffers must then be put
    /// back as they were before the step.
    may_skip_updates: bool,
    before_step: Backup,
}

/// [`EngineState::extra`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Extra {
    /// Of the file that holds the tensors which a checkpoint leaves out.
    model_file_sha256: Option<String>,
    /// For each optimizer, under `16-mixed`.
    loss_scalers: Vec<Scaler>,
    /// Of a model in Python: each rank's state beyond the weights.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    model_states: Vec<Bytes>,
    /// Of each optimizer in Python: all but its tensors.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    optimizer_states: Vec<Bytes>,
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
                config.optimizer.iter().all(|own| own.kind != OptimizerKind::Python),
                "optimizer.kind is \"python\", but the program brings no optimizer; pass one as \
                 optimizer=, or choose sgd, adam or adamw"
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
        let mut accumulators = Vec::new();
        for (own, (groups, foreign)) in config.optimizer.iter().zip(plans) {
            let mut optimizer = Optimizer::new(own.kind, groups, &weights.all)?;
            optimizer.foreign = foreign;
            accumulators.push(Accumulator::new(optimizer, own.loss(), config, device)?);
        }
        Ok(Self {
            runner: Runner::new(model, trainer.precision, device),
            weights,
            accumulators,
            group: None,
            shards: trainer.shard_optimizer,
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
                if self.shards {
                    accumulator.optimizer.shard(group.rank(), group.count())?;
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
        // Such a weight can be 0.
        self.may_skip_updates |= matches!(weight, LossWeight::Output(..));
        let is_loss = |name: &str| self.accumulators.iter().any(|other| other.loss == name);
        let loss = self.runner.loss(&self.accumulators[optimizer].loss, weight, is_loss)?;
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

    /// Batch norm over one value stores NaN in its statistics, and says nothing.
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
            let Optimizer { groups: own, foreign, .. } = &accumulator.optimizer;
            for (n, plan::PlannedGroup { name, settings, .. }) in own.iter().enumerate() {
                let values = match foreign {
                    Some(foreign) => foreign.values[n].clone(),
                    None => {
                        [("lr".into(), settings.lr), ("momentum".into(), settings.momentum)].into()
                    }
                };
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
                (kind.unwrap_or(optimizer.kind.name().into()), optimizer.parameters.len());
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

    fn evaluation(&mut self) -> Result<Box<dyn Evaluation + '_>> {
        let mut own_buffers = Backup::default();
        let tally = attempt(|| {
            own_buffers.save(&self.weights)?;
            self.weights.broadcast_buffers(self.group.as_deref())?;
            Tally::new(self.runner.device)
        })?;
        Ok(Box::new(TorchEvaluation { engine: self, own_buffers, tally }))
    }

    fn weights(&self, selection: Selection) -> Box<dyn TensorSource + '_> {
        match selection {
            Selection::Checkpoint => return Box::new(self.weights.for_checkpoint()),
            Selection::Replaced => return Box::new(self.weights.replaced()),
            Selection::Final => {}
        }
        let newer =
            self.runner.model.foreign().map_or(Ok(Vec::new()), |own| own.reshaped_buffers());
        Box::new(Amended(self.weights.state_dict(self.saves_trained_only), newer))
    }

    fn state(&mut self) -> Result<EngineState<'_>> {
        self.synchronize()?;
        let mut extra = Extra {
            model_file_sha256: self.weights.file_hash.clone(),
            loss_scalers: self.accumulators.iter().filter_map(|own| own.scaler.clone()).collect(),
            ..Extra::default()
        };
        if let Some(own) = self.runner.model.foreign().map(|model| model.save()).transpose()? {
            let all = self.group.as_ref().map(|group| group.all_gather(&own)).transpose()?;
            extra.model_states = all.unwrap_or_else(|| vec![own]).into_iter().map(Bytes).collect();
        }
        let optimizers = || self.accumulators.iter().map(|accumulator| &accumulator.optimizer);
        let mut state =
            JoinedState(OptimizerState::of(optimizers(), self.group.as_deref()), BTreeMap::new());
        for foreign in
            optimizers().filter_map(|own| own.foreign.as_ref()).filter(|_| self.rank() == 0)
        {
            let (tensors, rest) = foreign.optimizer.save()?;
            state.1.extend(tensors.0);
            extra.optimizer_states.push(Bytes(rest));
        }
        Ok(EngineState {
            weights: Box::new(self.weights.for_checkpoint()),
            optimizer: Some(Box::new(state)),
            extra: serde_json::to_value(extra)?,
        })
    }

    fn restore(
        &mut self,
        EngineState { weights, optimizer, extra }: EngineState<'_>,
    ) -> Result<()> {
        self.synchronize()?;
        let extra: Extra = serde_json::from_value::<Option<_>>(extra)?.unwrap_or_default();
        let mut has_its_file = false;
        if let Some(old) = &extra.model_file_sha256
            && let Some(new) = &self.model_file_hash()?
        {
            has_its_file = true;
            ensure!(
                old == new || self.runner.model.foreign().is_none(),
                "the checkpoint leaves out the frozen weights (model.save_trained_only), and this \
                 model has others; make it as the run did"
            );
            ensure!(
                old == new,
                "the checkpoint leaves its frozen tensors to a model file with SHA-256 {old}, \
                 but model.file has {new}; use the file that the run started with"
            );
        }
        attempt(|| self.weights.restore(&*weights, has_its_file))?;
        // A rank that is new takes the main rank's state.
        let own = extra.model_states.get(self.rank()).or(extra.model_states.first());
        if let (Some(model), Some(Bytes(state))) = (self.runner.model.foreign(), own) {
            model.restore(state)?;
        }
        let scalers = self.accumulators.iter_mut().filter_map(|own| own.scaler.as_mut());
        scalers.zip(extra.loss_scalers).for_each(|(own, saved)| *own = saved);
        let Some(saved) = optimizer else { return Ok(()) };
        let mut unused = saved.names().into_iter().collect();
        for (n, Accumulator { optimizer, .. }) in self.accumulators.iter_mut().enumerate() {
            attempt(|| match (&optimizer.foreign, extra.optimizer_states.get(n)) {
                (Some(foreign), Some(Bytes(rest))) => foreign.restore(&*saved, rest, &mut unused),
                _ => optimizer.restore(&*saved, &mut unused),
            })?;
        }
        // A parameter that has been frozen since needs its state no more.
        let owner = |name: &str| self.weights.find(name.rsplit_once('.')?.0);
        let is_frozen = |name: &str| owner(name).is_some_and(|weight| weight.role == Role::Frozen);
        if let Some(name) = unused.iter().find(|name| !is_frozen(name)) {
            bail!("the checkpoint's optimizer state has {name}, which this run cannot use");
        }
        Ok(())
    }

    fn device_metrics(&mut self) -> Result<Metrics> {
        self.synchronize()?;
        let mut metrics = Metrics::new();
        if let Device::Cuda(gpu) = self.runner.device
            && let Ok((free, total)) = crate::cuda::memory(gpu)
        {
            metrics.insert("gpu_memory_mib".into(), (total - free) as f64 / MIB);
        }
        if self.shards {
            let bytes: usize = self.accumulators.iter().map(|own| own.optimizer.state_size()).sum();
            metrics.insert("optimizer_state_mib".into(), bytes as f64 / MIB);
        }
        if let Some(scaler) = self.accumulators.iter().find_map(|own| own.scaler.as_ref()) {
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
        for (own, ParameterGroup { values, .. }) in
            accumulator.optimizer.groups.iter_mut().zip(current)
        {
            let settings = &mut own.settings;
            settings.lr = values.get("lr").copied().unwrap_or(settings.lr);
            settings.momentum = values.get("momentum").copied().unwrap_or(settings.momentum);
        }
        attempt(|| {
            if engine.may_skip_updates {
                engine.before_step.restore_if(&engine.weights, &reduced.found_inf)?;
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

struct TorchEvaluation<'a> {
    engine: &'a mut TorchEngine,
    own_buffers: Backup,
    tally: Tally,
}

impl Evaluation for TorchEvaluation<'_> {
    fn run(&mut self, data: Staged, seed: u64) -> Result<()> {
        let runner = &mut self.engine.runner;
        attempt(|| match runner.run(data, Mode::Evaluation, seed)? {
            Some(weight) if !runner.ran_stand_in => {
                self.tally.add(&runner.scalars(|_| false)?, weight.read()?)
            }
            _ => Ok(()),
        })?;
        runner.end_pass()
    }

    fn listener(&self) -> Option<&dyn Listener> {
        self.engine.listener()
    }

    fn tensors(&self) -> Box<dyn Tensors + '_> {
        Box::new(self.engine.view())
    }

    fn outputs(&self) -> Box<dyn Outputs + '_> {
        Box::new(self.engine.view())
    }

    fn take_sums(&mut self) -> Result<Sums> {
        attempt(|| self.tally.take_sums())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        attempt(|| self.own_buffers.restore(&self.engine.weights))
    }
}
