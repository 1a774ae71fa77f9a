//! What `train`, `eval` and `predict` share: check everything, then launch the ranks or be one.

use std::process::ExitCode;

use anyhow::Result;
use roundpen_core::data::{Dataset, Source, Sources};
use roundpen_core::logging;
use roundpen_core::ranks::Refusal;
use roundpen_core::run::Status;
use roundpen_data::Sets;
use roundpen_loop::Session;
use roundpen_run::{
    DataUse, Inputs, InspectedFolder, Output, Prepared, Request, RunConfig, Weights,
};
use roundpen_torch::{Hardware, TorchEngine};

use crate::flags::RunFlags;
use crate::launch::cluster::Cluster;
use crate::launch::flags::ClusterFlags;
use crate::launch::member::Member;
use crate::launch::{self, Role, detect};
use crate::output::{FAILED, exit_status};
use crate::world::World;
use crate::{progress, signals};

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
        let member = detect::member(&self.cluster)?;
        if let Some(member) = &member {
            // Another launcher ends ranks with a signal when one refuses its input, so until they
            // have met, theirs keep the default.
            if member.is_ours {
                self.catch_signals()?;
            }
            logging::set_rank(member.rank, member.ranks);
            logging::set_quiet(member.is_checked());
            if let (Weights::Trained(resume), Output::RunFolder, true) =
                (&mut self.weights, self.output, member.is_restart)
            {
                resume.after_restart(member.is_ours, &self.config.out);
            }
        }
        let (trainer, hardware) = (&self.config.trainer, Hardware::choose(&self.config.trainer)?);
        let status =
            match launch::role(member, &self.cluster, self.max_restarts, trainer, &hardware)? {
                Role::Launcher(cluster) => self.launch(&cluster, &hardware)?,
                Role::Rank(member) => self.take_part(member, hardware, work)?,
            };
        Ok(status.into())
    }

    fn launch(&self, cluster: &Cluster, hardware: &Hardware) -> Result<u8> {
        hardware.check(&self.config.trainer, cluster.local_ranks)?;
        let is_main = cluster.node == 0;
        let folder = self.prepare(tch::Device::Cpu, cluster.ranks, is_main, is_main)?.into_folder();
        let port = cluster.listen()?;
        self.catch_signals()?;
        let lock = folder.map(InspectedFolder::claim).transpose()?;
        Ok(cluster.run(port, lock.as_ref().map(|lock| (&self.config, lock)), self.max_restarts))
    }

    fn take_part(
        &self,
        member: Member,
        hardware: Hardware,
        work: impl FnOnce(Session<'_>, Context) -> Result<Status>,
    ) -> Result<u8> {
        let (trainer, is_main) = (&self.config.trainer, member.rank == 0);
        let device =
            hardware.claim(trainer, member.local_rank, member.local_ranks, member.own_cores)?;
        let prepared =
            self.prepare(device.device, member.ranks, is_main, is_main && !member.is_ours)?;
        logging::set_quiet(false);

        let world = match World::join(&member, hardware, &device, trainer) {
            Ok(world) => world,
            Err(error) if error.is::<Refusal>() => return Err(error),
            Err(error) => return Ok(failed(&error)),
        };
        self.catch_signals()?;
        prepared.compare_ranks(&*world.ranks(), world.hardware.device)?;
        let mut ready = prepared.claim_folder().map_err(|error| world.report_failure(error))?;

        let class_names = ready.inputs().class_names.clone().unwrap_or_default();
        let status = world.distribute(&mut ready.inputs().engine).and_then(|()| {
            world.announce(ready.training());
            let work = |session: Session<'_>| work(session, Context { is_main, class_names });
            ready.run(world.ranks(), signals::interrupt(), progress::watcher(), work)
        });
        Ok(status.map_or_else(|error| failed(&world.report_failure(error)), exit_status))
    }

    /// Only training has anything to save; a signal ends other work at once.
    fn catch_signals(&self) -> Result<()> {
        let catching = signals::catch()?;
        if matches!(self.weights, Weights::Trained(_)) {
            catching.until_exit();
        }
        Ok(())
    }

    fn prepare(
        &self,
        device: tch::Device,
        ranks: usize,
        is_main: bool,
        locks_folder: bool,
    ) -> Result<Prepared<'_, Box<TorchEngine>>> {
        let Self { ref config, ref weights, output, profile, .. } = *self;
        let request = Request { config, weights, output, is_main, locks_folder, profile };
        roundpen_run::prepare(request, |training| {
            let (sets, mut record) = self.data.open(&request, &config.data)?;
            let others: Vec<_> =
                sets.val.iter().chain(&sets.test).map(|set| set.as_ref()).collect();
            let mut model = roundpen_torch::load_model(
                &config.model,
                training,
                sets.train.as_ref(),
                &others,
                &mut record.mlp,
            )?;
            if matches!(weights, Weights::Trained(_)) {
                model.check_shares(training, Dataset::rows(&*sets.train), ranks)?;
            }
            let engine = Box::new(TorchEngine::new(model, &config.model, training, device)?);
            let class_names = record.class_names();
            Ok(Inputs { engine, sources: sources(config, sets), record: Some(record), class_names })
        })
    }
}

fn sources(config: &RunConfig, Sets { train, val, test, .. }: Sets) -> Sources {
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
