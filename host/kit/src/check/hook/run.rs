//! Plays a made-up run to a hook, and notes what it does.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use roundpen_core::array::Array;
use roundpen_core::engine::{ParameterGroup, TensorKind, Tensors};
use roundpen_core::folder::plugin_folder;
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::{Arrays, Details, Event, EventKind, Hook, Requests, Response};
use roundpen_core::progress::Progress;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking::{Body, Sink, TrackerHandle};
use roundpen_sandbox::Plugin;
use serde_json::Value;
use tempfile::TempDir;

use crate::check::mock::MockServer;
use crate::check::output::Output;
use crate::check::samples::val_loss;
use crate::check::subject::{RUN_ID, Subject, run_folder};

pub const BATCHES: u64 = 3;

/// What a hook did at one event.
#[derive(Debug)]
pub struct Reaction {
    pub event: EventKind,
    pub step: u64,
    pub response: Response,
    /// What it logged to trackers.
    pub records: Vec<Body>,
}

/// What the host keeps for a hook.
#[derive(Clone, Default)]
struct Held {
    frozen_groups: BTreeSet<String>,
    /// What it has added to its sums since they were last taken.
    addends: Arrays,
}

/// What a resume takes up.
pub struct Checkpoint {
    state: Vec<u8>,
    progress: Progress,
    metrics: Metrics,
    held: Held,
    /// How many reactions there had been.
    reactions: usize,
}

pub struct HookRun<'a> {
    pub plugin: Plugin,
    pub reactions: Vec<Reaction>,
    /// Beside those that the run makes up.
    pub metrics: Metrics,
    /// In place of every loss, metric and element.
    pub poison: Option<f64>,
    server: Option<&'a MockServer>,
    hook: Box<dyn Hook>,
    out: TempDir,
    trackers: TrackerHandle,
    journal: Arc<Journal>,
    progress: Progress,
    /// The validation metrics, the one that the hook's config names included.
    monitored: Vec<String>,
    groups: Vec<ParameterGroup>,
    held: Held,
}

impl<'a> HookRun<'a> {
    /// A hook that has not started. Without `is_active`, its tracker handle does nothing.
    pub fn new(subject: &'a Subject, rank: usize, is_active: bool) -> Result<Self> {
        let (plugin, out, journal) = (subject.plugin()?, run_folder()?, Arc::<Journal>::default());
        // The same id each time, since runs are compared.
        let mut info = RunInfo { id: RUN_ID.into(), ..subject.run_info(rank) };
        if subject.config.grant.checkpoints {
            info.folder = out.path().into();
        }
        let server = subject.server.as_ref();
        if let Some(server) = server {
            server.begin_run();
            server.set_rank(rank);
        }
        let names = ["csv", "tensorboard"].map(|name| (name.into(), is_active)).into();
        let sink = is_active.then(|| journal.clone() as Arc<dyn Sink>);
        let monitored = ["val/loss", "val/acc"].into_iter().chain(subject.named_metrics());
        Ok(Self {
            hook: plugin.hook(out.path())?,
            trackers: TrackerHandle::new(info, names, sink),
            monitored: monitored.map(String::from).collect(),
            groups: parameter_groups(subject),
            held: Held::default(),
            reactions: Vec::new(),
            metrics: Metrics::new(),
            poison: None,
            progress: Progress::default(),
            plugin,
            server,
            out,
            journal,
        })
    }

    /// A run on the main rank, just after `fit-start`.
    pub fn started(subject: &'a Subject) -> Result<Self> {
        let mut run = Self::new(subject, 0, true)?;
        run.start()?;
        Ok(run)
    }

    pub fn start(&mut self) -> Result<()> {
        self.hook.start(self.trackers.run(), &self.trackers).context("starting")?;
        self.send(EventKind::FitStart, Details::default())
    }

    pub fn save(&mut self) -> Result<Checkpoint> {
        let (progress, metrics) = (self.progress, self.metrics.clone());
        let state =
            self.hook.save().with_context(|| format!("saving at step {}", progress.step))?;
        // Where the hook may read checkpoints, its run folder is the real one.
        if self.trackers.run().folder == self.out.path() {
            let folder = self.out.path().join("checkpoints").join(self.checkpoint());
            fs::create_dir_all(&folder)?;
            fs::write(folder.join("model.safetensors"), b"\x02\0\0\0\0\0\0\0{}")?;
        }
        let (held, reactions) = (self.held.clone(), self.reactions.len());
        Ok(Checkpoint { state, progress, metrics, held, reactions })
    }

    /// Goes on in a new instance, with the old one's state. What it does meanwhile is not noted.
    pub fn resume(&mut self) -> Result<()> {
        let checkpoint = self.save()?;
        self.resume_from(checkpoint)
    }

