//! From a [`Setup`] to a session: ranks agree on the run, and its folder is made ready.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::report::Report;
use super::{Session, Setup, State, hooks, schedulers};
use crate::checkpoint::{self, Checkpoint, Writer};
use crate::config::{Flat, RunConfig, differences};
use crate::data::Sources;
use crate::engine::Engine;
use crate::folder::Summary;
use crate::profile::Profiler;
use crate::ranks::Ranks;
use crate::run::RunInfo;
use crate::tracking::{self, Tracking};
use crate::{logging, storage};

/// Collective: refuses ranks that differ in settings, model, data sizes or `more`, such as the
/// hashes of their plugins.
pub fn compare_ranks(
    ranks: &dyn Ranks,
    config: &RunConfig,
    engine: &dyn Engine,
    sources: &Sources,
    more: Flat,
) -> Result<()> {
    if ranks.count() == 1 {
        return Ok(());
    }
    let mut own = config.comparable()?;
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
    let all = ranks.all_gather(&serde_json::to_vec(&own)?)?;
    let all: Vec<Flat> =
        all.iter().map(|bytes| serde_json::from_slice(bytes)).collect::<Result<_, _>>()?;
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
        let Setup { config, out, engine, ranks, plugins, .. } = setup;
        let hooks = plugins.hooks.into_iter().map(hooks::Slot::new).collect::<Result<_>>()?;
        let schedulers =
            plugins.schedulers.into_iter().map(|s| schedulers::Slot::new(config, s)).collect();

        let is_main = ranks.rank() == 0;
        let proposal = if is_main {
            serde_json::to_vec(&identify(config, out.as_deref())?)?
        } else {
            Vec::new()
        };
        let run: RunInfo = serde_json::from_slice(&ranks.broadcast(proposal)?)?;
        let run = RunInfo { rank: ranks.rank(), ranks: ranks.count(), ..run };
        let checkpoint = Checkpoint::share(setup.checkpoint, ranks.as_ref())?;
        let saved = checkpoint
            .as_ref()
            .map(|checkpoint| &checkpoint.saved)
            .filter(|saved| saved.run_id == run.id);

        let tracking = match out.as_ref().filter(|_| setup.tracks) {
            Some(out) => {
                logging::open_file(out)?;
                if is_main {
                    prepare_folder(out, config, checkpoint.as_ref())?;
                }
                let mark = saved.and_then(|saved| {
                    let own = saved.ranks.get(run.rank).map(|own| own.journal);
                    own.or(saved.ranks.first().map(|main| main.journal.by_step()))
                });
                Tracking::open(out, &run, plugins.trackers, mark.unwrap_or_default())?
            }
            None => {
                Tracking::detached(&run, plugins.trackers.into_iter().map(|t| t.name).collect())
            }
        };
        let trackers = tracking.handle();
        if let Some(progress) =
            checkpoint.as_ref().map(|checkpoint| checkpoint.saved.state.progress)
        {
            tracking.set_position(progress.step, progress.epoch);
        }
        if saved.map(|saved| &saved.settings) != Some(&config.comparable()?) {
            trackers.log_config(serde_json::from_value(serde_json::to_value(
                config.without_secrets()?,
            )?)?)?;
        }
        let profiled = out.as_deref().filter(|_| setup.profile);
        Ok(Self {
            config,
            state: State::new(engine.groups(), config.optimizer.len()),
            engine,
            sources: setup.sources,
            scorer: setup.scorer,
            hooks,
            schedulers,
            tracking: Some(tracking),
            trackers,
            writer: Writer::new(out.clone().unwrap_or_default(), config.checkpoint.keep),
            interrupt: setup.interrupt,
            profiler: profiled
                .map(|out| Profiler::new(out, run.rank))
                .transpose()?
                .unwrap_or_default(),
            said: Default::default(),
            report: Report::new(setup.watcher.filter(|_| is_main)),
            checkpoint,
            window: Default::default(),
            requests: Default::default(),
            interrupted: false,
            unsaved: true,
            reported: Default::default(),
            out,
            ranks,
        })
    }
}

/// The run in `out` keeps its id; any other gets a new one.
fn identify(config: &RunConfig, out: Option<&Path>) -> Result<RunInfo> {
    let id = match out.map(tracking::run_id).transpose()?.flatten() {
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
fn prepare_folder(out: &Path, config: &RunConfig, checkpoint: Option<&Checkpoint>) -> Result<()> {
    Summary::remove(out)?;
    checkpoint::set_aside_after(out, checkpoint.map(Checkpoint::step))?;
    for entry in fs::read_dir(out)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(storage::DRAFT_PREFIX) {
            fs::remove_file(entry.path()).ok();
        }
    }
    storage::replace(&out.join("run.toml"), config.without_secrets()?.to_string().as_bytes())
}
