//! What a journal's reader needs of a tracker.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::record::Record;
use super::replay::ReplayRequest;
use crate::run::RunInfo;

/// Why a tracker did not take its records.
#[derive(Debug)]
pub enum TrackerError {
    /// The same records will be offered again; this never disables the tracker.
    Retry {
        /// What went wrong.
        cause: String,
        /// How long the service asked us to wait, as in HTTP's `Retry-After`.
        after: Option<Duration>,
    },
    /// The instance is dropped, and a new one starts from the last saved state.
    Fatal(anyhow::Error),
}

impl From<anyhow::Error> for TrackerError {
    fn from(error: anyhow::Error) -> Self {
        Self::Fatal(error)
    }
}

/// One running instance of a tracker. It lives on its own thread.
pub trait Tracker {
    /// Takes the next records, in order. Each arrives at least once.
    fn write(&mut self, records: &[Record]) -> Result<(), TrackerError>;

    /// How often it wants [`Tracker::heartbeat`] called, if at all. It may change with any call.
    fn heartbeat_interval(&mut self) -> Option<Duration> {
        None
    }

    /// Called between batches, whether or not records come.
    fn heartbeat(&mut self) -> Result<(), TrackerError> {
        Ok(())
    }

    /// Its state after the records taken so far, which is stored together with its position.
    fn save(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Called when no more records will come to this instance.
    fn close(&mut self) -> Result<(), TrackerError> {
        Ok(())
    }
}

/// Starts instances of one tracker.
pub trait TrackerFactory: Send {
    /// Starts one, from a saved `state` if there is one. `out` is this node's run folder, which
    /// holds the files that records name. The instance may keep `replay`, to ask for the journal again.
    fn open(
        &self,
        run: &RunInfo,
        out: &Path,
        state: Option<&[u8]>,
        replay: &ReplayRequest,
    ) -> Result<Box<dyn Tracker>, TrackerError>;

    /// Whether it can write nowhere but in its folder. If the folder is then deleted, the
    /// tracker can start afresh without repeating anything elsewhere.
    fn writes_only_files(&self) -> bool {
        false
    }
}

/// One of a run's trackers.
pub struct TrackerEntry {
    /// Unique in the run.
    pub name: String,
    /// Whether every rank has an instance, and not the main rank alone.
    pub all_ranks: bool,
    /// Starts its instances.
    pub factory: Box<dyn TrackerFactory>,
}

impl TrackerEntry {
    pub(super) fn runs_on(&self, rank: usize) -> bool {
        rank == 0 || self.all_ranks
    }
}