    /// Like [`HookRun::resume`], for a run that was killed some time after `checkpoint`.
    pub fn resume_from(&mut self, checkpoint: Checkpoint) -> Result<()> {
        (self.progress, self.metrics) = (checkpoint.progress, checkpoint.metrics);
        self.held = checkpoint.held;
        self.hook = self.plugin.hook(self.out.path())?;
        self.hook.start(self.trackers.run(), &self.trackers).context("starting again")?;
        self.hook.restore(&checkpoint.state)?;
        let name = self.checkpoint();
        let details = Details { checkpoint: Some(&name), ..Details::default() };
        self.send(EventKind::CheckpointLoaded, details)?;
        self.send(EventKind::FitStart, Details::default())?;
        self.reactions.truncate(checkpoint.reactions);
        Ok(())
    }

    /// What it has written and sent.
    pub fn output(&self) -> Result<Output> {
        let folder = plugin_folder(self.out.path(), "checked", self.trackers.run().rank);
        Output::read(&folder, self.server)
    }

    /// A sanity pass, `epochs` of training, and the end.
    pub fn play(&mut self, epochs: u64) -> Result<()> {
        self.sanity()?;
        self.epochs(epochs)?;
        self.end()
    }

    pub fn sanity(&mut self) -> Result<()> {
        let details = Details { sanity: true, ..Details::default() };
        self.send(EventKind::SanityStart, details)?;
        self.validate(details)?;
        self.send(EventKind::SanityEnd, details)
    }

    /// Trains, validates and saves a checkpoint.
    pub fn epoch(&mut self, batches: u64) -> Result<()> {
        self.begin_epoch()?;
        (0..batches).try_for_each(|batch| self.batch(batch))?;
        self.end_epoch()
    }

    pub fn epochs(&mut self, count: u64) -> Result<()> {
        (0..count).try_for_each(|_| self.epoch(BATCHES))
    }

    pub fn begin_epoch(&mut self) -> Result<()> {
        self.progress.batches.epoch = Default::default();
        self.send(EventKind::EpochStart, Details::default())
    }

    pub fn end_epoch(&mut self) -> Result<()> {
        let checkpoint = self.checkpoint();
        let details = Details { checkpoint: Some(&checkpoint), ..Details::default() };
        self.validate(details)?;
        self.set("train/loss_epoch", 1.0 / (1 + self.progress.epoch) as f64);
        self.send(EventKind::EpochEnd, details)?;
        self.progress.epoch += 1;
        self.save()?;
        self.send(EventKind::CheckpointSaved, details)
    }

    pub fn batch(&mut self, batch: u64) -> Result<()> {
        let details = Details { batch: Some(batch), ..Details::default() };
        self.progress.batches.reach(|stages| &mut stages.ready);
        self.send(EventKind::BatchStart, details)?;
        self.progress.batches.reach(|stages| &mut stages.started);
        // One step in thirty has a spike.
        let step = self.progress.step;
        let loss = if step % 30 == 29 { 50.0 } else { 1.0 + 0.1 * (step as f64).sin() };
        self.set("train/loss", loss);
        self.set("train/acc", 0.5);
        self.metrics.insert("lr".into(), 0.1);
        self.send(EventKind::BeforeUpdate, Details { optimizer: Some((0, "")), ..details })?;
        self.progress.step += 1;
        self.progress.batches.reach(|stages| &mut stages.processed);
        self.send(EventKind::BatchEnd, details)?;
        self.progress.batches.reach(|stages| &mut stages.completed);
        Ok(())
    }

    /// `fit-end`, then the test set.
    pub fn end(&mut self) -> Result<()> {
        self.send(EventKind::FitEnd, Details::default())?;
        self.send(EventKind::TestStart, Details::default())?;
        let details = Details { batch: Some(0), set: Some((0, "")), ..Details::default() };
        self.send(EventKind::TestBatch, details)?;
        self.set("test/loss", 0.25);
        self.send(EventKind::TestEnd, Details::default())
    }

    pub fn fail(&mut self) -> Result<()> {
        let details = Details { error: Some("out of memory"), ..Details::default() };
        self.send(EventKind::Failure, details)
    }

