//! From a [`Setup`] to a session: ranks agree on the run, and its folder is made ready.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::config::{Flat, PluginConfig, TestWeights, TrainingConfig, differences};
use roundpen_core::data::{Scorer, Sources};
use roundpen_core::engine::Engine;
use roundpen_core::plugin::{EventKind, Hook, Requests, Scheduler};
use roundpen_core::profile::Profiler;
use roundpen_core::ranks::Ranks;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking::{self, Summary, TrackerEntry, Tracking};
use roundpen_core::{logging, storage};

use crate::batches::Position;
use crate::checkpoint::{self, Checkpoint};
use crate::checkpointer::Checkpointer;
use crate::config::CheckpointConfig;
use crate::evaluator::Evaluator;
use crate::hooks::Hooks;
use crate::interruption::Fallback;
use crate::metric_log::{MetricLog, Watcher};
use crate::peers::{Peers, all_gather_json};
use crate::schedulers::Schedulers;
use crate::session::Session;
use crate::step_results::StepResults;
use crate::stop::StopPolicy;
use crate::training_data::TrainingData;

/// A run's plugins, loaded, each with its entry in the run file.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Plugins {
    pub schedulers: Vec<(PluginConfig, Box<dyn Scheduler>)>,
    pub hooks: Vec<(PluginConfig, Box<dyn Hook>)>,
    pub trackers: Vec<TrackerEntry>,
}

impl Plugins {
    /// Refuses hooks that do not fit the run.
    pub fn check(&self, config: &TrainingConfig, engine: &dyn Engine) -> Result<()> {
        let trainer = &config.trainer;
        let mut ranks_checkpoints = false;
        for (PluginConfig { name, grant, .. }, hook) in &self.hooks {
            let own = hook.subscriptions();
            ranks_checkpoints |= own.iter().any(|own| own.requests.contains(Requests::KEEP));
            if own.iter().any(|own| own.event == EventKind::BeforeUpdate) {
                ensure!(
                    engine.manual_optimization().is_none(),
                    "hook \"{name}\" subscribes to before-update, but this model makes its updates \
                     itself (automatic_optimization = False); remove the hook"
                );
                ensure!(
                    !(grant.tensors && trainer.is_sharded()),
                    "hook \"{name}\" is granted the gradients, which no rank holds whole with \
                     trainer.strategy = \"fsdp\"; remove grant.tensors. Their norm needs no grant"
                );
            }
        }
        ensure!(
            ranks_checkpoints || trainer.test_weights == TestWeights::Last,
            "trainer.test_weights = \"best\" needs a hook that ranks checkpoints; add [[hook]] with \
             use = \"best-checkpoint\""
        );
        Ok(())
    }
}

/// What a session is made from.
pub struct Setup<'a> {
    /// The settings.
    pub config: &'a TrainingConfig,
    /// When to save checkpoints, and how many to keep.
    pub checkpoint_config: &'a CheckpointConfig,
    /// This node's run folder, whose lock the main rank holds. Without one, nothing is written.
    pub out: Option<PathBuf>,
    /// The model and its optimizers.
    pub engine: &'a mut dyn Engine,
    /// The other ranks.
    pub ranks: Arc<dyn Ranks>,
    /// The data.
    pub sources: Sources,
    /// The metrics over whole sets, if there are any.
    pub scorer: Option<Box<dyn Scorer>>,
    /// The plugins.
    pub plugins: Plugins,
    /// On the main rank, the checkpoint to go on from.
    pub checkpoint: Option<Checkpoint>,
    /// Set, by a signal for instance, to make all ranks save and stop.
    pub interrupt: Arc<AtomicBool>,
    /// Shows progress.
    pub watcher: Option<Box<dyn Watcher>>,
    /// Whether to time each stage and plugin.
    pub profile: bool,
    /// Whether there is a journal. Without one, trackers can be named in calls but receive nothing.
    pub tracks: bool,
}

/// Collective: refuses ranks that differ in settings, model, data sizes or `more`, such as the
/// hashes of their plugins.
pub fn compare_ranks(
    ranks: &dyn Ranks,
    config: &TrainingConfig,
    engine: &dyn Engine,
    sources: &Sources,
    more: Flat,
) -> Result<()> {
    if ranks.count() == 1 {
        return Ok(());
    }
    let mut own = config.comparable.clone();
    own.retain(|key, _| {
        !["trainer.threads", "trainer.ranks", "data.num_workers"].contains(&key.as_str())
    });
    own.extend(more);
    own.extend(
        engine.identity().into_iter().map(|(key, value)| (format!("the model's {key}"), value)),
    );
    let val = sources.val.iter().enumerate().map(|(i, (_, set))| (format!("val.{i}"), set));
    let others = [("train", &sources.train), ("test", &sources.test)];
    for (name, set) in
        val.chain(others.iter().filter_map(|(name, set)| Some((name.to_string(), set.as_ref()?))))
    {
        own.extend(
            set.rows().map(|rows| (format!("the number of rows in data.{name}"), rows.to_string())),
        );
    }
    let all = all_gather_json(ranks, &own)?;
    for (rank, other) in all.iter().enumerate() {
        if let Some((key, main, other)) = differences(&all[0], other).first() {
            bail!(
                "rank {rank} differs from rank 0: {key} is {other} there and {main} on rank 0; give every node the same files and flags"
            );
        }
    }
    Ok(())
}

