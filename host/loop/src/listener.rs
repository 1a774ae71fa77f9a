//! Tells a model that follows the run of its events.

use anyhow::Result;
use roundpen_core::engine::{Listener, Place};
use roundpen_core::metrics::{Metrics, Sums};
use roundpen_core::plugin::EventKind;
use roundpen_core::progress::Progress;

use crate::peers::Peers;

pub(crate) fn place_of(progress: &Progress) -> Place {
    Place { step: progress.step, epoch: progress.epoch, ..Place::default() }
}

/// Collective: gives what the model reports for `event`, under `prefix`, as a mean over ranks.
pub(crate) fn notify(
    listener: Option<&dyn Listener>,
    (event, place): (EventKind, Place),
    (metrics, prefix): (&Metrics, &str),
    peers: &mut Peers,
) -> Result<Metrics> {
    let Some(listener) = listener else { return Ok(Metrics::new()) };
    listener.note_place(place);
    let mut sums = Sums::default();
    for (name, value) in listener.notify(event, metrics)? {
        sums.add(&format!("{prefix}/{name}"), value, 1.0);
    }
    Ok(peers.all_reduce(sums)?.means().map(|(name, mean)| (name.into(), mean)).collect())
}
