//! Plays a made-up run to a hook, and notes what it does.

use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use roundpen_core::array::Array;
use roundpen_core::engine::{ParameterGroup, TensorKind, Tensors};
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::{Details, Event, EventKind, Hook, Response};
use roundpen_core::progress::Progress;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking::{Body, Sink, TrackerHandle};
use roundpen_sandbox::Plugin;
use tempfile::TempDir;

use super::samples::val_loss;
use super::subject::{Subject, run_folder, run_info};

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

pub struct HookRun {
    pub plugin: Plugin,
    pub reactions: Vec<Reaction>,
    /// Beside those that the run makes up.
    pub metrics: Metrics,
    /// In place of every loss, metric and element.
    pub poison: Option<f64>,
    hook: Box<dyn Hook>,
    out: TempDir,
    trackers: TrackerHandle,
    journal: Arc<Journal>,
    progress: Progress,
    /// The validation metrics, the one that the hook's config names included.
    monitored: Vec<String>,
}

impl HookRun {
    /// A hook that has not started. Without `is_active`, its tracker handle does nothing.
    pub fn new(subject: &Subject, rank: usize, is_active: bool) -> Result<Self> {
        let (plugin, out, journal) = (subject.plugin()?, run_folder()?, Arc::<Journal>::default());
        // The same id and folder each time, since runs are compared.
        let info = RunInfo { id: "0".repeat(32), ..run_info("runs/plugin-check".as_ref(), rank) };
        let names = ["csv", "tensorboard"].map(|name| (name.into(), is_active)).into();
        let sink = is_active.then(|| journal.clone() as Arc<dyn Sink>);
        let named = ["monitor", "metric"].map(|key| subject.config.config.get(key)?.as_str());
        let monitored = ["val/loss", "val/acc"].into_iter().chain(named.into_iter().flatten());
        Ok(Self {
            hook: plugin.hook(out.path())?,
            trackers: TrackerHandle::new(info, names, sink),
            monitored: monitored.map(String::from).collect(),
            reactions: Vec::new(),
            metrics: Metrics::new(),
            poison: None,
            progress: Progress::default(),
            plugin,
            out,
            journal,
        })
    }

    /// A run on the main rank, just after `fit-start`.
    pub fn started(subject: &Subject) -> Result<Self> {
        let mut run = Self::new(subject, 0, true)?;
        run.start()?;
        Ok(run)
    }

    pub fn start(&mut self) -> Result<()> {
        self.hook.start(self.trackers.run(), &self.trackers).context("starting")?;
        self.send(EventKind::FitStart, Details::default())
    }

    pub fn save(&mut self) -> Result<Vec<u8>> {
        self.hook.save().with_context(|| format!("saving at step {}", self.progress.step))
    }

    /// Goes on in a new instance, with the old one's state. What it does meanwhile is not noted.
    pub fn resume(&mut self) -> Result<()> {
        let (state, checkpoint, noted) = (self.save()?, self.checkpoint(), self.reactions.len());
        self.hook = self.plugin.hook(self.out.path())?;
        self.hook.start(self.trackers.run(), &self.trackers).context("starting again")?;
        self.hook.restore(&state)?;
        let details = Details { checkpoint: Some(&checkpoint), ..Details::default() };
        self.send(EventKind::CheckpointLoaded, details)?;
        self.send(EventKind::FitStart, Details::default())?;
        self.reactions.truncate(noted);
        Ok(())
    }

    /// A sanity pass, `epochs` of training, and the end.
    pub fn play(&mut self, epochs: u64) -> Result<()> {
        self.sanity()?;
        (0..epochs).try_for_each(|_| self.epoch(BATCHES))?;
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
        self.progress.batches.epoch = Default::default();
        self.send(EventKind::EpochStart, Details::default())?;
        (0..batches).try_for_each(|batch| self.batch(batch))?;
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

    /// Delivers one event, if the hook subscribes to it.
    pub fn send(&mut self, kind: EventKind, details: Details<'_>) -> Result<()> {
        if self.plugin.subscriptions().iter().all(|wanted| wanted.event != kind) {
            return Ok(());
        }
        self.journal.take();
        let values = [("lr".into(), 0.1), ("momentum".into(), 0.9)].into();
        let event = Event {
            kind,
            details,
            progress: &self.progress,
            metrics: &self.metrics,
            groups: &[ParameterGroup { name: "default".into(), optimizer: 0, values }],
            tensors: &Model { has_gradients: kind == EventKind::BeforeUpdate, poison: self.poison },
            trackers: &self.trackers,
        };
        let step = self.progress.step;
        let response = self.hook.on_event(&event);
        let response = response.with_context(|| format!("at {}, step {step}", kind.name()))?;
        self.metrics.extend(response.metrics.means().map(|(name, mean)| (name.to_owned(), mean)));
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
