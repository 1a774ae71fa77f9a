//! Our own launcher: one for each node, which starts that node's ranks as copies of this program.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, ToSocketAddrs};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use roundpen_core::config::TrainerConfig;
use roundpen_core::folder::FolderLock;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking;
use roundpen_run::{LoadedPlugins, RunConfig};

use super::environment::{LISTENER, RESTARTS};
use super::flags::{Address, ClusterFlags, DEFAULT_PORT};
use super::member::Member;
use super::supervise::{self, Outcome};
use crate::output::FAILED;
use crate::signals;

/// How long trackers get to hear of a failure that rank 0 could not tell them.
const TRACKER_WAIT: Duration = Duration::from_secs(4);

/// Between attempts, so that the other nodes' ranks have gone before new ones connect.
const PAUSE_BETWEEN_NODES: Duration = Duration::from_secs(5);

/// More than any machine has GPUs, and few enough that a typo cannot bring one down.
const MOST_LOCAL_RANKS: usize = 128;

/// The ranks of a run, and this node's part of them.
pub(crate) struct Cluster {
    pub ranks: usize,
    pub local_ranks: usize,
    pub node: usize,
    master: Option<Address>,
    timeout: Duration,
}

/// The names and values of the variables that tell a rank its place.
pub type RankVariables = [(&'static str, String); 6];

/// The run folder, on the node that holds its lock.
type LockedFolder<'a> = Option<(&'a RunConfig, &'a FolderLock)>;

impl Cluster {
    pub(super) fn new(flags: &ClusterFlags, trainer: &TrainerConfig, gpus: usize) -> Result<Self> {
        let (nodes, node) =
            (usize::from(flags.nodes.unwrap_or(1)), usize::from(flags.node_rank.unwrap_or(0)));
        let ranks = trainer.ranks.unwrap_or(nodes * gpus.max(1));
        ensure!(
            nodes == 1 || (flags.node_rank.is_some() && flags.master.is_some()),
            "--nodes {nodes} needs --node-rank, and --master with an address of node 0"
        );
        ensure!(node < nodes, "--node-rank {node} is none of {nodes} nodes; they count from 0");
        Self::with_layout(ranks, (node, nodes), flags.master.clone(), trainer)
    }

    /// The ranks that a task with a whole node is to start, unless it can be the node's only rank.
    pub fn for_task(
        task: &Member,
        trainer: &TrainerConfig,
        gpus: usize,
        max_restarts: u32,
    ) -> Result<Option<Self>> {
        let (node, nodes) = (task.rank, task.ranks);
        // Scripts for other trainers export the number of nodes under that name, too.
        let exported = task.exported_ranks.filter(|&ranks| ranks > nodes);
        let ranks = trainer.ranks.or(exported).unwrap_or(nodes * gpus.max(1));
        if !task.has_whole_node || (ranks <= nodes && max_restarts == 0) {
            return Ok(None);
        }
        let master = Address { host: task.host.clone(), port: Some(task.port) };
        Self::with_layout(ranks, (node, nodes), Some(master), trainer).map(Some)
    }

    fn with_layout(
        ranks: usize,
        (node, nodes): (usize, usize),
        master: Option<Address>,
        trainer: &TrainerConfig,
    ) -> Result<Self> {
        ensure!(
            ranks.is_multiple_of(nodes),
            "{ranks} ranks do not divide between {nodes} nodes; --ranks counts the ranks of all nodes together"
        );
        ensure!(
            ranks / nodes <= MOST_LOCAL_RANKS,
            "{} ranks on one node are more than the limit of {MOST_LOCAL_RANKS}: each is a process \
             with its own copy of the model. Lower --ranks, or share them between --nodes",
            ranks / nodes
        );
        Ok(Self { ranks, local_ranks: ranks / nodes, node, master, timeout: trainer.timeout.0 })
    }

    /// For each of this node's ranks, the variables that tell it its place.
    pub fn rank_variables(&self, listener: Option<&TcpListener>) -> Result<Vec<RankVariables>> {
        let (host, port) = self.store_address(listener)?;
        let of_rank = |local_rank: usize| {
            [
                ("RANK", (self.node * self.local_ranks + local_rank).to_string()),
                ("WORLD_SIZE", self.ranks.to_string()),
                ("LOCAL_RANK", local_rank.to_string()),
                ("LOCAL_WORLD_SIZE", self.local_ranks.to_string()),
                ("MASTER_ADDR", host.clone()),
                ("MASTER_PORT", port.to_string()),
            ]
        };
        Ok((0..self.local_ranks).map(of_rank).collect())
    }

    /// This node's first rank, as which a launcher that starts no rank reports bad input.
    pub(super) fn first_member(&self) -> Result<Member> {
        let listener = self.listen()?;
        let (host, port) = self.store_address(listener.as_ref())?;
        Ok(Member {
            rank: self.node * self.local_ranks,
            ranks: self.ranks,
            local_ranks: self.local_ranks,
            ranks_per_launcher: self.local_ranks,
            host,
            port,
            listener: listener.map(IntoRawFd::into_raw_fd),
            ..Member::default()
        })
    }

    fn store_address(&self, listener: Option<&TcpListener>) -> Result<(String, u16)> {
        Ok(match &self.master {
            Some(Address { host, port }) => (host.clone(), port.unwrap_or(DEFAULT_PORT)),
            None => (
                Ipv4Addr::LOCALHOST.to_string(),
                listener.context("no socket")?.local_addr()?.port(),
            ),
        })
    }

    /// On node 0, the socket for the rendezvous. Ranks of one machine stay on loopback.
    pub fn listen(&self) -> Result<Option<TcpListener>> {
        let Some(Address { host, port }) = &self.master else {
            return Ok(Some(
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?,
            ));
        };
        let port = port.unwrap_or(DEFAULT_PORT);
        let address = (host.as_str(), port).to_socket_addrs().ok().and_then(|mut all| all.next());
        let address = address.with_context(|| {
            format!("cannot find the host \"{host}\"; give --master an address of node 0")
        })?;
        // A machine's own name often resolves to loopback, where the other nodes could not reach it.
        let is_loopback =
            address.ip().is_loopback() && (host == "localhost" || host.parse::<IpAddr>().is_ok());
        let ip = match address.ip() {
            ip if is_loopback => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let bind = || {
            TcpListener::bind((ip, port)).with_context(|| {
                format!("cannot listen on port {port}; give --master a free one, as HOST:PORT")
            })
        };
        (self.node == 0).then(bind).transpose()
    }

    /// Runs the ranks to their end, again after a failure if it may, and gives the exit status.
    pub fn run(
        &self,
        mut listener: Option<TcpListener>,
        folder: LockedFolder<'_>,
        max_restarts: u32,
    ) -> u8 {
        let mut restarts = 0;
        loop {
            let outcome = self.attempt(listener.take(), folder, restarts).unwrap_or_else(|error| {
                tracing::error!("{error:#}");
                Outcome { status: FAILED, cause: Some(format!("{error:#}")) }
            });
            if outcome.status != FAILED {
                return outcome.status;
            }
            if folder.is_some_and(|(_, lock)| lock.check().is_err()) {
                return FAILED;
            }
            if restarts == max_restarts || signals::interrupt().load(Ordering::Relaxed) {
                if let Some(Err(error)) =
                    folder.map(|(config, _)| self.record_failure(config, outcome.cause))
                {
                    tracing::warn!(
                        "cannot record the failure: {error:#}; `roundpen replay` can tell the trackers"
                    );
                }
                return FAILED;
            }
            restarts += 1;
            tracing::warn!("restart {restarts} of {max_restarts}, from the last checkpoint");
            if self.ranks > self.local_ranks {
                std::thread::sleep(PAUSE_BETWEEN_NODES);
            }
        }
    }

    fn attempt(
        &self,
        listener: Option<TcpListener>,
        folder: LockedFolder<'_>,
        restarts: u32,
    ) -> Result<Outcome> {
        let listener = if restarts == 0 { listener } else { self.listen()? };
        // An earlier attempt's summary stays until the ranks have accepted their input.
        let summary_time = || folder.and_then(|(config, _)| tracking::summary_time(&config.out));
        let earlier = summary_time();
        let mut ranks = Vec::new();
        for (local_rank, variables) in
            self.rank_variables(listener.as_ref())?.into_iter().enumerate()
        {
            let rank = self.node * self.local_ranks + local_rank;
            // This path leads to the running program even if its file has been replaced since.
            let mut command = Command::new("/proc/self/exe");
            let mut arguments = std::env::args_os();
            command.arg0(arguments.next().unwrap_or_default()).args(arguments);
            command.envs(variables).env(RESTARTS, restarts.to_string()).env_remove(LISTENER);
            // Every rank holds the folder's lock, so that it lasts as long as any of them.
            let mut inherited: Vec<_> = folder.iter().map(|(_, lock)| lock.as_raw_fd()).collect();
            if let (0, Some(listener)) = (rank, &listener) {
                command.env(LISTENER, listener.as_raw_fd().to_string());
                inherited.push(listener.as_raw_fd());
            }
            ranks.push(supervise::Rank::start(rank, command, inherited)?);
        }
        drop(listener);
        supervise::watch(ranks, self.timeout, || {
            summary_time().is_some_and(|time| Some(time) != earlier)
        })
    }

    /// If rank 0 died without writing a summary, tells its trackers and writes its summary.
    fn record_failure(&self, config: &RunConfig, cause: Option<String>) -> Result<()> {
        let out = &config.out;
        let Some(id) = tracking::run_id(out)?.filter(|_| tracking::summary_time(out).is_none())
        else {
            return Ok(());
        };
        let run = RunInfo {
            id,
            name: config.name.clone(),
            folder: out.clone(),
            seed: config.seed,
            rank: 0,
            ranks: self.ranks,
        };
        let (mark, trackers) = tracking::finish_abandoned(
            out,
            &run,
            LoadedPlugins::new(config)?.trackers(),
            TRACKER_WAIT,
        )?;
        tracking::summarise_failure(out, &run.id, mark, cause, trackers)
    }
}
