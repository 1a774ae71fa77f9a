//! What `train`, `eval` and `predict` share: check everything, then launch the ranks or be one.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use roundpen_core::checkpoint::{self, Checkpoint};
use roundpen_core::config::{DataConfig, Override, RunConfig};
use roundpen_core::data::{Scorer, Source, Sources};
use roundpen_core::engine::Engine;
use roundpen_core::folder::{self, FolderLock};
use roundpen_core::run::Status;
use roundpen_core::session::{self, Session, Setup};
use roundpen_core::{logging, storage};
use roundpen_data::Sets;
use roundpen_torch::{Hardware, TorchEngine};

use crate::command::{FAILED, exit_status};
use crate::launch::{self, Cluster, ClusterFlags, Member, Role};
use crate::plugins::Loaded;
use crate::start::{self, Resume};
use crate::world::World;
use crate::{progress, signals};

/// The flags of every command that reads a run file.
#[derive(clap::Args)]
pub(crate) struct RunFlags {
    /// The run file
    #[arg(value_name = "RUN.toml")]
    file: PathBuf,
    /// Change a key of the run file: `trainer.max_steps=100`, `optimizer.lr=3e-4`
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Override>,
    /// Ranks on all nodes together, in place of the run file's `trainer.ranks`
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ranks: Option<u16>,
    #[command(flatten)]
    cluster: ClusterFlags,
}

impl RunFlags {
    pub fn load(&self, out: Option<&Path>) -> Result<RunConfig> {
        let mut config = RunConfig::load(&self.file, &self.set)?;
        config.trainer.ranks = self.ranks.map(usize::from).or(config.trainer.ranks);
        if let Some(out) = out {
            config.out = std::path::absolute(out).context("--out")?;
        }
        Ok(config)
    }
}

/// Where a job's weights come from.
pub(crate) enum Weights {
    /// It trains them, from the start or from a checkpoint.
    Trained(Resume),
    /// It only runs those at this path.
    Loaded(PathBuf),
}

/// Where a job writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Folder {
    /// In the run folder.
    Own,
    /// In a temporary folder, and without trackers.
    Scratch,
    /// Nowhere, and without plugins.
    None,
}

pub(crate) struct Job {
    pub config: RunConfig,
    pub cluster: ClusterFlags,
    pub weights: Weights,
    pub folder: Folder,
    pub open_data: fn(&DataConfig) -> Result<Sets>,
    pub max_restarts: u32,
    pub profile: bool,
}

/// All that a job reads, read and checked.
struct Prepared {
    engine: TorchEngine,
    sources: Sources,
    class_names: Option<Vec<String>>,
    scorer: Option<Box<dyn Scorer>>,
    plugins: Loaded,
    checkpoint: Option<Checkpoint>,
}

impl Job {
    pub fn new(config: RunConfig, flags: RunFlags, weights: Weights) -> Self {
        let (cluster, open_data) = (flags.cluster, roundpen_data::open);
        Self {
            config,
            cluster,
            weights,
            folder: Folder::None,
            open_data,
            max_restarts: 0,
            profile: false,
        }
    }

