//! Finds this process's place among the ranks in the environment that its launcher gave it.

use anyhow::{Result, ensure};

use super::environment::{LISTENER, RESTARTS, Variables};
use super::flags::{ClusterFlags, DEFAULT_PORT};
use super::member::{LOOPBACK, Member, contradiction};
use super::{mpi, slurm};

/// This process's place, if a launcher started it.
pub(crate) fn member(flags: &ClusterFlags) -> Result<Option<Member>> {
    let variables = Variables(&|name| std::env::var(name).ok());
    if variables.text("TORCHELASTIC_RUN_ID").is_some() {
        super::supervise::die_with_parent();
    }
    from_variables(&variables, flags)
}

fn from_variables(variables: &Variables<'_>, flags: &ClusterFlags) -> Result<Option<Member>> {
    let Some(mut member) = innermost(variables, flags)? else { return Ok(None) };
    let Member { rank, ranks, local_rank, local_ranks, told_by, .. } = member;
    ensure!(
        rank < ranks && local_rank < local_ranks && local_ranks <= ranks,
        "the environment makes this rank {rank} of {ranks} ({told_by}), and local rank {local_rank} of \
             {local_ranks}, which cannot be; ranks count from 0"
    );
    let named = (variables.text("MASTER_ADDR"), variables.number("MASTER_PORT")?);
    if let (Some(asked), false) = (&flags.master, member.has_our_launcher) {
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
        "{told_by} puts ranks on several nodes; give an address of rank 0's node as --master, or in \
         MASTER_ADDR"
    );
    Ok(Some(member))
}

/// The innermost launcher counts, since torchrun and ours may run under srun or mpiexec.
fn innermost(variables: &Variables<'_>, flags: &ClusterFlags) -> Result<Option<Member>> {
    let outer = mpi_or_slurm(variables, flags);
    if variables.text("RANK").is_none()
        && (!matches!(outer, Ok(None)) || variables.text("SLURM_JOB_ID").is_some())
    {
        let exported_ranks = variables.number("WORLD_SIZE")?;
        return Ok(outer?.map(|member| Member { exported_ranks, ..member }));
    }
    let Some(inner) = torch_style(variables)? else { return outer };
    // A batch script that exports RANK gives every task the same one, and a wrapper that sets it
    // for each task often leaves the rest to be guessed. The outer launcher knows better then.
    let is_complete = ["LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"]
        .iter()
        .all(|name| variables.text(name).is_some());
    let knows_better = |outer: &Member| {
        let is_this_task = is_complete && outer.rank == inner.rank;
        outer.ranks == inner.ranks && !is_this_task && !has_launcher(variables)
    };
    let outer = outer.ok().flatten().filter(knows_better);
    Ok(Some(outer.map_or(inner, |outer| Member { has_whole_node: false, ..outer })))
}

/// `mpiexec` may use srun to reach the nodes, and `srun --mpi=pmi2` sets PMI's variables too.
fn mpi_or_slurm(variables: &Variables<'_>, flags: &ClusterFlags) -> Result<Option<Member>> {
    if let Some(member) = mpi::open_mpi(variables)? {
        return Ok(Some(member));
    }
    let member = match mpi::hydra(variables)? {
        None if variables.text("SLURM_STEP_NUM_TASKS").is_some() => {
            slurm::member(variables, flags)?
        }
        None => mpi::pmi(variables)?,
        found => found,
    };
    Ok(member.filter(|member| !flags.are_launchers(member.ranks)))
}

/// Whether our own launcher or torchrun started this process.
fn has_launcher(variables: &Variables<'_>) -> bool {
    variables.text(RESTARTS).or(variables.text("TORCHELASTIC_RUN_ID")).is_some()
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
    Ok(Some(Member {
        rank,
        ranks,
        local_rank,
        local_ranks,
        ranks_per_launcher: if has_launcher(variables) { local_ranks } else { 1 },
        has_our_launcher: restarts.is_some(),
        is_restart: restarts
            .or(variables.number("TORCHELASTIC_RESTART_COUNT")?)
            .is_some_and(|count| count > 0),
        told_by: "WORLD_SIZE",
        host: String::new(),
        port: DEFAULT_PORT,
        launcher_serves: restarts.is_none()
            && variables.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True"),
        listener: variables.number(LISTENER)?,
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
    fn the_launcher_that_started_each_process_counts() {
        let step =
            "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[1-2] SLURM_LOCALID=0";
        let first = format!("{step} SLURM_PROCID=0");
        let third = format!("{step} SLURM_PROCID=2 SLURM_NODEID=1");
        let hydra = "PMI_SIZE=6 PMI_RANK=5 MPI_LOCALNRANKS=3 MPI_LOCALRANKID=2 MASTER_ADDR=n1";
        let by_hand = "WORLD_SIZE=4 LOCAL_RANK=0 MASTER_ADDR=n1 MASTER_PORT=1";
        // The rank and the number of ranks, then the same on the node.
        for (environment, expected) in [
            (hydra.to_owned(), Some([5, 6, 2, 3])),
            (format!("{hydra} {third}"), Some([5, 6, 2, 3])),
            (format!("{hydra} WORLD_SIZE=6"), Some([5, 6, 2, 3])),
            ("PMI_SIZE=2 PMI_RANK=1".into(), Some([1, 2, 1, 2])),
            (format!("{third} PMI_SIZE=4 PMI_RANK=2"), Some([2, 4, 0, 2])),
            (format!("{third} WORLD_SIZE=4"), Some([2, 4, 0, 2])),
            (format!("{third} WORLD_SIZE=16"), Some([2, 4, 0, 2])),
            (format!("{third} WORLD_SIZE=4 RANK=2"), Some([2, 4, 0, 2])),
            (format!("{third} {by_hand} RANK=0"), Some([2, 4, 0, 2])),
            (format!("{third} {by_hand} RANK=2"), Some([2, 4, 0, 1])),
            (format!("{third} {by_hand} RANK=3 TORCHELASTIC_RUN_ID=1"), Some([3, 4, 0, 1])),
            ("PMI_SIZE=1 PMI_RANK=0".into(), None),
            ("SLURM_JOB_ID=7 WORLD_SIZE=4".into(), None),
            (format!("{first} SLURM_PTY_PORT=1"), None),
            (format!("{first} SLURM_PTY_PORT=1 PMI_SIZE=4 PMI_RANK=0"), None),
            (format!("{first} SLURM_PTY_PORT=1 {by_hand} RANK=1"), Some([1, 4, 0, 1])),
            (format!("{third} SLURM_PTY_PORT=1"), Some([2, 4, 0, 2])),
        ] {
            let member = read(&environment, &ClusterFlags::default()).unwrap();
            let place = member.map(|m| [m.rank, m.ranks, m.local_rank, m.local_ranks]);
            assert_eq!(place, expected, "{environment}");
        }
    }

    #[test]
    fn a_broken_environment_is_refused() {
        for (environment, expected) in [
            ("WORLD_SIZE=2", "no RANK"),
            ("MPI_LOCALNRANKS=2 PMI_PORT=n1:1 PMI_ID=0", "drop -pmi-port"),
            ("WORLD_SIZE=2 RANK=2", "rank 2 of 2"),
            ("WORLD_SIZE=two RANK=0", "WORLD_SIZE=two"),
        ] {
            let message = read(environment, &ClusterFlags::default()).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
