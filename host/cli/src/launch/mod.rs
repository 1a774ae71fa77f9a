//! How ranks come to exist: started by our own launcher, or by torchrun, srun or mpirun.

mod cluster;
mod member;
mod refusal;
mod slurm;
mod supervise;

use anyhow::{Result, ensure};
pub(crate) use cluster::Cluster;
pub(crate) use member::Member;
pub(crate) use refusal::tell_other_ranks;
use roundpen_core::config::TrainerConfig;
use roundpen_torch::Hardware;

/// The flags that spread a run over several machines.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Several nodes")]
pub(crate) struct ClusterFlags {
    /// How many nodes share the ranks; run the command on each
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    nodes: Option<u16>,
    /// This node's number, from 0
    #[arg(long, value_name = "K", requires = "nodes")]
    node_rank: Option<u16>,
    /// Where the nodes meet: an address of node 0 (default port 29500)
    #[arg(long, value_name = "HOST[:PORT]")]
    master: Option<Address>,
}

/// A host, perhaps with a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    host: String,
    port: Option<u16>,
}

impl std::str::FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_bare_ipv6 = text.parse::<std::net::Ipv6Addr>().is_ok() || text.ends_with(']');
        let (host, port) = match text.rsplit_once(':').filter(|_| !is_bare_ipv6) {
            Some((host, port)) => (host, Some(port.parse::<std::num::NonZeroU16>()?.get())),
            None => (text, None),
        };
        ensure!(!host.is_empty(), "give a host, as in node0:29500");
        Ok(Self { host: host.trim_matches(['[', ']']).into(), port })
    }
}

/// What this process is to do.
pub(crate) enum Role {
    /// Start this node's ranks, and watch them.
    Launcher(Cluster),
    /// Train.
    Rank(Member),
}

/// A process that a launcher started is a rank, and so is one that trains alone.
pub(crate) fn role(
    member: Option<Member>,
    flags: &ClusterFlags,
    max_restarts: u32,
    trainer: &TrainerConfig,
    hardware: &Hardware,
) -> Result<Role> {
    if let Some(member) = member {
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