    /// Delivers one event, if the hook subscribes to it.
    pub fn send(&mut self, kind: EventKind, details: Details<'_>) -> Result<()> {
        let wanted = self.plugin.subscriptions().iter().find(|wanted| wanted.event == kind);
        let Some(declared) = wanted.map(|wanted| wanted.requests) else { return Ok(()) };
        let sums = declared.contains(Requests::SUM).then(|| std::mem::take(&mut self.held.addends));
        let frozen_groups = Some(&self.held.frozen_groups);
        self.journal.take();
        let event = Event {
            kind,
            details: Details { sums: sums.as_ref(), frozen_groups, ..details },
            progress: &self.progress,
            metrics: &self.metrics,
            groups: &self.groups,
            tensors: &Model { has_gradients: kind == EventKind::BeforeUpdate, poison: self.poison },
            trackers: &self.trackers,
        };
        let step = self.progress.step;
        let response = self.hook.on_event(&event);
        let response = response.with_context(|| format!("at {}, step {step}", kind.name()))?;
        self.metrics.extend(response.metrics.means().map(|(name, mean)| (name.to_owned(), mean)));
        self.held.addends.merge(&response.addends)?;
        for (group, &is_frozen) in &response.frozen {
            self.held.frozen_groups.retain(|own| own != group);
            self.held.frozen_groups.extend(is_frozen.then(|| group.clone()));
        }
        self.reactions.push(Reaction { event: kind, step, response, records: self.journal.take() });
        Ok(())
    }

    fn validate(&mut self, details: Details<'_>) -> Result<()> {
        let before_end = Details { checkpoint: None, ..details };
        self.send(EventKind::ValidationStart, before_end)?;
        let in_set = Details { batch: Some(0), set: Some((0, "")), ..before_end };
        self.send(EventKind::ValidationBatch, in_set)?;
        if !details.sanity {
            for name in self.monitored.clone() {
                self.set(&name, val_loss(self.progress.validations));
            }
            self.progress.validations += 1;
        }
        self.send(EventKind::ValidationEnd, details)
    }

    fn set(&mut self, name: &str, value: f64) {
        self.metrics.insert(name.into(), self.poison.unwrap_or(value));
    }

    fn checkpoint(&self) -> String {
        format!("step-{:08}", self.progress.step)
    }
}

/// The default group, and any that the hook's config may be naming: the keys of its tables, and the
/// texts under a key such as `group`.
fn parameter_groups(subject: &Subject) -> Vec<ParameterGroup> {
    let mut names = vec!["default"];
    for (key, value) in &subject.config.config {
        match value {
            Value::Object(table) => names.extend(table.keys().map(String::as_str)),
            _ if !key.contains("group") => {}
            Value::Array(items) => names.extend(items.iter().filter_map(Value::as_str)),
            other => names.extend(other.as_str()),
        }
    }
    let mut seen = BTreeSet::new();
    names.retain(|name| seen.insert(*name));
    let values = [("lr", 0.1), ("momentum", 0.9), ("weight_decay", 0.01)];
    let values = values.map(|(key, value)| (key.into(), value));
    let group = |name: &str| ParameterGroup {
        name: name.into(),
        optimizer: 0,
        values: values.clone().into(),
    };
    names.into_iter().map(group).collect()
}

#[derive(Default)]
struct Journal(Mutex<Vec<Body>>);

impl Journal {
    fn take(&self) -> Vec<Body> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Sink for Journal {
    fn append(&self, body: Body, _: Option<&str>) -> Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(body);
        Ok(())
    }

    fn store(&self, file_name: &str, content: &mut dyn Read) -> Result<(String, u64)> {
        Ok((file_name.into(), io::copy(content, &mut io::sink())?))
    }
}

/// A linear classifier of four images.
struct Model {
    has_gradients: bool,
    poison: Option<f64>,
}

impl Tensors for Model {
    fn list(&self, kind: TensorKind) -> Vec<(String, Vec<usize>)> {
        match kind {
            TensorKind::Input => vec![("x".into(), vec![4, 1, 8, 8]), ("y".into(), vec![4])],
            TensorKind::Output => vec![("logits".into(), vec![4, 3])],
            TensorKind::Gradient if !self.has_gradients => Vec::new(),
            _ => vec![("head.weight".into(), vec![3, 64]), ("head.bias".into(), vec![3])],
        }
    }

    fn read(&self, kind: TensorKind, name: &str) -> Result<Array> {
        let known = self.list(kind);
        let Some((_, shape)) = known.iter().find(|(own, _)| own == name) else {
            let names: Vec<&str> = known.iter().map(|(name, _)| name.as_str()).collect();
            bail!("no tensor \"{name}\"; the check's model has {}", names.join(", "));
        };
        if name == "y" {
            return Array::from_i64(shape.clone(), &[0, 1, 2, 0]);
        }
        let value = |index| self.poison.unwrap_or((index as f64).sin()) as f32;
        let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(value).collect();
        Array::from_f32(shape.clone(), &values)
    }

    fn gradient_norm(&self) -> Result<Option<f64>> {
        Ok(self.has_gradients.then(|| self.poison.map_or(1.0, f64::abs)))
    }
}
