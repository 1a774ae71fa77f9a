//! Starts ranks with our own launcher, or detects those started by torchrun, srun or mpiexec.

mod ancestors;
pub(crate) mod cluster;
pub(crate) mod detect;
mod environment;
pub(crate) mod flags;
pub(crate) mod member;
mod mpi;
pub(crate) mod refusal;
mod slurm;
mod supervise;

use anyhow::Result;
use cluster::Cluster;
use flags::ClusterFlags;
use member::Member;
use roundpen_core::config::TrainerConfig;
use roundpen_core::logging;
use roundpen_torch::Hardware;

/// What this process is to do.
pub(crate) enum Role {
    /// Start this node's ranks, and watch them.
    Launcher(Cluster),
    /// Train.
    Rank(Member),
}

/// A process that trains alone is a rank. So is one that a launcher started, unless it has a node
/// to itself and that node is to run several.
pub(crate) fn role(
    member: Option<Member>,
    flags: &ClusterFlags,
    max_restarts: u32,
    trainer: &TrainerConfig,
    hardware: &Hardware,
) -> Result<Role> {
    if let Some(member) = member {
        if let Some(cluster) = Cluster::for_task(&member, trainer, hardware.gpus, max_restarts)? {
            member.check_agreement(None, flags, 0)?;
            logging::set_rank(0, 1);
            return Ok(Role::Launcher(cluster));
        }
        member.check_agreement(trainer.ranks, flags, max_restarts)?;
        return Ok(Role::Rank(member));
    }
    let cluster = Cluster::new(flags, trainer, hardware.gpus)?;
    Ok(if cluster.ranks == 1 && max_restarts == 0 {
        Role::Rank(Member::alone())
    } else {
        Role::Launcher(cluster)
    })
}