impl<'a> Session<'a> {
    /// Collective: agrees on the run's identity and checkpoint, and opens its journal.
    pub fn open(setup: Setup<'a>) -> Result<Self> {
        let Setup { config, out, engine, ranks, sources, plugins, .. } = setup;
        let (rank, is_main) = (ranks.rank(), ranks.rank() == 0);
        let start = setup.checkpoint.as_ref();
        let proposal = is_main.then(|| identify_run(config, out.as_deref(), start)).transpose()?;
        let run = serde_json::from_slice(&ranks.broadcast(serde_json::to_vec(&proposal)?)?)?;
        let run = RunInfo { rank, ranks: ranks.count(), ..run };
        let checkpoint = Checkpoint::share(setup.checkpoint, &*ranks)?;
        let profiled = out.as_deref().filter(|_| setup.profile);
        let profiler =
            profiled.map(|out| Profiler::new(out, rank)).transpose()?.unwrap_or_default();
        let hooks = Hooks::new(plugins.hooks, rank, profiler.clone())?;
        let tracked = out.as_deref().filter(|_| setup.tracks);
        let journal = open_journal(tracked, config, &run, plugins.trackers, checkpoint.as_ref())?;
        engine.listener().map_or(Ok(()), |listener| listener.attach(&journal.handle()))?;
        let (watcher, trainer) = (setup.watcher.filter(|_| is_main), &config.trainer);
        Ok(Self {
            config,
            peers: Peers::new(ranks.clone(), setup.interrupt, profiler.clone()),
            data: TrainingData {
                source: sources.train,
                is_checkpointed: out.is_some(),
                in_epoch: false,
                position: Position::Start,
                splits: Default::default(),
                empty_batches: Default::default(),
            },
            progress: Default::default(),
            accumulation: Default::default(),
            results: StepResults::new(trainer.on_non_finite),
            hooks,
            requests: Default::default(),
            schedulers: Schedulers::new(
                config,
                plugins.schedulers,
                &*engine,
                rank,
                profiler.clone(),
            ),
            frozen: Default::default(),
            log: MetricLog::new(journal, watcher, trainer.log_every_n_steps, profiler.clone()),
            evaluator: Evaluator::new(
                config,
                sources.val,
                sources.test,
                setup.scorer,
                profiler.clone(),
            ),
            checkpointer: Checkpointer::new(
                out,
                (ranks, trainer.is_sharded()),
                setup.checkpoint_config,
                checkpoint,
            ),
            fallback: Fallback::None,
            stop: StopPolicy::new(trainer),
            engine,
            profiler,
        })
    }
}

/// Starts the journal in `out` where the checkpoint left it, and logs the settings if they are new.
fn open_journal(
    out: Option<&Path>,
    config: &TrainingConfig,
    run: &RunInfo,
    trackers: Vec<TrackerEntry>,
    checkpoint: Option<&Checkpoint>,
) -> Result<Tracking> {
    let saved = checkpoint.map(|checkpoint| &checkpoint.saved);
    let of_this_run = saved.filter(|saved| saved.run_id == run.id);
    let journal = match out {
        Some(out) => {
            logging::open_file(out)?;
            if run.rank == 0 {
                prepare_folder(out, config, checkpoint)?;
            }
            let mark = of_this_run.and_then(|saved| {
                let own = saved.ranks.get(run.rank).map(|own| own.journal);
                own.or(saved.ranks.first().map(|main| main.journal.by_step()))
            });
            Tracking::open(out, run, trackers, mark.unwrap_or_default())?
        }
        None => Tracking::detached(run, trackers.into_iter().map(|t| t.name).collect()),
    };
    if let Some(progress) = saved.map(|saved| saved.state.progress) {
        journal.set_position(progress.step, progress.epoch);
    }
    if of_this_run.map(|saved| &saved.settings) != Some(&config.comparable) {
        let settings = serde_json::to_value(&config.public)?;
        journal.handle().log_config(serde_json::from_value(settings)?)?;
    }
    Ok(journal)
}

/// The run in `out` keeps its id, from its journal or else its own checkpoint; any other gets a new one.
fn identify_run(
    config: &TrainingConfig,
    out: Option<&Path>,
    start: Option<&Checkpoint>,
) -> Result<RunInfo> {
    let own = start.filter(|start| out.is_some_and(|out| checkpoint::contains(out, start)));
    let saved = own.map(|start| start.saved.run_id.clone());
    let id = match out.map(tracking::run_id).transpose()?.flatten().or(saved) {
        Some(id) => id,
        None => {
            let mut bytes = [0; 16];
            File::open("/dev/urandom")
                .and_then(|mut file| file.read_exact(&mut bytes))
                .context("/dev/urandom")?;
            format!("{:032x}", u128::from_le_bytes(bytes))
        }
    };
    let folder = out.unwrap_or(&config.out).into();
    Ok(RunInfo { id, name: config.name.clone(), folder, seed: config.seed, rank: 0, ranks: 1 })
}

/// Clears away what an earlier attempt left that no longer holds, and stores the settings.
fn prepare_folder(
    out: &Path,
    config: &TrainingConfig,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    Summary::remove(out)?;
    checkpoint::set_aside_after(out, checkpoint.map(Checkpoint::step))?;
    for entry in fs::read_dir(out)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(storage::TEMPORARY_PREFIX) {
            fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path())).ok();
        }
    }
    storage::replace(&out.join("run.toml"), config.public.to_string().as_bytes())
}
