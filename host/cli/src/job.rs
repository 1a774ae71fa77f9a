//! What `train`, `eval` and `predict` share: check everything, then launch the ranks or be one.

use std::process::ExitCode;

use anyhow::Result;
use roundpen_core::logging;
use roundpen_core::ranks::Refusal;
use roundpen_core::run::Status;
use roundpen_loop::Session;
use roundpen_run::{DataUse, InspectedFolder, Output, Request, RunConfig, Weights};
use roundpen_torch::{Hardware, RankDevice};

use crate::flags::RunFlags;
use crate::inputs::{self, Supplied, Supplier};
use crate::launch::cluster::Cluster;
use crate::launch::flags::ClusterFlags;
use crate::launch::member::Member;
use crate::launch::{self, Role, detect};
use crate::output::{BAD_INPUT, FAILED, exit_status};
use crate::world::{Seat, World};
use crate::{progress, python, signals};

pub(crate) struct Job {
    pub config: RunConfig,
    pub cluster: ClusterFlags,
    pub weights: Weights,
    pub output: Output,
    pub data: DataUse,
    pub max_restarts: u32,
    pub profile: bool,
}

/// What a command's work needs to know besides its session.
pub(crate) struct Context {
    pub is_main: bool,
    pub class_names: Vec<String>,
}

impl Job {
    pub fn new(config: RunConfig, flags: RunFlags, weights: Weights) -> Self {
        Self {
            config,
            cluster: flags.cluster,
            weights,
            output: Output::Nowhere,
            data: DataUse::default(),
            max_restarts: 0,
            profile: false,
        }
    }

    /// Has every rank do `work` with its session. An error from here is bad input, and one from `work`
    /// a failure.
    pub fn run(
        mut self,
        work: impl FnOnce(Session<'_>, Context) -> Result<Status>,
    ) -> Result<ExitCode> {
        let python = python::supplier_for(&self.config)?;
        let member = detect::member(&self.cluster)?;
        if let Some(member) = &member {
            // Other launchers end all ranks with a signal when one refuses its input, so their ranks
            // must not catch signals until they are connected.
            if member.has_our_launcher {
                self.catch_signals()?;
            }
            logging::set_rank(member.rank, member.ranks);
            logging::set_quiet(member.is_input_checked());
            if let (Weights::Trained(resume), Output::RunFolder, true) =
                (&mut self.weights, self.output, member.is_restart)
            {
                resume.after_restart(member.has_our_launcher, &self.config.out);
            }
        }
        let (trainer, hardware) = (&self.config.trainer, Hardware::choose(&self.config.trainer)?);
        let status =
            match launch::role(member, &self.cluster, self.max_restarts, trainer, &hardware)? {
                Role::Launcher(cluster) => self.launch(&cluster, &hardware, python)?,
                Role::Rank(member) => self.run_rank(member, hardware, python, work)?,
            };
        Ok(status.into())
    }

    fn launch(
        &mut self,
        cluster: &Cluster,
        hardware: &Hardware,
        python: Option<&dyn Supplier>,
    ) -> Result<u8> {
        hardware.check(&self.config.trainer, cluster.local_ranks)?;
        let is_main = cluster.node == 0;
        let folder = if self.config.trainer.is_sharded() {
            // No one process can hold such a model, so the ranks check it themselves.
            self.request(is_main, is_main).inspect_folder()?
        } else {
            let first = Member { ranks: cluster.ranks, ..Member::alone() };
            let supplied = self.supply(python, &Seat::new(&first, &RankDevice::CPU))?;
            let (request, cpu) = (self.request(is_main, is_main), tch::Device::Cpu);
            inputs::prepare(request, supplied, &self.data, cpu, cluster.ranks)?.into_folder()
        };
        let port = cluster.listen()?;
        self.catch_signals()?;
        let lock = folder.map(InspectedFolder::claim).transpose()?;
        Ok(cluster.run(port, lock.as_ref().map(|lock| (&self.config, lock)), self.max_restarts))
    }

    fn run_rank(
        &mut self,
        member: Member,
        hardware: Hardware,
        python: Option<&dyn Supplier>,
        work: impl FnOnce(Session<'_>, Context) -> Result<Status>,
    ) -> Result<u8> {
        let (trainer, is_main) = (&self.config.trainer, member.rank == 0);
        let device =
            hardware.claim(trainer, member.local_rank, member.local_ranks, member.own_cores)?;
        // Sharding a model takes all ranks. Any other input is checked before they connect.
        let mut early_world = None;
        if let Some(python) = python.filter(|_| trainer.is_sharded()) {
            logging::set_quiet(false);
            let world = match World::join(&member, hardware.clone(), &device, trainer) {
                Ok(world) => early_world.insert(world),
                Err(error) => return connection_failed(error),
            };
            python.meet(world.ranks())?;
        }
        let supplied = self.supply(python, &Seat::new(&member, &device));
        let (trainer, request) =
            (&self.config.trainer, self.request(is_main, is_main && !member.has_our_launcher));
        let prepared = supplied.and_then(|supplied| {
            inputs::prepare(request, supplied, &self.data, device.device, member.ranks)
        });
        logging::set_quiet(false);

        let (prepared, world) = match early_world {
            Some(world) => match world.share_errors(prepared) {
                Ok(Ok(prepared)) => (prepared, world),
                Ok(Err(refusal)) => {
                    tracing::error!("{refusal:#}");
                    return Ok(BAD_INPUT);
                }
                Err(error) => return Ok(failed(&error)),
            },
            None => match (prepared?, World::join(&member, hardware, &device, trainer)) {
                (prepared, Ok(world)) => (prepared, world),
                (_, Err(error)) => return connection_failed(error),
            },
        };
        self.catch_signals()?;
        prepared.compare_ranks(&*world.ranks(), world.hardware.device)?;
        let mut ready = prepared.claim_folder().map_err(|error| world.report_failure(error))?;

        let class_names = ready.inputs().class_names.clone().unwrap_or_default();
        let connected = python.map_or(Ok(()), |python| python.connect(world.ranks()));
        let status = connected.and_then(|()| {
            world.distribute(&mut ready.inputs().engine)?;
            world.log_layout(ready.training());
            let work = |session: Session<'_>| work(session, Context { is_main, class_names });
            ready.run(world.ranks(), signals::interrupt(), progress::watcher(), work)
        });
        Ok(status.map_or_else(|error| failed(&world.report_failure(error)), exit_status))
    }

    /// Only training has anything to save; a signal ends other work at once.
    fn catch_signals(&self) -> Result<()> {
        let guard = signals::catch()?;
        if self.weights.is_trained() {
            guard.until_exit();
        }
        Ok(())
    }

    fn supply(&mut self, python: Option<&dyn Supplier>, seat: &Seat) -> Result<Supplied> {
        let trains = self.weights.is_trained();
        python
            .map_or(Ok(Supplied::default()), |python| python.supply(&mut self.config, seat, trains))
    }

    fn request(&self, is_main: bool, locks_folder: bool) -> Request<'_> {
        let Self { ref config, ref weights, output, profile, .. } = *self;
        Request { config, weights, output, is_main, locks_folder, profile }
    }
}

/// The result of a rank that could not connect. It is bad input if another rank refused its input.
fn connection_failed(error: anyhow::Error) -> Result<u8> {
    if error.is::<Refusal>() { Err(error) } else { Ok(failed(&error)) }
}

/// Logs an error that is no fault of the input, and gives the exit status.
fn failed(error: &anyhow::Error) -> u8 {
    tracing::error!("{error:#}");
    FAILED
}
