//! The environment of a process that `mpirun` or `mpiexec` started. No MPI library is involved.

use anyhow::{Result, ensure};

use super::ancestors::ancestors;
use super::environment::{Variables, port_of_job};
use super::member::Member;

const PMI_SIZE: &str = "PMI_SIZE";

pub(super) fn open_mpi(variables: &Variables<'_>) -> Result<Option<Member>> {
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

/// Hydra, the `mpiexec` of MPICH and of the MPIs that derive from it.
pub(super) fn hydra(variables: &Variables<'_>) -> Result<Option<Member>> {
    const LOCAL_SIZE: &str = "MPI_LOCALNRANKS";
    let Some(local_ranks) = variables.number(LOCAL_SIZE)? else { return Ok(None) };
    let member = pmi(variables)?;
    ensure!(
        member.is_some() || variables.text("PMI_PORT").is_none(),
        "mpiexec -pmi-port does not tell a process how many ranks there are; drop -pmi-port"
    );
    let Some(member) = member else { return Ok(None) };
    let local_rank = variables.required("MPI_LOCALRANKID", LOCAL_SIZE)?;
    Ok(Some(Member { local_rank, local_ranks, ..member }))
}

/// Any launcher that speaks PMI. It does not say which ranks share a node, so all are taken to.
pub(super) fn pmi(variables: &Variables<'_>) -> Result<Option<Member>> {
    let Some(ranks) = variables.number(PMI_SIZE)? else { return Ok(None) };
    let rank = variables.required("PMI_RANK", PMI_SIZE)?;
    // No variable names the job, but Hydra's proxies on all nodes report to one address.
    let job = ancestors().find_map(|process| process.argument_after("--control-port"));
    Ok(Some(Member {
        rank,
        ranks,
        local_rank: rank,
        local_ranks: ranks,
        // Hydra ends the others when a rank is killed, but not when it exits with an error.
        ranks_per_launcher: 1,
        told_by: PMI_SIZE,
        port: port_of_job(job),
        ..Member::default()
    }))
}
