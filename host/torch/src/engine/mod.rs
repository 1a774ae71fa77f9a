//! The core's `Engine`, on libtorch.

mod exchange;
mod inspection;
mod number;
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
mod window;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use number::{Number, Placement};
use optimizer::Optimizer;
use roundpen_core::array::NamedArrays;
use roundpen_core::config::{OnNonFinite, RunConfig};
use roundpen_core::data::{Staged, Uploader};
use roundpen_core::engine::{Capture, Engine, Health, ParameterGroup, Rider, Snapshot, Turn};
use roundpen_core::metrics::{Metrics, Sums};
use roundpen_core::ranks::Ranks;
use runner::{Runner, no_such_loss};
use scaler::Scaler;
use serde::{Deserialize, Serialize};
use tally::Tally;
use tch::{Device, Tensor};
use weights::{Backup, Weights};
use window::{Loss, Window};

use crate::arrays::upload;
use crate::errors::readable;
use crate::group::Group;
use crate::model::{Mode, Model, NamedTensors};

const MIB: f64 = (1 << 20) as f64;

/// A model with its optimizers, on one rank.
pub struct TorchEngine {
    runner: Runner,
    weights: Weights,
    /// One for each optimizer.
    windows: Vec<Window>,
    group: Option<Arc<Group>>,
    place: Placement,
    /// Whether every window must be judged, because the run goes on after a bad one.
    always_judges: bool,
    shards: bool,
    saves_trained_only: bool,
    keeps_outputs: bool,
    /// The optimizer and the loss of the latest forward pass, until its backward pass.
    pending: Option<(usize, Option<Loss>)>,
    /// Above 0 once a window that nobody judged was not finite. No weight changes after that.
    unseen_faults: Number,
    before_window: Backup,
    before_evaluation: Backup,
    training_sums: Tally,
    evaluation_sums: Tally,
}

/// [`Snapshot::extra`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Extra {
    /// Of the file that holds the tensors which the snapshot leaves out.
    model_file_sha256: Option<String>,
    /// For each optimizer, under `16-mixed`.
    loss_scalers: Vec<Scaler>,
}

impl TorchEngine {
    /// Moves the model to `device`, loads the starting weights and sets up the optimizers. All
    /// mistakes in `[model]` and `[[optimizer]]` show here. It is not collective.
    pub fn new(model: Box<dyn Model>, config: &RunConfig, device: Device) -> Result<Self> {
        // Lets a machine without a GPU test the steps that do not wait for one.
        let pretends = std::env::var_os("ROUNDPEN_ASYNCHRONOUS").is_some_and(|value| value == "1");
        Self::build(model, config, device, device.is_cuda() || pretends).map_err(readable)
    }

    fn build(
        mut model: Box<dyn Model>,
        config: &RunConfig,
        device: Device,
        is_asynchronous: bool,
    ) -> Result<Self> {
        if let Some(names) = model.output_names() {
            for loss in config.optimizer.iter().map(|optimizer| optimizer.loss()) {
                let names = || names.iter().map(String::as_str);
                ensure!(names().any(|name| name == loss), no_such_loss(loss, names()));
            }
        }
        model.move_to(device)?;
        let mut all = model.weights();
        if config.trainer.channels_last {
            weights::put_channels_last(&mut all)?;
        }
        let plans = plan::plan(config, &mut all)?;
        let weights = Weights::new(all, &*model, &config.model)?;
        let place = Placement { device, is_asynchronous };
        let mut windows = Vec::new();
        for (own, groups) in config.optimizer.iter().zip(plans) {
            let optimizer = Optimizer::new(own.kind, groups, &weights.all)?;
            windows.push(Window::new(optimizer, own.loss(), config, place));
        }
        Ok(Self {
            runner: Runner::new(model, config.trainer.precision, place),
            weights,
            always_judges: config.trainer.on_non_finite == OnNonFinite::Skip
                || windows.iter().any(|window| window.scaler.is_some()),
            windows,
            group: None,
            place,
            shards: config.trainer.shard_optimizer,
            saves_trained_only: config.model.save_trained_only,
            keeps_outputs: true,
            pending: None,
            unseen_faults: Number::ZERO,
            before_window: Backup::default(),
            before_evaluation: Backup::default(),
            training_sums: Tally::default(),
            evaluation_sums: Tally::default(),
        })
    }

    /// Collective: gives every rank the main rank's weights, and has gradients reduced from now on.
    pub fn join(&mut self, group: Arc<Group>) -> Result<()> {
        attempt(|| {
            ensure!(self.group.is_none(), "the engine has joined its ranks already");
            self.weights.equalise(&group)?;
            for window in &mut self.windows {
                window.join(Arc::clone(&group))?;
                if self.shards {
                    window.optimizer.shard(group.rank(), group.count())?;
                }
            }
            self.group = Some(group);
            Ok(())
        })
    }

