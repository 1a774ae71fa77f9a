//! The library's `Trainer`.

use anyhow::{Result, bail};
use roundpen_core::config::Device;
use roundpen_core::data::Sources;
use roundpen_core::logging::{self, Audience};
use roundpen_core::metrics::Metrics;
use roundpen_core::tracking::{Summary, TrackerHandle};
use roundpen_loop::{Session, Split};
use roundpen_run::{Inputs, Output, Request, Resume, RunConfig, Weights};
use roundpen_torch::{Hardware, Model, TorchEngine};

use crate::dataset::{Data, Set};
use crate::launch::flags::ClusterFlags;
use crate::launch::member::Member;
use crate::launch::{self, Role, detect};
use crate::process::ProcessState;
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
    /// The first trainer of a process fixes its device, precision and ranks, and a later one that
    /// asks for others is refused. If several ranks are asked for and no launcher has started them,
    /// this starts them as copies of the program, waits, and **exits** with their status.
    pub fn new(config: crate::config::RunConfig, model: impl Model + 'static) -> Result<Self> {
        logging::install(roundpen_plugin::log_filter(&[])?, Audience::Main);
        let config = config.resolve()?;
        let world = world_for(&config)?;
        let Member { local_rank, local_ranks, own_cores, .. } = world.member;
        let device =
            world.hardware.claim(&config.trainer, local_rank, local_ranks, own_cores)?.device;
        let mut engine =
            TorchEngine::new(Box::new(model), &config.model, &config.training()?, device)?;
        world.distribute(&mut engine)?;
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
        let (sources, mut resume, world) = (data.into_sources()?, self.resume.clone(), self.world);
        if world.member.is_restart {
            resume.after_restart(world.member.has_our_launcher, &self.config.out);
        }
        let _catching = signals::catch()?;
        let summary = self.run(sources, &Weights::Trained(resume), Output::RunFolder, |session| {
            prepare(session.trackers())?;
            Ok(session.fit())
        });
        succeeded(summary.map_err(|error| world.report_failure(error))?)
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
        let evaluate = |session: Session<'_>| Ok(session.evaluate(split));
        Ok(succeeded(self.run(sources, &Weights::Current, Output::Nowhere, evaluate)?)?.metrics)
    }

    fn run(
        &mut self,
        sources: Sources,
        weights: &Weights,
        output: Output,
        work: impl FnOnce(Session<'_>) -> Result<Summary>,
    ) -> Result<Summary> {
        let Self { ref config, world, ref mut engine, profile, .. } = *self;
        let is_main = world.member.rank == 0;
        let request = Request { config, weights, output, is_main, locks_folder: is_main, profile };
        let prepared = roundpen_run::prepare(request, |_| {
            Ok(Inputs { engine, sources, record: None, class_names: None, schedulers: Vec::new() })
        })?;
        let is_training = weights.is_trained();
        if is_training {
            prepared.compare_ranks(&*world.ranks(), world.hardware.device)?;
        }
        let ready = prepared.claim_folder()?;
        if is_training {
            world.log_layout(ready.training());
        }
        ready.run(world.ranks(), signals::interrupt(), progress::watcher(), work)
    }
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
    match launch::role(detect::member(&flags)?, &flags, 0, trainer, &hardware)? {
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
