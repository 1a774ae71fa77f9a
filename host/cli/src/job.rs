//! What `train`, `eval` and `predict` share: check everything, then launch the ranks or be one.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use roundpen_core::checkpoint::{self, Checkpoint};
use roundpen_core::config::{DataConfig, RunConfig};
use roundpen_core::data::{Scorer, Source, Sources};
use roundpen_core::engine::Engine;
use roundpen_core::ranks::Refusal;
use roundpen_core::run::Status;
use roundpen_core::session::{self, Session, Setup};
use roundpen_core::{logging, storage};
use roundpen_data::Sets;
use roundpen_torch::{Hardware, TorchEngine};

use crate::command::{FAILED, exit_status};
use crate::flags::RunFlags;
use crate::launch::{self, Cluster, ClusterFlags, Member, Role};
use crate::plugins::Loaded;
use crate::start::{self, Inspected, Resume};
use crate::world::World;
use crate::{progress, signals};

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
    /// Nowhere.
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
            if let (Weights::Trained(resume), Folder::Own) = (&mut self.weights, self.folder) {
                resume.after_restart(member, &self.config.out);
            }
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
        let folder = self.inspect_folder(is_main)?;
        // The model and the data go before the ranks load their own.
        drop(self.prepare(tch::Device::Cpu, is_main)?);
        let port = cluster.listen()?;
        self.catch_signals()?;
        let lock = folder.map(Inspected::claim).transpose()?;
        Ok(cluster.run(port, lock.as_ref().map(|lock| (&self.config, lock)), self.max_restarts))
    }

    fn take_part(
        &self,
        member: Member,
        hardware: Hardware,
        work: impl FnOnce(Session<'_>, bool) -> Result<Status>,
    ) -> Result<u8> {
        let (config, is_main) = (&self.config, member.rank == 0);
        let folder = self.inspect_folder(is_main && !member.is_ours)?;
        let device = hardware.claim(
            &config.trainer,
            member.local_rank,
            member.local_ranks,
            member.own_cores,
        )?;
        let mut prepared = self.prepare(device.device, is_main)?;
        let scratch = (self.folder == Folder::Scratch).then(tempfile::tempdir).transpose()?;
        let out = scratch.as_ref().map(|folder| folder.path().to_owned());
        let out = out.or((self.folder == Folder::Own).then(|| config.out.clone()));
        let plugins = prepared.plugins.instantiate(config, out.as_deref())?;
        logging::set_quiet(false);

        let world = match World::join(&member, hardware, &device, &config.trainer) {
            Ok(world) => world,
            Err(error) if error.is::<Refusal>() => return Err(error),
            Err(error) => return Ok(failed(&error)),
        };
        self.catch_signals()?;
        let (engine, sources) = (&mut prepared.engine, &prepared.sources);
        world.compare(config, engine, sources, &prepared.plugins)?;
        let _lock = folder.map(Inspected::claim).transpose().map_err(|error| world.blame(error))?;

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
        Ok(status.map_or_else(|error| failed(&world.blame(error)), exit_status))
    }

    /// The run folder, in the one process that is to hold its lock.
    fn inspect_folder(&self, is_owner: bool) -> Result<Option<Inspected<'_>>> {
        let resuming =
            matches!(&self.weights, Weights::Trained(resume) if *resume != Resume::Never);
        (is_owner && self.folder == Folder::Own)
            .then(|| Inspected::new(&self.config.out, resuming))
            .transpose()
    }

    /// Only training has anything to save; a signal ends other work at once.
    fn catch_signals(&self) -> Result<()> {
        let catching = signals::catch()?;
        if matches!(self.weights, Weights::Trained(_)) {
            catching.until_exit();
        }
        Ok(())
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

/// Logs an error that is no fault of the input, and gives the exit status.
fn failed(error: &anyhow::Error) -> u8 {
    tracing::error!("{error:#}");
    FAILED
}