    /// Whether the outputs of a training batch stay readable until the next, as they do by default.
    /// If no hook reads them, letting them go before the backward pass lowers the peak of memory.
    pub fn keep_training_outputs(&mut self, keep: bool) {
        self.keeps_outputs = keep;
    }

    /// Batch norm over one value stores NaN in its statistics, and says nothing.
    fn check_statistics(&self) -> Result<()> {
        let has_nan = |tensor: &Tensor| -> Result<bool> {
            Ok(tensor.f_isnan()?.f_any()?.f_int64_value(&[])? != 0)
        };
        for (buffer, before) in self.weights.buffers().zip(self.before_window.tensors()) {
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

fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(readable)
}

impl Engine for TorchEngine {
    fn groups(&self) -> Vec<ParameterGroup> {
        let mut groups = Vec::new();
        for (optimizer, window) in self.windows.iter().enumerate() {
            for plan::PlannedGroup { name, settings, .. } in &window.optimizer.groups {
                let values = [("lr".into(), settings.lr), ("momentum".into(), settings.momentum)];
                groups.push(ParameterGroup {
                    name: name.clone(),
                    optimizer,
                    values: values.into(),
                });
            }
        }
        groups
    }

    fn identity(&self) -> BTreeMap<String, String> {
        let mut identity = self.runner.model.identity();
        identity.extend(self.weights.identity());
        for (n, Window { optimizer, .. }) in self.windows.iter().enumerate() {
            let (kind, count) = (optimizer.kind.name(), optimizer.parameters.len());
            identity.insert(format!("optimizer.{n}.kind"), kind.into());
            identity.insert(format!("optimizer.{n}.params"), format!("{count} tensors"));
        }
        identity
    }

    fn is_asynchronous(&self) -> bool {
        self.place.is_asynchronous
    }

    fn uploader(&self) -> Option<Uploader> {
        let device = self.place.queued()?;
        Some(Arc::new(move |batch| Ok(Box::new(attempt(|| upload(batch, device))?))))
    }

    fn forward(&mut self, turn: Turn, batch: Staged) -> Result<()> {
        attempt(|| {
            if !self.windows.iter().any(Window::is_open) {
                self.before_window.save(&self.weights)?;
            }
            self.windows[turn.optimizer].open();
            self.pending = Some((turn.optimizer, None));
            let rows = batch.batch.rows;
            let Some(weight) = self.runner.run(batch, Mode::Training, turn.seed)? else {
                return Ok(());
            };
            let own = &self.windows[turn.optimizer].loss;
            // Another optimizer's loss is counted in that one's own pass.
            let is_foreign =
                |name: &str| name != own && self.windows.iter().any(|w| w.loss == name);
            self.runner.count(&mut self.training_sums, &weight, is_foreign)?;
            let loss = self.runner.loss(own, weight)?;
            let may_normalise_one = rows == 1
                && !self.runner.model.checks_batch_norm()
                && self.weights.buffers().next().is_some();
            if may_normalise_one && loss.value.read()?.is_finite() {
                self.check_statistics()?;
            }
            self.pending = Some((turn.optimizer, Some(loss)));
            Ok(())
        })
    }

    fn backward(&mut self, rider: Option<&Rider>) -> Result<()> {
        let (optimizer, loss) = self.pending.take().context("no forward pass came before")?;
        if !self.keeps_outputs {
            self.runner.outputs = NamedTensors::default();
        }
        attempt(|| self.windows[optimizer].accumulate(loss, rider))
    }

    fn reduce(&mut self, optimizer: usize, rider: Option<&Rider>) -> Result<Rider> {
        attempt(|| self.windows[optimizer].reduce(rider))
    }

    fn health(&mut self, optimizer: usize, wait: bool) -> Result<Health> {
        attempt(|| {
            let window = &mut self.windows[optimizer];
            if self.place.is_asynchronous && !wait && !self.always_judges {
                self.unseen_faults = self.unseen_faults.plus(&window.faults()?)?;
                return Ok(Health::Sound);
            }
            self.unseen_faults = Number::Known(self.unseen_faults.read()?);
            if self.unseen_faults.is(0.0) { window.judge() } else { Ok(Health::NonFinite) }
        })
    }

    fn update(&mut self, optimizer: usize, groups: &[ParameterGroup]) -> Result<()> {
        attempt(|| {
            let window = &mut self.windows[optimizer];
            let current = groups.iter().filter(|group| group.optimizer == optimizer);
            for (own, ParameterGroup { values, .. }) in
                window.optimizer.groups.iter_mut().zip(current)
            {
                let settings = &mut own.settings;
                settings.lr = values.get("lr").copied().unwrap_or(settings.lr);
                settings.momentum = values.get("momentum").copied().unwrap_or(settings.momentum);
            }
            window.apply(&self.unseen_faults)?;
            if let Some(group) = &self.group {
                window.optimizer.share_parameters(group)?;
            }
            self.weights.equalise_buffers(self.group.as_deref())
        })
    }

    fn discard(&mut self, optimizer: usize) -> Result<()> {
        attempt(|| {
            // The buffers were equal on all ranks when the window began.
            if self.windows[optimizer].is_open() {
                self.before_window.restore(&self.weights)?;
            }
            self.windows[optimizer].clear()
        })
    }

    fn take_training_sums(&mut self) -> Result<Sums> {
        attempt(|| self.training_sums.take())
    }

    fn begin_evaluation(&mut self) -> Result<()> {
        attempt(|| {
            self.before_evaluation.save(&self.weights)?;
            self.weights.equalise_buffers(self.group.as_deref())
        })
    }

    fn evaluate(&mut self, seed: u64, batch: Staged) -> Result<()> {
        attempt(|| match self.runner.run(batch, Mode::Evaluation, seed)? {
            Some(weight) => self.runner.count(&mut self.evaluation_sums, &weight, |_| false),
            None => Ok(()),
        })
    }

    fn take_evaluation_sums(&mut self) -> Result<Sums> {
        attempt(|| self.evaluation_sums.take())
    }

    fn end_evaluation(&mut self) -> Result<()> {
        attempt(|| self.before_evaluation.restore(&self.weights))
    }

    fn snapshot(&mut self, capture: Capture) -> Result<Option<Snapshot>> {
        attempt(|| {
            let is_sound = self.unseen_faults.read()? == 0.0;
            ensure!(is_sound, "a loss or a gradient was not finite since the last logged step");
            if capture == Capture::Copy {
                self.weights.make_room_for_a_copy();
            }
            let (group, mut optimizer) = (self.group.as_deref(), Vec::new());
            self.windows
                .iter()
                .try_for_each(|window| window.optimizer.save(group, capture, &mut optimizer))?;
            if group.is_some_and(|group| group.rank() != 0) {
                return Ok(None);
            }
            let extra = serde_json::to_value(Extra {
                model_file_sha256: self.weights.file_hash.clone(),
                loss_scalers: self.windows.iter().filter_map(|w| w.scaler.clone()).collect(),
            })?;
            Ok(Some(Snapshot { weights: self.weights.for_checkpoint(capture)?, optimizer, extra }))
        })
    }

    fn snapshot_weights(&self) -> Result<NamedArrays> {
        attempt(|| self.weights.for_checkpoint(Capture::Copy))
    }

    fn restore(&mut self, Snapshot { weights, optimizer, extra }: Snapshot) -> Result<()> {
        attempt(|| {
            let extra: Extra = serde_json::from_value::<Option<_>>(extra)?.unwrap_or_default();
            if let (Some(old), Some(new)) = (&extra.model_file_sha256, &self.weights.file_hash) {
                ensure!(
                    old == new,
                    "the checkpoint leaves its frozen tensors to a model file with SHA-256 {old}, \
                     but model.file has {new}; use the file that the run started with"
                );
            }
            self.weights.restore(weights)?;
            let scalers = self.windows.iter_mut().filter_map(|window| window.scaler.as_mut());
            scalers.zip(extra.loss_scalers).for_each(|(own, saved)| *own = saved);
            if !optimizer.is_empty() {
                let mut saved: HashMap<_, _> = optimizer.into_iter().collect();
                self.windows
                    .iter_mut()
                    .try_for_each(|window| window.optimizer.restore(&mut saved))?;
                if let Some(name) = saved.keys().min() {
                    bail!("the checkpoint's optimizer state has {name}, which this run cannot use");
                }
            }
            Ok(())
        })
    }

    fn final_weights(&self) -> Result<NamedArrays> {
        attempt(|| self.weights.state_dict(self.saves_trained_only))
    }

    fn device_metrics(&self) -> Metrics {
        let mut metrics = Metrics::new();
        if let Device::Cuda(gpu) = self.place.device
            && let Ok((free, total)) = crate::cuda::memory(gpu)
        {
            metrics.insert("gpu_memory_mib".into(), (total - free) as f64 / MIB);
        }
        if self.shards {
            let bytes: usize = self.windows.iter().map(|w| w.optimizer.state_size()).sum();
            metrics.insert("optimizer_state_mib".into(), bytes as f64 / MIB);
        }
        if let Some(scaler) = self.windows.iter().find_map(|window| window.scaler.as_ref()) {
            metrics.insert("loss_scale".into(), scaler.scale);
        }
        metrics
    }
}
