//! Runs a whole session on fakes, on one thread for each rank.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use roundpen_core::config::{OptimizerConfig, PluginConfig, TrainingConfig, flatten};
use roundpen_core::data::{Contents, Dataset, Source, Sources};
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::{Event, EventKind, Hook, Requests, Response, Scheduler, Subscription};
use roundpen_core::ranks::Ranks;
use roundpen_core::tracking::{Body, Record, Summary};

use super::fakes::{FakeEngine, Halve, Numbers, ThreadRank, batch_of};
use crate::checkpoint::{self, Checkpoint};
use crate::{CheckpointConfig, Plugins, Session, Setup, check_resume};

/// What a test's hook answers to an event on a rank.
pub type Script = Arc<dyn Fn(&Event<'_>, usize) -> Response + Send + Sync>;

pub fn asking(requests: Requests, when: bool) -> Response {
    Response { requests: if when { requests } else { Requests::empty() }, ..Response::default() }
}

/// Whether this is `kind`, in the run's nth batch, from 1.
pub fn is_at(event: &Event<'_>, kind: EventKind, batch: u64) -> bool {
    event.kind == kind && event.progress.batches.total.ready == batch
}

/// The loop's tables of a run file, which has at most one scheduler.
fn parse(text: &str) -> Result<(TrainingConfig, CheckpointConfig, Option<PluginConfig>)> {
    let public: toml::Table = text.parse()?;
    let table = |key| public.get(key).cloned().unwrap_or_else(|| toml::Table::new().into());
    let data = table("data");
    let config = TrainingConfig {
        batch_size: data.get("batch_size").cloned().map_or(Ok(64), toml::Value::try_into)?,
        shuffle: data.get("shuffle") != Some(&false.into()),
        trainer: table("trainer").try_into()?,
        optimizer: vec![OptimizerConfig::default()],
        comparable: flatten(&public),
        public: public.clone(),
        ..TrainingConfig::default()
    };
    let scheduler = public.get("scheduler").cloned().map(toml::Value::try_into).transpose()?;
    let scheduler = scheduler.map(|entry| PluginConfig { name: "halve".into(), ..entry });
    Ok((config, table("checkpoint").try_into()?, scheduler))
}

#[derive(Clone)]
pub struct Rig {
    /// Lines of the run file. Every scheduler is a [`Halve`], with `config.patience`.
    pub settings: String,
    pub ranks: usize,
    pub train_rows: usize,
    /// In place of rows: each rank's stream, as the size of each batch.
    pub streams: Vec<Vec<usize>>,
    pub val_rows: Vec<usize>,
    pub scripted_losses: Vec<f64>,
    pub script: Option<Script>,
    /// The events that its hook subscribes to.
    pub subscribed: Vec<EventKind>,
    pub poisoned_row: Option<usize>,
    pub first_weighted_row: usize,
    /// The last rank gets a signal at its nth event.
    pub signal_at: Option<usize>,
    pub out: Option<PathBuf>,
    pub resume_from: Option<PathBuf>,
}

pub struct Outcome {
    pub summary: Summary,
    pub engine: FakeEngine,
    pub events: Vec<String>,
}

impl Outcome {
    pub fn rates(&self) -> Vec<f64> {
        self.engine.updates.iter().map(|(lr, _)| *lr).collect()
    }
}

impl Rig {
    pub fn new(settings: &str, ranks: usize, train_rows: usize) -> Self {
        Self {
            settings: settings.into(),
            ranks,
            train_rows,
            streams: vec![],
            val_rows: vec![],
            scripted_losses: vec![],
            script: None,
            subscribed: EventKind::ALL.into(),
            poisoned_row: None,
            first_weighted_row: 0,
            signal_at: None,
            out: None,
            resume_from: None,
        }
    }

    pub fn with_script(
        self,
        script: impl Fn(&Event<'_>, usize) -> Response + Send + Sync + 'static,
    ) -> Self {
        Self { script: Some(Arc::new(script)), ..self }
    }

    pub fn writing_to(&self, out: &Path) -> Self {
        Self { out: Some(out.into()), ..self.clone() }
    }

    /// Each rank's outcome. A folder that has a checkpoint is resumed.
    pub fn run(&self) -> Vec<Outcome> {
        std::thread::scope(|scope| {
            let start = |rank| scope.spawn(|| self.run_rank(Arc::new(rank)).unwrap());
            let threads: Vec<_> = ThreadRank::group(self.ranks).into_iter().map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// The main rank's outcome, once it is sure that all ranks agree with it.
    pub fn agreed(&self) -> Outcome {
        let mut outcomes = self.run();
        for other in &outcomes {
            let main = &outcomes[0];
            assert_eq!(other.summary.error, None);
            assert_eq!(
                (&other.events, &other.summary.metrics),
                (&main.events, &main.summary.metrics)
            );
            assert_eq!(
                (other.engine.weight, &other.engine.updates),
                (main.engine.weight, &main.engine.updates)
            );
        }
        outcomes.swap_remove(0)
    }

    pub fn run_rank(&self, ranks: Arc<dyn Ranks>) -> Result<Outcome> {
        let (config, checkpoint_config, schedulers) = parse(&self.settings)?;
        let mut engine = FakeEngine::default();
        (engine.ranks, engine.scripted) = (Some(ranks.clone()), self.scripted_losses.clone());
        (engine.poisoned_row, engine.first_weighted_row) =
            (self.poisoned_row, self.first_weighted_row);
        let (interrupt, events) = (Arc::new(AtomicBool::new(false)), Arc::default());
        let recorder = Recorder {
            rank: ranks.rank(),
            subscribed: self.subscribed.clone(),
            script: self.script.clone(),
            signal: self
                .signal_at
                .filter(|_| ranks.rank() + 1 == ranks.count())
                .map(|at| (at, interrupt.clone())),
            events: Arc::clone(&events),
        };
        let halve = |entry: &PluginConfig| {
            let patience = entry.config.get("patience").and_then(|value| value.as_u64());
            (entry.clone(), Box::new(Halve::new(patience.unwrap_or(0))) as Box<dyn Scheduler>)
        };
        let plugins = Plugins {
            schedulers: schedulers.iter().map(halve).collect(),
            hooks: vec![(PluginConfig::new("recorder"), Box::new(recorder))],
            ..Plugins::default()
        };
        let checkpoint = match (&self.resume_from, &self.out) {
            _ if ranks.rank() > 0 => None,
            (Some(path), _) => Some(Checkpoint::open(path)?),
            (None, Some(out)) => checkpoint::newest(out)?,
            (None, None) => None,
        };
        let sources = self.sources();
        if let Some(checkpoint) = &checkpoint {
            check_resume(checkpoint, &config, &engine, &sources)?;
        }
        let setup = Setup {
            config: &config,
            checkpoint_config: &checkpoint_config,
            out: self.out.clone(),
            engine: &mut engine,
            ranks,
            sources,
            scorer: None,
            plugins,
            checkpoint,
            interrupt,
            watcher: None,
            profile: false,
            tracks: true,
        };
        let summary = Session::open(setup)?.fit();
        let events = events.lock().unwrap().clone();
        // Lets go of the channels, as a process that exits closes its sockets.
        engine.ranks = None;
        Ok(Outcome { summary, engine, events })
    }

    fn sources(&self) -> Sources {
        let numbers =
            |rows| Box::new(Arc::new(Numbers(rows)) as Arc<dyn Dataset>) as Box<dyn Source>;
        let name = |set: usize| if set == 0 { String::new() } else { set.to_string() };
        Sources {
            train: Some(if self.streams.is_empty() {
                numbers(self.train_rows)
            } else {
                Box::new(Streams(self.streams.clone()))
            }),
            val: self
                .val_rows
                .iter()
                .enumerate()
                .map(|(set, &rows)| (name(set), numbers(rows)))
                .collect(),
            test: None,
        }
    }
}

struct Streams(Vec<Vec<usize>>);

impl Source for Streams {
    fn open(&mut self, _: u64, rank: usize, _: usize) -> Result<Contents> {
        let batches = self.0[rank].clone().into_iter().enumerate();
        Ok(Contents::Stream(Box::new(
            batches.map(|(first, rows)| Ok(batch_of(first..first + rows))),
        )))
    }

    fn rows(&self) -> Option<usize> {
        None
    }
}

/// Writes down each event in the words of the reference traces.
struct Recorder {
    rank: usize,
    subscribed: Vec<EventKind>,
    script: Option<Script>,
    signal: Option<(usize, Arc<AtomicBool>)>,
    events: Arc<Mutex<Vec<String>>>,
}

impl Hook for Recorder {
    fn subscriptions(&self) -> Vec<Subscription> {
        let requests = |event: EventKind| {
            if self.script.is_some() { event.allowed_requests() } else { Requests::empty() }
        };
        self.subscribed
            .iter()
            .map(|&event| Subscription { event, requests: requests(event) })
            .collect()
    }

    fn on_event(&mut self, event: &Event<'_>) -> Result<Response> {
        let (name, epoch, batch) =
            (event.kind.name(), event.progress.epoch, event.details.batch.unwrap_or(0));
        let mut events = self.events.lock().unwrap();
        events.push(match event.kind {
            EventKind::EpochStart | EventKind::EpochEnd => format!("{name} {epoch}"),
            EventKind::BatchStart | EventKind::BatchEnd => format!("{name} {epoch} {batch}"),
            EventKind::BeforeUpdate => format!(
                "optimizer-step {} lr={}",
                event.progress.step + 1,
                event.groups[0].values["lr"]
            ),
            EventKind::ValidationBatch => {
                format!("{name} {} {batch}", event.details.set.unwrap().0)
            }
            _ => name.into(),
        });
        if let Some((_, flag)) = self.signal.as_ref().filter(|(at, _)| *at == events.len()) {
            flag.store(true, Ordering::Relaxed);
        }
        Ok(self.script.as_ref().map(|script| script(event, self.rank)).unwrap_or_default())
    }
}

/// The journal's scalars by step, less the figures that differ from run to run.
pub fn scalars(out: &Path) -> Vec<(u64, Metrics)> {
    let journal = std::fs::read_to_string(out.join("journal.jsonl")).unwrap();
    let records = journal.lines().map(|line| serde_json::from_str::<Record>(line).unwrap());
    let scalars = records.filter_map(|record| match record.body {
        Body::Scalars { mut values } => {
            values.retain(|name, _| !name.starts_with("perf/"));
            (!values.is_empty()).then_some((record.step, values))
        }
        _ => None,
    });
    scalars.collect()
}

/// A run folder, in memory where that can be had: these tests would spend their time on `fsync`.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}
