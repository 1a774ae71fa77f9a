//! The library's front door.

use anyhow::{Result, bail};
use roundpen_core::config::{Device, RunConfig};
use roundpen_core::data::Sources;
use roundpen_core::folder::Summary;
use roundpen_core::logging::{self, Audience};
use roundpen_core::metrics::Metrics;
use roundpen_core::process::ProcessState;
use roundpen_core::session::{self, Plugins, Session, Setup, Split};
use roundpen_core::tracking::TrackerHandle;
use roundpen_torch::{Hardware, Model, TorchEngine};

use crate::dataset::{Data, Set};
use crate::launch::{self, ClusterFlags, Member, Role};
use crate::plugins::Loaded;
use crate::start::{self, Inspected, Resume};
use crate::world::World;
use crate::{progress, signals};

/// Trains, validates and tests one model, as the `roundpen` command does.
///
/// With several ranks, every rank runs the whole program and makes the same calls.
pub struct Trainer {
    config: RunConfig,
    world: &'static World,
    engine: TorchEngine,
    resume: Resume,
    profile: bool,
}

impl Trainer {
    /// Makes a trainer for `model`, and moves the model to this rank's device.
    ///
    /// The first trainer of a process settles its device, precision and ranks, and a later one that
    /// asks for others is refused. If several ranks are asked for and no launcher has started them,
    /// this starts them as copies of the program, waits, and **exits** with their status.
    pub fn new(config: crate::RunConfig, model: impl Model + 'static) -> Result<Self> {
        logging::install(roundpen_plugin::log_filter(&[])?, Audience::Main);
        let config = config.resolve()?;
        let world = world_for(&config)?;
        let Member { local_rank, local_ranks, own_cores, .. } = world.member;
        let device =
            world.hardware.claim(&config.trainer, local_rank, local_ranks, own_cores)?.device;
        let mut engine = TorchEngine::new(Box::new(model), &config, device)?;
        engine.keep_training_outputs(config.hook.iter().any(|hook| hook.grant.tensors));
        world.attend(&mut engine)?;
        Ok(Self { config, world, engine, resume: Resume::Never, profile: false })
    }

    /// Sets where [`Trainer::fit`] starts.
    #[must_use]
    pub fn resume(self, resume: Resume) -> Self {
        Self { resume, ..self }
    }

    /// Has [`Trainer::fit`] time each stage and plugin.
    #[must_use]
    pub fn profile(self, profile: bool) -> Self {
        Self { profile, ..self }
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.world.member.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.world.member.ranks
    }

    /// Trains, with the run's plugins, journal and checkpoints. After a signal the summary's status
    /// is [`Interrupted`](crate::Status::Interrupted), and the program should exit.
    pub fn fit(&mut self, data: Data) -> Result<Summary> {
        self.fit_with(data, |_| Ok(()))
    }

    /// As [`Trainer::fit`], but first calls `prepare` with this rank's tracker handle. It can log at
    /// once, or give a clone to the model; on other ranks than the main one the calls do nothing.
    pub fn fit_with(
        &mut self,
        data: Data,
        prepare: impl FnOnce(&TrackerHandle) -> Result<()>,
    ) -> Result<Summary> {
        let (config, sources, world) = (&self.config, data.into_sources()?, self.world);
        let (engine, mut resume, is_main) =
            (&mut self.engine, self.resume.clone(), world.member.rank == 0);
        resume.after_restart(&world.member, &config.out);
        let _catching = signals::catch()?;
        let open = || {
            let loaded = Loaded::new(config)?;
            session::check_cadence(config, &sources)?;
            world.compare(config, engine, &sources, &loaded)?;
            let folder = is_main
                .then(|| Inspected::new(&config.out, resume != Resume::Never))
                .transpose()?;
            let checkpoint =
                if is_main { resume.checkpoint(config, engine, &sources)? } else { None };
            let lock = folder.map(Inspected::claim).transpose()?;
            world.announce(config);
            let session = Session::open(Setup {
                out: Some(config.out.clone()),
                plugins: loaded.instantiate(config, Some(&config.out))?,
                checkpoint,
                watcher: Some(progress::watcher()),
                profile: self.profile,
                ..setup(config, world, engine, sources)?
            })?;
            prepare(session.trackers())?;
            Ok((session, lock))
        };
        let (session, _lock) = { open }().map_err(|error| world.blame(error))?;
        succeeded(session.fit())
    }

    /// Evaluates the model on `set`, without plugins or files, and gives its `val/` metrics.
    pub fn validate(&mut self, set: impl Into<Set>) -> Result<Metrics> {
        self.evaluate(Data(Sources::default()).val(set), Split::Validation)
    }

    /// Evaluates the model on `set`, without plugins or files, and gives its `test/` metrics.
    pub fn test(&mut self, set: impl Into<Set>) -> Result<Metrics> {
        self.evaluate(Data(Sources::default()).test(set), Split::Test)
    }

    fn evaluate(&mut self, Data(sources): Data, split: Split) -> Result<Metrics> {
        session::check_cadence(&self.config, &sources)?;
        let session = Session::open(setup(&self.config, self.world, &mut self.engine, sources)?)?;
        Ok(succeeded(session.evaluate(split))?.metrics)
    }
}

fn setup<'a>(
    config: &'a RunConfig,
    world: &World,
    engine: &'a mut TorchEngine,
    sources: Sources,
) -> Result<Setup<'a>> {
    Ok(Setup {
        config,
        out: None,
        engine,
        ranks: world.ranks(),
        sources,
        scorer: start::scorer(config, None)?,
        plugins: Plugins::default(),
        checkpoint: None,
        interrupt: signals::interrupt(),
        watcher: None,
        profile: false,
        tracks: true,
    })
}

fn succeeded(summary: Summary) -> Result<Summary> {
    match summary.error {
        Some(error) => bail!(error),
        None => Ok(summary),
    }
}

/// The world that this process is in, if `config` asks for nothing else; or else a new one.
fn world_for(config: &RunConfig) -> Result<&'static World> {
    let trainer = &config.trainer;
    if let (Some(world), Some(in_force)) = (World::get(), ProcessState::get()) {
        let device = Some(trainer.device)
            .filter(|&device| device != Device::Auto)
            .unwrap_or(in_force.device);
        ProcessState {
            device,
            precision: trainer.precision,
            ranks: trainer.ranks.unwrap_or(in_force.ranks),
        }
        .set()?;
        return Ok(world);
    }
    let (flags, hardware) = (ClusterFlags::default(), Hardware::choose(trainer)?);
    match launch::role(Member::find(&flags)?, &flags, 0, trainer, &hardware)? {
        Role::Launcher(cluster) => {
            hardware.check(trainer, cluster.local_ranks)?;
            let listener = cluster.listen()?;
            signals::catch()?.until_exit();
            std::process::exit(cluster.run(listener, None, 0).into())
        }
        Role::Rank(member) => {
            logging::set_rank(member.rank, member.ranks);
            let device =
                hardware.claim(trainer, member.local_rank, member.local_ranks, member.own_cores)?;
            World::join(&member, hardware, &device, trainer)
        }
    }
}
