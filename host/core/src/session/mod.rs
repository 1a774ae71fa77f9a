//! One run on one rank: the training loop and all that it drives.
//!
//! [`fit`](Session::fit) has the loop itself. Every decision in it rests on values that all ranks
//! have agreed on, so ranks make the same collective calls in the same order.

mod cadence;
mod closing;
mod evaluation;
mod fit;
mod hooks;
mod meeting;
mod opening;
mod prediction;
mod report;
mod resume;
mod saving;
mod schedulers;
mod state;
#[cfg(test)]
mod tests;
mod update;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use cadence::check_cadence;
pub use evaluation::Split;
pub use opening::compare_ranks;
pub use report::{Watcher, format_metrics};
pub use resume::check_resume;
pub(crate) use state::State;

use crate::checkpoint::{Checkpoint, Writer};
use crate::config::{PluginConfig, RunConfig};
use crate::data::{Scorer, Sources};
use crate::engine::Engine;
use crate::logging::LogMemory;
use crate::plugin::{Hook, Requests, Scheduler};
use crate::profile::Profiler;
use crate::ranks::Ranks;
use crate::tracking::{TrackerEntry, TrackerHandle, Tracking};

/// A run's plugins, loaded, each with its entry in the run file.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Plugins {
    pub schedulers: Vec<(PluginConfig, Box<dyn Scheduler>)>,
    pub hooks: Vec<(PluginConfig, Box<dyn Hook>)>,
    pub trackers: Vec<TrackerEntry>,
}

/// What a session is made from.
pub struct Setup<'a> {
    /// The settings.
    pub config: &'a RunConfig,
    /// This node's run folder, whose lock the main rank holds. Without one, nothing is written.
    pub out: Option<PathBuf>,
    /// The model and its optimizers.
    pub engine: &'a mut dyn Engine,
    /// The other ranks.
    pub ranks: Arc<dyn Ranks>,
    /// The data.
    pub sources: Sources,
    /// The metrics over whole sets, if there are any.
    pub scorer: Option<Box<dyn Scorer>>,
    /// The plugins.
    pub plugins: Plugins,
    /// On the main rank, the checkpoint to go on from.
    pub checkpoint: Option<Checkpoint>,
    /// Set, by a signal for instance, to make all ranks save and stop.
    pub interrupt: Arc<AtomicBool>,
    /// Shows progress.
    pub watcher: Option<Box<dyn Watcher>>,
    /// Whether to time each stage and plugin.
    pub profile: bool,
    /// Whether there is a journal. Without one, trackers keep their names and take nothing.
    pub tracks: bool,
}

/// One run on one rank.
pub struct Session<'a> {
    config: &'a RunConfig,
    out: Option<PathBuf>,
    engine: &'a mut dyn Engine,
    ranks: Arc<dyn Ranks>,
    sources: Sources,
    scorer: Option<Box<dyn Scorer>>,
    hooks: Vec<hooks::Slot>,
    schedulers: Vec<schedulers::Slot>,
    /// Taken when the run ends.
    tracking: Option<Tracking>,
    trackers: TrackerHandle,
    writer: Writer,
    interrupt: Arc<AtomicBool>,
    profiler: Profiler,
    said: LogMemory,
    report: report::Report,

    /// What checkpoints keep.
    state: State,
    /// The checkpoint that is yet to be taken up.
    checkpoint: Option<Checkpoint>,
    window: update::Window,
    /// Agreed requests that are yet to be met.
    requests: Requests,
    /// Whether any rank was told to save and stop.
    interrupted: bool,
    /// Whether anything has happened since the last checkpoint.
    unsaved: bool,
    /// What hooks report during an evaluation pass, on this rank.
    reported: crate::metrics::Sums,
}

impl Session<'_> {
    /// The handle through which this rank logs to the run's trackers.
    pub fn trackers(&self) -> &TrackerHandle {
        &self.trackers
    }

    fn is_main(&self) -> bool {
        self.ranks.rank() == 0
    }

    /// The run folder, on the rank that writes its weights and summary.
    fn main_folder(&self) -> Option<PathBuf> {
        self.out.clone().filter(|_| self.is_main())
    }

    fn tracking(&self) -> &Tracking {
        self.tracking.as_ref().expect("tracking lasts until the session is consumed")
    }

    /// Tells the journal and the other ranks where this one is.
    fn note_place(&self, activity: &'static str) {
        let progress = &self.state.progress;
        self.tracking().set_position(progress.step, progress.epoch);
        self.ranks.note_place(activity, progress.step);
    }
}
