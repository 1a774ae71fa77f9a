//! A rank's place among the others, read from the environment that its launcher gave it.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::IntoRawFd;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roundpen_core::ranks::Rendezvous;

use super::{ClusterFlags, slurm};

/// Set by our own launcher: how often it has restarted the ranks.
pub(super) const RESTARTS: &str = "ROUNDPEN_RESTART_COUNT";
/// Set by our own launcher for rank 0: the socket to serve the store on.
pub(super) const LISTENER: &str = "ROUNDPEN_STORE_FD";

const LOOPBACK: &str = "127.0.0.1";

/// Reads one variable of the environment.
pub(super) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |value: String| {
            value
                .trim()
                .parse()
                .map_err(|_| anyhow!("{name}={value} in the environment is not a fitting number"))
        };
        self.text(name).map(parse).transpose()
    }

    pub fn required(&self, name: &str, beside: &str) -> Result<usize> {
        self.number(name)?.with_context(|| {
            format!("the environment has {beside} but no {name}; set both, or neither")
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Member {
    pub rank: usize,
    pub ranks: usize,
    pub local_rank: usize,
    pub local_ranks: usize,
    /// How many cores a scheduler has set aside for this rank alone.
    pub own_cores: Option<usize>,
    /// Whether our own launcher started it, and so holds the run folder.
    pub is_ours: bool,
    /// Whether its launcher has started it again after a failure.
    pub is_restart: bool,
    /// How many ranks, itself among them, its launcher ends once one has failed.
    pub(super) ranks_per_launcher: usize,
    /// The variable that gave the rank count.
    pub(super) told_by: &'static str,
    pub(super) host: String,
    pub(super) port: u16,
    /// Whether the launcher serves the store, as torchrun does, rather than rank 0.
    pub(super) launcher_serves: bool,
    pub(super) listener: Option<i32>,
}

impl Member {
    pub(super) fn alone() -> Self {
        Self {
            ranks: 1,
            local_ranks: 1,
            ranks_per_launcher: 1,
            host: LOOPBACK.into(),
            ..Self::default()
        }
    }

    /// This process's place, if a launcher started it.
    pub fn find(flags: &ClusterFlags) -> Result<Option<Self>> {
        let variables = Variables(&|name| std::env::var(name).ok());
        if variables.text("TORCHELASTIC_RUN_ID").is_some() {
            super::supervise::die_with_parent();
        }
        Self::from_variables(&variables, flags)
    }

    /// The innermost launcher counts, since torchrun and ours may run under srun or mpirun.
    pub(super) fn from_variables(
        variables: &Variables<'_>,
        flags: &ClusterFlags,
    ) -> Result<Option<Self>> {
        let found = match (torch_style(variables)?, open_mpi(variables)?) {
            (Some(member), _) | (None, Some(member)) => Some(member),
            (None, None) => slurm::member(variables, flags.nodes.map(usize::from))?,
        };
        let Some(mut member) = found else { return Ok(None) };
        let Self { rank, ranks, local_rank, local_ranks, told_by, .. } = member;
        ensure!(
            rank < ranks && local_rank < local_ranks && local_ranks <= ranks,
            "the environment makes this rank {rank} of {ranks} ({told_by}), and local rank {local_rank} of \
             {local_ranks}, which cannot be; ranks count from 0"
        );
        let named = (variables.text("MASTER_ADDR"), variables.number("MASTER_PORT")?);
        if let (Some(asked), false) = (&flags.master, member.is_ours) {
            let differs = named.0.as_ref().is_some_and(|host| *host != asked.host)
                || named.1.zip(asked.port).is_some_and(|(port, asked)| port != asked);
            if differs {
                let in_force = format!(
                    "MASTER_ADDR={} and MASTER_PORT={}",
                    named.0.unwrap_or_default(),
                    named.1.unwrap_or(0)
                );
                return contradiction(
                    &format!("--master {}", asked.host),
                    &in_force,
                    "drop --master",
                );
            }
        }
        let asked =
            flags.master.clone().map_or((None, None), |asked| (Some(asked.host), asked.port));
        let local = (ranks == local_ranks).then(|| LOOPBACK.to_owned());
        member.host = named.0.or(asked.0).or(local).unwrap_or(member.host);
        member.port = named.1.or(asked.1).unwrap_or(member.port);
        ensure!(
            !member.host.is_empty(),
            "{told_by} puts ranks on several nodes; add --master HOST, an address of rank 0's node"
        );
        Ok(Some(member))
    }

    /// Whether our launcher has just checked the input, and said all there is to say of it.
    pub fn is_checked(&self) -> bool {
        self.is_ours && !self.is_restart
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
        if self.is_ours {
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

fn contradiction<T>(asked: &str, in_force: &str, fix: &str) -> Result<T> {
    Err(anyhow::Error::msg(Contradiction(format!(
        "{asked} was asked for, but a launcher started this process with {in_force}. That cannot change \
         from inside one of its ranks; {fix}"
    ))))
}

/// Our own launcher, torchrun, and ranks that were started by hand.
fn torch_style(variables: &Variables<'_>) -> Result<Option<Member>> {
    let Some(ranks) = variables.number::<usize>("WORLD_SIZE")? else { return Ok(None) };
    let rank = variables.required("RANK", "WORLD_SIZE")?;
    let host = variables.text("MASTER_ADDR");
    let is_local = host.is_none_or(|host| host == LOOPBACK || host == "localhost");
    let local_rank = variables.number("LOCAL_RANK")?.unwrap_or(if is_local { rank } else { 0 });
    let restarts = variables.number::<u32>(RESTARTS)?;
    let guess = if is_local { ranks } else { local_rank.saturating_add(1) };
    let local_ranks = variables.number("LOCAL_WORLD_SIZE")?.unwrap_or(guess);
    let has_launcher = restarts.is_some() || variables.text("TORCHELASTIC_RUN_ID").is_some();
    Ok(Some(Member {
        rank,
        ranks,
        local_rank,
        local_ranks,
        own_cores: None,
        ranks_per_launcher: if has_launcher { local_ranks } else { 1 },
        is_ours: restarts.is_some(),
        is_restart: restarts
            .or(variables.number("TORCHELASTIC_RESTART_COUNT")?)
            .is_some_and(|count| count > 0),
        told_by: "WORLD_SIZE",
        host: String::new(),
        port: super::cluster::DEFAULT_PORT,
        launcher_serves: restarts.is_none()
            && variables.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True"),
        listener: variables.number(LISTENER)?,
    }))
}

fn open_mpi(variables: &Variables<'_>) -> Result<Option<Member>> {
    const SIZE: &str = "OMPI_COMM_WORLD_SIZE";
    let Some(ranks) = variables.number(SIZE)? else { return Ok(None) };
    Ok(Some(Member {
        rank: variables.required("OMPI_COMM_WORLD_RANK", SIZE)?,
        ranks,
        local_rank: variables.required("OMPI_COMM_WORLD_LOCAL_RANK", SIZE)?,
        local_ranks: variables.required("OMPI_COMM_WORLD_LOCAL_SIZE", SIZE)?,
        ranks_per_launcher: ranks,
        told_by: SIZE,
        port: port_of_job(
            ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"].map(|name| variables.text(name)),
        ),
        ..Member::default()
    }))
}

/// A port that a job's ranks all arrive at, below those that Linux hands out by itself.
pub(super) fn port_of_job(job: impl Hash) -> u16 {
    let mut hasher = DefaultHasher::new();
    job.hash(&mut hasher);
    15_000 + (hasher.finish() % 14_000) as u16
}

#[cfg(test)]
pub(super) fn read(environment: &str, flags: &ClusterFlags) -> Result<Option<Member>> {
    let pairs = || environment.split_whitespace().filter_map(|pair| pair.split_once('='));
    Member::from_variables(
        &Variables(&|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into())),
        flags,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const MPI: &str = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1";

    #[test]
    fn mpi_on_several_nodes_needs_a_master() {
        assert!(read(MPI, &ClusterFlags::default()).unwrap_err().to_string().contains("--master"));
        let flags = ClusterFlags {
            master: Some("[fe80::1]:80".parse().unwrap()),
            ..ClusterFlags::default()
        };
        let member = read(MPI, &flags).unwrap().unwrap();
        assert_eq!(
            (member.rank, member.local_rank, member.host.as_str(), member.port),
            (3, 1, "fe80::1", 80)
        );
    }

    #[test]
    fn a_broken_environment_is_refused() {
        for (environment, expected) in [
            ("WORLD_SIZE=2", "no RANK"),
            ("WORLD_SIZE=2 RANK=2", "rank 2 of 2"),
            ("WORLD_SIZE=two RANK=0", "WORLD_SIZE=two"),
        ] {
            let message = read(environment, &ClusterFlags::default()).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