    /// Has every rank do `work` with its session; the flag tells the main rank. An error from here
    /// is bad input, and one from `work` a failure.
    pub fn run(
        mut self,
        work: impl FnOnce(Session<'_>, bool) -> Result<Status>,
    ) -> Result<ExitCode> {
        let member = Member::find(&self.cluster)?;
        if let Some(member) = &member {
            // Another launcher ends ranks with a signal when one refuses its input, so until they
            // have met, theirs keep the default.
            if member.is_ours {
                self.catch_signals()?;
            }
            logging::set_rank(member.rank, member.ranks);
            logging::set_quiet(member.is_checked());
            if let Weights::Trained(resume) = &mut self.weights {
                resume.after_restart(member, &self.config.out);
            }
        }
        if self.folder == Folder::None {
            self.config.hook.clear();
            self.config.tracker.clear();
        }
        let hardware = Hardware::choose(&self.config.trainer)?;
        let status = match launch::role(
            member,
            &self.cluster,
            self.max_restarts,
            &self.config.trainer,
            &hardware,
        )? {
            Role::Launcher(cluster) => self.launch(&cluster, &hardware)?,
            Role::Rank(member) => self.take_part(member, hardware, work)?,
        };
        Ok(status.into())
    }

    fn launch(&self, cluster: &Cluster, hardware: &Hardware) -> Result<u8> {
        hardware.check(&self.config.trainer, cluster.local_ranks)?;
        let is_main = cluster.node == 0;
        let held = self.inspect_folder(is_main)?;
        // The model and the data go before the ranks load their own.
        drop(self.prepare(tch::Device::Cpu, is_main)?);
        let port = cluster.listen()?;
        self.catch_signals()?;
        let lock = self.claim_folder(is_main, held)?;
        Ok(cluster.run(port, lock.as_ref().map(|lock| (&self.config, lock)), self.max_restarts))
    }

    fn take_part(
        &self,
        member: Member,
        hardware: Hardware,
        work: impl FnOnce(Session<'_>, bool) -> Result<Status>,
    ) -> Result<u8> {
        let (config, is_main) = (&self.config, member.rank == 0);
        let owns_folder = is_main && !member.is_ours;
        let held = self.inspect_folder(owns_folder)?;
        let device = hardware.claim(&config.trainer, member.local_rank, member.local_ranks)?;
        let mut prepared = self.prepare(device, is_main)?;
        let scratch = (self.folder == Folder::Scratch).then(tempfile::tempdir).transpose()?;
        let out = scratch.as_ref().map(|folder| folder.path().to_owned());
        let out = out.or((self.folder == Folder::Own).then(|| config.out.clone()));
        let plugins = prepared.plugins.instantiate(config, out.as_deref())?;
        logging::set_quiet(false);

        let Some(world) = or_failed(World::join(&member, hardware, device, &config.trainer)) else {
            return Ok(FAILED);
        };
        self.catch_signals()?;
        let (engine, sources) = (&mut prepared.engine, &prepared.sources);
        world.compare(config, engine, sources, &prepared.plugins)?;
        let _lock = self.claim_folder(owns_folder, held)?;

        let status = world.attend(engine).and_then(|()| {
            world.announce(config);
            if let (true, Some(out), Some(names)) = (is_main, &out, &prepared.class_names) {
                storage::replace(&out.join("classes.json"), &serde_json::to_vec(names)?)?;
            }
            let setup = Setup {
                config,
                out,
                engine: &mut prepared.engine,
                ranks: world.ranks(),
                sources: prepared.sources,
                scorer: prepared.scorer,
                plugins,
                checkpoint: prepared.checkpoint,
                interrupt: signals::interrupt(),
                watcher: Some(progress::watcher()),
                profile: self.profile,
                tracks: self.folder == Folder::Own,
            };
            work(Session::open(setup)?, is_main)
        });
        Ok(or_failed(status.map_err(|error| world.blame(error))).map_or(FAILED, exit_status))
    }

    /// Refuses a run folder that is in use or used, and changes nothing.
    fn inspect_folder(&self, is_owner: bool) -> Result<Option<FolderLock>> {
        if !is_owner || self.folder != Folder::Own {
            return Ok(None);
        }
        let held = FolderLock::take_existing(&self.config.out)?;
        folder::check_usable(&self.config.out, self.resumes())?;
        Ok(held)
    }

    fn claim_folder(&self, is_owner: bool, held: Option<FolderLock>) -> Result<Option<FolderLock>> {
        if !is_owner || self.folder != Folder::Own || held.is_some() {
            return Ok(held);
        }
        start::claim_folder(&self.config.out, self.resumes()).map(Some)
    }

    /// Only training has anything to save; a signal ends other work at once.
    fn catch_signals(&self) -> Result<()> {
        let catching = signals::catch()?;
        if matches!(self.weights, Weights::Trained(_)) {
            catching.until_exit();
        }
        Ok(())
    }

    fn resumes(&self) -> bool {
        matches!(self.weights, Weights::Trained(Resume::Newest | Resume::From(_)))
    }

    fn prepare(&self, device: tch::Device, is_main: bool) -> Result<Prepared> {
        let config = &self.config;
        let plugins = Loaded::new(config)?;
        let sets = (self.open_data)(&config.data)?;
        let others: Vec<_> = sets.val.iter().chain(&sets.test).map(|set| set.as_ref()).collect();
        let model = roundpen_torch::load_model(config, sets.train.as_ref(), &others)?;
        let mut engine = TorchEngine::new(model, config, device)?;
        engine.keep_training_outputs(config.hook.iter().any(|hook| hook.grant.tensors));
        let class_names = sets.train.class_names().map(<[String]>::to_vec);
        let scorer = start::scorer(config, class_names.as_deref())?;
        let mut sources = sources(config, sets);
        let checkpoint = match &self.weights {
            Weights::Trained(resume) if is_main => resume.checkpoint(config, &engine, &sources)?,
            Weights::Trained(_) => None,
            Weights::Loaded(path) => {
                sources.train = None;
                engine.restore(checkpoint::load_weights(path)?).with_context(|| {
                    format!("{} does not fit the run file's model", path.display())
                })?;
                None
            }
        };
        session::check_cadence(config, &sources)?;
        Ok(Prepared { engine, sources, class_names, scorer, plugins, checkpoint })
    }
}

fn sources(config: &RunConfig, Sets { train, val, test }: Sets) -> Sources {
    let source = |set| Box::new(set) as Box<dyn Source>;
    let names = config.data.val.iter().map(|set| set.name.clone().unwrap_or_default());
    Sources {
        train: Some(source(train)),
        val: names.zip(val.into_iter().map(source)).collect(),
        test: test.map(source),
    }
}

/// Logs an error that is no fault of the input.
fn or_failed<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::error!("{error:#}")).ok()
}
