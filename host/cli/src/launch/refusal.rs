//! Reports one node's bad input to the other ranks, which would otherwise wait for it.

use anyhow::{Error, Result};
use roundpen_core::config::TrainerConfig;
use roundpen_core::logging;
use roundpen_core::ranks::Refusal;
use roundpen_torch::{Group, Hardware};

use super::cluster::Cluster;
use super::detect;
use super::flags::ClusterFlags;
use super::member::{Contradiction, Member};
use crate::signals;
use crate::world::World;

/// Takes `error` to the ranks' rendezvous, unless they know of it or cannot be found.
pub(crate) fn tell_other_ranks(error: &Error, flags: &ClusterFlags, trainer: &TrainerConfig) {
    if error.is::<Refusal>() || error.is::<Contradiction>() || World::get().is_some() {
        return;
    }
    if let Err(error) = tell(format!("{error:#}"), flags, trainer) {
        tracing::debug!("cannot tell the other ranks: {error:#}");
    }
}

fn tell(cause: String, flags: &ClusterFlags, trainer: &TrainerConfig) -> Result<()> {
    let gpus = || Hardware::choose(trainer).map_or(0, |hardware| hardware.gpus);
    let member = match detect::member(flags)? {
        Some(task) if task.has_whole_node => Cluster::for_task(&task, trainer, gpus(), 0)?
            .map_or(Ok(task), |cluster| cluster.first_member())?,
        Some(member) => member,
        None if flags.nodes.unwrap_or(1) == 1 => return Ok(()),
        None => Cluster::new(flags, trainer, gpus())?.first_member()?,
    };
    let Member { rank, ranks, ranks_per_launcher, .. } = member;
    if ranks_per_launcher >= ranks {
        return Ok(());
    }
    let rendezvous = member.rendezvous(trainer.timeout.0)?;
    signals::stop_catching();
    logging::set_quiet(false);
    tracing::info!(
        audience = "all",
        "waiting up to {} for the other ranks, to tell them; Ctrl-C quits",
        trainer.timeout
    );
    Group::refuse(&rendezvous, Refusal { rank, cause, ranks_per_launcher });
    Ok(())
}
