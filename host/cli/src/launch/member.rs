//! What a launcher tells a process: its rank, the world size and the rendezvous address.

use std::fmt;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::IntoRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use roundpen_core::ranks::Rendezvous;

use super::flags::ClusterFlags;

pub(super) const LOOPBACK: &str = "127.0.0.1";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Member {
    pub rank: usize,
    pub ranks: usize,
    pub local_rank: usize,
    pub local_ranks: usize,
    /// How many cores a scheduler has set aside for this rank alone.
    pub own_cores: Option<usize>,
    /// Whether it is SLURM's only task on its node, and so may start the node's ranks itself.
    pub has_whole_node: bool,
    /// A `WORLD_SIZE` that came without a `RANK`.
    pub exported_ranks: Option<usize>,
    /// Whether our own launcher started it, and so holds the run folder.
    pub has_our_launcher: bool,
    /// Whether its launcher has started it again after a failure.
    pub is_restart: bool,
    /// How many ranks, itself among them, its launcher ends once one has failed.
    pub ranks_per_launcher: usize,
    /// The variable that gave the rank count.
    pub told_by: &'static str,
    pub host: String,
    pub port: u16,
    /// Whether the launcher serves the store, as torchrun does, rather than rank 0.
    pub launcher_serves: bool,
    pub listener: Option<i32>,
}

impl Member {
    pub fn alone() -> Self {
        Self {
            ranks: 1,
            local_ranks: 1,
            ranks_per_launcher: 1,
            host: LOOPBACK.into(),
            ..Self::default()
        }
    }

    /// Whether our launcher has just checked the input, and so has logged its warnings already.
    pub fn is_input_checked(&self) -> bool {
        self.has_our_launcher && !self.is_restart
    }

    /// Refuses settings that the launcher has already decided otherwise.
    pub fn check_agreement(
        &self,
        ranks: Option<usize>,
        flags: &ClusterFlags,
        max_restarts: u32,
    ) -> Result<()> {
        let in_force = format!("{}={}", self.told_by, self.ranks);
        if let Some(asked) = ranks.filter(|&asked| asked != self.ranks) {
            let fix = format!("pass --ranks {}, or have the launcher start {asked}", self.ranks);
            return contradiction(
                &format!("ranks = {asked} (--ranks or trainer.ranks)"),
                &in_force,
                &fix,
            );
        }
        if self.has_our_launcher {
            return Ok(());
        }
        let (nodes, node) = (self.ranks.div_ceil(self.local_ranks), self.rank / self.local_ranks);
        let layout = format!("{in_force}, which makes this node {node} of {nodes}");
        match (flags.nodes.map(usize::from), flags.node_rank.map(usize::from)) {
            (Some(asked), _) if asked != nodes => {
                contradiction(&format!("--nodes {asked}"), &layout, "drop --nodes")
            }
            (_, Some(asked)) if asked != node => {
                contradiction(&format!("--node-rank {asked}"), &layout, "drop --node-rank")
            }
            _ if max_restarts > 0 => contradiction(
                &format!("--max-restarts {max_restarts}"),
                &in_force,
                "let that launcher restart or requeue them",
            ),
            _ => Ok(()),
        }
    }

    pub fn rendezvous(&self, timeout: Duration) -> Result<Rendezvous> {
        let Self { rank, ranks, local_rank, local_ranks, mut port, mut listener, .. } = *self;
        let serves = rank == 0 && !self.launcher_serves;
        if serves && listener.is_none() && self.host == LOOPBACK {
            // Left to itself, the store would listen on every interface.
            let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).with_context(|| {
                format!("cannot listen on port {port}; set MASTER_PORT to a free one")
            })?;
            port = socket.local_addr()?.port();
            listener = Some(socket.into_raw_fd());
        }
        Ok(Rendezvous {
            rank,
            ranks,
            local_rank,
            local_ranks,
            host: self.host.clone(),
            port,
            serves,
            listener,
            timeout,
            told_by: self.told_by,
        })
    }
}

/// A setting that the launcher has decided otherwise.
#[derive(Debug)]
pub(super) struct Contradiction(String);

impl fmt::Display for Contradiction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(super) fn contradiction<T>(asked: &str, in_force: &str, fix: &str) -> Result<T> {
    Err(anyhow::Error::msg(Contradiction(format!(
        "{asked} was asked for, but a launcher started this process with {in_force}. That cannot change \
         from inside one of its ranks; {fix}"
    ))))
}
