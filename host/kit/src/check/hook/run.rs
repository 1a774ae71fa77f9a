//! Plays a made-up run to a hook, and records what it does.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use roundpen_core::engine::ParameterGroup;
use roundpen_core::folder::plugin_folder;
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::{Arrays, Details, Event, EventKind, Hook, Requests, Response};
use roundpen_core::progress::Progress;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking::{Body, Sink, TrackerHandle};
use roundpen_sandbox::Plugin;
use serde_json::Value;
use tempfile::TempDir;

use super::model::Model;
use crate::check::mock::MockServer;
use crate::check::output::Output;
use crate::check::run_id::RUN_ID;
use crate::check::samples::val_loss;
use crate::check::subject::{PLUGIN_NAME, Subject, run_folder};

pub const BATCHES: u64 = 3;
/// The epochs of a whole run.
pub const EPOCHS: u64 = 20;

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
struct HostState {
    frozen_groups: BTreeSet<String>,
    /// What it has added to its sums since they were last taken.
    addends: Arrays,
}

/// All that a resume restores.
pub struct Checkpoint {
    state: Vec<u8>,
    progress: Progress,
    metrics: Metrics,
    host_state: HostState,
    /// How many reactions there had been.
    reactions: usize,
}

pub struct HookRun<'a> {
    pub plugin: Plugin,
    pub reactions: Vec<Reaction>,
    /// The metrics that the hook sees. A rule may add some to those that the run makes up.
    pub metrics: Metrics,
    /// If set, replaces every made-up loss, metric and tensor element.
    pub forced_value: Option<f64>,
    server: Option<&'a MockServer>,
    hook: Box<dyn Hook>,
    out: TempDir,
    trackers: TrackerHandle,
    journal: Arc<RecordingSink>,
    progress: Progress,
    /// The validation metrics, the one that the hook's config names included.
    monitored: Vec<String>,
    groups: Vec<ParameterGroup>,
    host_state: HostState,
}

impl<'a> HookRun<'a> {
    /// A hook that has not started. Without `is_active`, its tracker handle does nothing.
    pub fn new(subject: &'a Subject, rank: usize, is_active: bool) -> Result<Self> {
        let (plugin, out, journal) =
            (subject.plugin()?, run_folder()?, Arc::<RecordingSink>::default());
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
            host_state: HostState::default(),
            reactions: Vec::new(),
            metrics: Metrics::new(),
            forced_value: None,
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
        let (host_state, reactions) = (self.host_state.clone(), self.reactions.len());
        Ok(Checkpoint { state, progress, metrics, host_state, reactions })
    }

    /// Saves, and continues in a new instance. Reactions to the resume's own events are not
    /// recorded.
    pub fn resume(&mut self) -> Result<()> {
        let checkpoint = self.save()?;
        self.resume_from(checkpoint)
    }

    /// Like [`HookRun::resume`], for a run that was killed some time after `checkpoint`.
    pub fn resume_from(&mut self, checkpoint: Checkpoint) -> Result<()> {
        (self.progress, self.metrics) = (checkpoint.progress, checkpoint.metrics);
        self.host_state = checkpoint.host_state;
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
        let folder = plugin_folder(self.out.path(), PLUGIN_NAME, self.trackers.run().rank);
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

    /// The requests that the hook has declared for an event; `None` if it does not subscribe to it.
    pub fn declared_requests(&self, kind: EventKind) -> Option<Requests> {
        let subscription = self.plugin.subscriptions().iter().find(|wanted| wanted.event == kind);
        subscription.map(|subscription| subscription.requests)
    }

    /// Delivers one event, if the hook subscribes to it.
    pub fn send(&mut self, kind: EventKind, details: Details<'_>) -> Result<()> {
        let Some(declared) = self.declared_requests(kind) else { return Ok(()) };
        let sums =
            declared.contains(Requests::SUM).then(|| std::mem::take(&mut self.host_state.addends));
        let frozen_groups = Some(&self.host_state.frozen_groups);
        self.journal.take();
        let event = Event {
            kind,
            details: Details { sums: sums.as_ref(), frozen_groups, ..details },
            progress: &self.progress,
            metrics: &self.metrics,
            groups: &self.groups,
            tensors: &Model {
                has_gradients: kind == EventKind::BeforeUpdate,
                forced_value: self.forced_value,
            },
            trackers: &self.trackers,
        };
        let step = self.progress.step;
        let response = self.hook.on_event(&event);
        let response = response.with_context(|| format!("at {}, step {step}", kind.name()))?;
        self.metrics.extend(response.metrics.means().map(|(name, mean)| (name.to_owned(), mean)));
        self.host_state.addends.merge(&response.addends)?;
        for (group, &is_frozen) in &response.frozen {
            self.host_state.frozen_groups.retain(|frozen| frozen != group);
            self.host_state.frozen_groups.extend(is_frozen.then(|| group.clone()));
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
        self.metrics.insert(name.into(), self.forced_value.unwrap_or(value));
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
struct RecordingSink(Mutex<Vec<Body>>);

impl RecordingSink {
    fn take(&self) -> Vec<Body> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Sink for RecordingSink {
    fn append(&self, body: Body, _: Option<&str>) -> Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(body);
        Ok(())
    }

    fn store(&self, file_name: &str, content: &mut dyn Read) -> Result<(String, u64)> {
        Ok((file_name.into(), io::copy(content, &mut io::sink())?))
    }
}

pub fn whole_run(subject: &Subject, rank: usize, is_active: bool) -> Result<HookRun<'_>> {
    let mut run = HookRun::new(subject, rank, is_active)?;
    run.start()?;
    run.play(EPOCHS)?;
    Ok(run)
}
