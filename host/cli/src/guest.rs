//! Runs in a process that belongs to another program, such as Python. It installs no signal handler,
//! starts no rank, never exits, and leaves libtorch's and the allocator's settings to that program.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Error, Result, ensure};
use roundpen_core::config::{Device, TrainerConfig};
use roundpen_core::logging;
use roundpen_core::ranks::Ranks;
use roundpen_loop::Session;
use roundpen_run::{DataUse, Output, Request, RunConfig, Weights};
use roundpen_torch::Hardware;

pub use crate::command::run_with_supplier;
use crate::inputs;
pub use crate::inputs::{Opened, Supplied, Supplier};
use crate::launch::cluster::Cluster;
pub use crate::launch::cluster::RankVariables;
use crate::launch::detect;
use crate::launch::flags::ClusterFlags;
use crate::launch::member::Member;
use crate::progress;
pub use crate::world::Seat;
use crate::world::World;

/// A rank that is connected to the others.
pub struct Guest {
    world: World,
    seat: Seat,
}

/// Why a run did not begin.
pub enum NotStarted {
    /// Its input is bad, on some rank. The ranks can begin another.
    Refused(Error),
    /// Something else went wrong.
    Failed(Error),
}

impl Guest {
    /// This process's rank and the number of ranks, if a launcher has started it.
    pub fn launched_as() -> Result<Option<(usize, usize)>> {
        Ok(detect::member(&ClusterFlags::default())?.map(|member| (member.rank, member.ranks)))
    }

    /// The variables of each rank that the program is to start, itself first. There are none unless
    /// it is SLURM's only task on its node, and that node is to run several ranks.
    pub fn ranks_to_start(trainer: &TrainerConfig) -> Result<Vec<RankVariables>> {
        let task = detect::member(&ClusterFlags::default())?.filter(|task| task.has_whole_node);
        let Some(task) = task else { return Ok(Vec::new()) };
        let cluster = Cluster::for_task(&task, trainer, Self::gpus(trainer)?, 0)?;
        cluster.map_or(Ok(Vec::new()), |cluster| cluster.rank_variables(None))
    }

    /// How many GPUs a run with these settings could use.
    pub fn gpus(trainer: &TrainerConfig) -> Result<usize> {
        Ok(Hardware::choose(trainer)?.gpus)
    }

    /// Collective, unless it is to be `alone`: connects to the ranks that the environment describes.
    pub fn connect(trainer: &TrainerConfig, alone: bool) -> Result<Self> {
        let flags = ClusterFlags::default();
        let member = if alone { None } else { detect::member(&flags)? };
        let (member, hardware) = (member.unwrap_or_else(Member::alone), Hardware::choose(trainer)?);
        member.check_agreement(trainer.ranks, &flags, 0)?;
        let device = hardware.assign(trainer, member.local_rank, member.local_ranks)?;
        let seat = Seat::new(&member, &device);
        Ok(Self { world: World::connect(&member, hardware, &device, trainer)?, seat })
    }

    /// Its place among the ranks.
    pub fn seat(&self) -> &Seat {
        &self.seat
    }

    /// The other ranks.
    pub fn ranks(&self) -> Arc<dyn Ranks> {
        self.world.ranks()
    }

    /// Collective: prepares a run, and gives its session to `work`.
    pub fn run<T>(
        &self,
        (mut config, mut weights): (RunConfig, Weights),
        supplier: &dyn Supplier,
        interrupt: Arc<AtomicBool>,
        work: impl FnOnce(Session<'_>) -> T,
    ) -> Result<T, NotStarted> {
        let Self { world, seat } = self;
        let (member, is_main) = (&world.member, seat.rank == 0);
        let failed = |error| NotStarted::Failed(world.report_failure(error));
        logging::set_rank(seat.rank, seat.ranks);
        if let (Weights::Trained(resume), true) = (&mut weights, member.is_restart) {
            resume.after_restart(member.has_our_launcher, &config.out);
        }
        let output = if weights.is_trained() { Output::RunFolder } else { Output::Nowhere };

        let supplied = self
            .check_device(&config)
            .and_then(|()| supplier.supply(&mut config, seat, output == Output::RunFolder));
        let (config, weights) = (&config, &weights);
        let request =
            Request { config, weights, output, is_main, locks_folder: is_main, profile: false };
        let prepared = supplied.and_then(|supplied| {
            inputs::prepare(request, supplied, &DataUse::default(), seat.device, seat.ranks)
        });
        let prepared = self.share_errors(prepared)?;
        prepared
            .compare_ranks(&*world.ranks(), world.hardware.device)
            .map_err(NotStarted::Refused)?;
        let mut ready = self.share_errors(prepared.claim_folder())?;

        supplier.connect(world.ranks()).map_err(failed)?;
        world.distribute(&mut ready.inputs().engine).map_err(failed)?;
        if output == Output::RunFolder {
            world.log_layout(ready.training());
        }
        let work = |session: Session<'_>| Ok(work(session));
        ready.run(world.ranks(), interrupt, progress::watcher(), work).map_err(failed)
    }

    fn check_device(&self, config: &RunConfig) -> Result<()> {
        let (asked, in_force) = (config.trainer.device, self.world.hardware.device);
        ensure!(
            asked == Device::Auto || asked == in_force,
            "trainer.device = {asked} was asked for, but this program's ranks have met on \
             {in_force}, which cannot change"
        );
        Ok(())
    }

    fn share_errors<T>(&self, local: Result<T>) -> Result<T, NotStarted> {
        self.world.share_errors(local).map_err(NotStarted::Failed)?.map_err(NotStarted::Refused)
    }
}
