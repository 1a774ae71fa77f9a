//! The flags that spread a run over several machines.

use anyhow::{Result, ensure};

pub(super) const DEFAULT_PORT: u16 = 29_500;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Several nodes")]
pub(crate) struct ClusterFlags {
    /// How many nodes share the ranks; run the command on each
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub nodes: Option<u16>,
    /// This node's number, from 0
    #[arg(long, value_name = "K", requires = "nodes")]
    pub node_rank: Option<u16>,
    /// Where the nodes meet: an address of node 0 (default port 29500)
    #[arg(long, value_name = "HOST[:PORT]")]
    pub master: Option<Address>,
}

impl ClusterFlags {
    /// Whether these flags make each of a job's `tasks` a launcher, so that its rank in the job is
    /// ignored. A job's only task always is one.
    pub(super) fn are_launchers(&self, tasks: usize) -> bool {
        let is_placed = self.node_rank.is_some() && self.master.is_some();
        tasks == 1 || (is_placed && self.nodes.map(usize::from) == Some(tasks))
    }
}

/// A host, perhaps with a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub host: String,
    pub port: Option<u16>,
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
