//! Finds this process's place among the ranks in the environment that its launcher gave it.

use anyhow::{Result, ensure};

use super::environment::{LISTENER, RESTARTS, Variables, port_of_job};
use super::flags::{ClusterFlags, DEFAULT_PORT};
use super::member::{LOOPBACK, Member, contradiction};
use super::slurm;

/// This process's place, if a launcher started it.
pub(crate) fn member(flags: &ClusterFlags) -> Result<Option<Member>> {
    let variables = Variables(&|name| std::env::var(name).ok());
    if variables.text("TORCHELASTIC_RUN_ID").is_some() {
        super::supervise::die_with_parent();
    }
    from_variables(&variables, flags)
}

/// The innermost launcher counts, since torchrun and ours may run under srun or mpirun.
fn from_variables(variables: &Variables<'_>, flags: &ClusterFlags) -> Result<Option<Member>> {
    let found = match (torch_style(variables)?, open_mpi(variables)?) {
        (Some(member), _) | (None, Some(member)) => Some(member),
        (None, None) => slurm::member(variables, flags.nodes.map(usize::from))?,
    };
    let Some(mut member) = found else { return Ok(None) };
    let Member { rank, ranks, local_rank, local_ranks, told_by, .. } = member;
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
            return contradiction(&format!("--master {}", asked.host), &in_force, "drop --master");
        }
    }
    let asked = flags.master.clone().map_or((None, None), |asked| (Some(asked.host), asked.port));
    let local = (ranks == local_ranks).then(|| LOOPBACK.to_owned());
    member.host = named.0.or(asked.0).or(local).unwrap_or(member.host);
    member.port = named.1.or(asked.1).unwrap_or(member.port);
    ensure!(
        !member.host.is_empty(),
        "{told_by} puts ranks on several nodes; add --master HOST, an address of rank 0's node"
    );
    Ok(Some(member))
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
        port: DEFAULT_PORT,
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

#[cfg(test)]
pub(super) fn read(environment: &str, flags: &ClusterFlags) -> Result<Option<Member>> {
    let pairs = || environment.split_whitespace().filter_map(|pair| pair.split_once('='));
    from_variables(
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
