//! This process's rank and process group, set up once and shared by all its trainers.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use roundpen_core::config::{TrainerConfig, TrainingConfig};
use roundpen_core::ranks::{Alone, Ranks};
use roundpen_torch::{Group, Hardware, RankDevice, TorchEngine};

use crate::launch::member::Member;
use crate::process::ProcessState;

pub(crate) struct World {
    group: Option<Arc<Group>>,
    pub member: Member,
    pub hardware: Hardware,
}

/// What Python needs to know of a rank.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Seat {
    pub rank: usize,
    pub ranks: usize,
    pub local_rank: usize,
    pub local_ranks: usize,
    /// Where rank 0 can be reached.
    pub host: String,
    pub device: tch::Device,
    pub uses_nccl: bool,
    /// Its share of the node's cores.
    pub threads: usize,
}

impl Seat {
    pub(crate) fn new(member: &Member, device: &RankDevice) -> Self {
        let Member { rank, ranks, local_rank, local_ranks, own_cores, .. } = *member;
        Self {
            rank,
            ranks,
            local_rank,
            local_ranks,
            host: member.host.clone(),
            device: device.device,
            uses_nccl: device.nccl_gpu.is_some(),
            threads: roundpen_torch::default_threads(local_ranks, own_cores),
        }
    }
}

static WORLD: OnceLock<World> = OnceLock::new();

impl World {
    /// The world that this process has joined, if it has.
    pub fn get() -> Option<&'static Self> {
        WORLD.get()
    }

    /// Collective: sets the process's state, and connects to the other ranks.
    pub fn join(
        member: &Member,
        hardware: Hardware,
        device: &RankDevice,
        trainer: &TrainerConfig,
    ) -> Result<&'static Self> {
        ProcessState { device: hardware.device, precision: trainer.precision, ranks: member.ranks }
            .set()?;
        let world = Self::connect(member, hardware, device, trainer)?;
        Ok(WORLD.get_or_init(|| world))
    }

    /// Collective: connects to the other ranks.
    pub fn connect(
        member: &Member,
        hardware: Hardware,
        device: &RankDevice,
        trainer: &TrainerConfig,
    ) -> Result<Self> {
        let connect = || Group::connect(&member.rendezvous(trainer.timeout.0)?, device);
        let group = (member.ranks > 1 || !trainer.backend.is_auto()).then(connect).transpose()?;
        Ok(Self { group, member: member.clone(), hardware })
    }

    pub fn ranks(&self) -> Arc<dyn Ranks> {
        match &self.group {
            Some(group) => group.clone(),
            None => Arc::new(Alone),
        }
    }

    /// Collective: has `engine` share weights and gradients with the other ranks'.
    pub fn distribute(&self, engine: &mut TorchEngine) -> Result<()> {
        self.group.clone().map_or(Ok(()), |group| engine.join(group))
    }

    /// Collective: gives every rank an error if any rank has one. The outer error is a failure of the
    /// collective itself.
    pub fn share_errors<T>(&self, local: Result<T>) -> Result<Result<T>> {
        let cause = local.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
        let causes = self.ranks().all_gather(cause.as_bytes())?;
        let first = causes.iter().enumerate().find(|(_, cause)| !cause.is_empty());
        Ok(local.and_then(|value| match first {
            Some((rank, cause)) => {
                Err(anyhow!("rank {rank} refused its input: {}", String::from_utf8_lossy(cause)))
            }
            None => Ok(value),
        }))
    }

    /// Tells the other ranks of `error`, or gives the failure of theirs that led to it.
    pub fn report_failure(&self, error: anyhow::Error) -> anyhow::Error {
        self.ranks().fail(&format!("{error:#}")).map_or(error, |account| anyhow!(account))
    }

    /// Logs the ranks, the device and the batch sizes, on the main rank.
    pub fn log_layout(&self, config: &TrainingConfig) {
        if self.member.rank > 0 {
            return;
        }
        let (ranks, rows) = (self.member.ranks, config.batch_size);
        let who = if ranks == 1 { "1 rank".into() } else { format!("{ranks} ranks") };
        let backend = match self.group {
            None => "none",
            Some(_) if self.hardware.uses_nccl(&config.trainer) => "nccl",
            Some(_) => "gloo",
        };
        let share = match (rows / ranks, rows % ranks) {
            (even, 0) => even.to_string(),
            (fewer, _) => format!("{fewer} or {}", fewer + 1),
        };
        tracing::info!(
            "{who} on {}, backend {backend}, precision {}; {share} rows a rank, {} rows an update",
            self.hardware.describe(),
            config.trainer.precision,
            config.rows_per_update()
        );
    }
}
