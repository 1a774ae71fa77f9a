//! The parts of one run on one rank.

use anyhow::Result;
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Source;
use roundpen_core::engine::Engine;
use roundpen_core::plugin::Requests;
use roundpen_core::profile::Profiler;
use roundpen_core::progress::Progress;
use roundpen_core::tracking::TrackerHandle;

use crate::batches::{EmptyBatchWarning, Position};
use crate::cadence;
use crate::checkpointer::Checkpointer;
use crate::evaluator::Evaluator;
use crate::freezing::FrozenGroups;
use crate::hooks::Hooks;
use crate::interruption::Fallback;
use crate::metric_log::MetricLog;
use crate::peers::Peers;
use crate::schedulers::Schedulers;
use crate::splits::Splits;
use crate::step_results::StepResults;
use crate::stop::StopPolicy;

/// One run on one rank.
pub struct Session<'a> {
    pub(crate) config: &'a TrainingConfig,
    pub(crate) engine: &'a mut dyn Engine,
    pub(crate) peers: Peers,
    pub(crate) data: TrainingData,
    pub(crate) progress: Progress,
    pub(crate) accumulation: Accumulation,
    pub(crate) results: StepResults,
    pub(crate) hooks: Hooks,
    /// What hooks have asked for, and the loop is yet to do.
    pub(crate) requests: Requests,
    pub(crate) schedulers: Schedulers,
    pub(crate) frozen: FrozenGroups,
    pub(crate) log: MetricLog,
    pub(crate) evaluator: Evaluator,
    pub(crate) checkpointer: Checkpointer,
    pub(crate) fallback: Fallback,
    pub(crate) stop: StopPolicy,
    pub(crate) profiler: Profiler,
}

impl Session<'_> {
    /// The handle through which this rank logs to the run's trackers.
    pub fn trackers(&self) -> &TrackerHandle {
        self.log.trackers()
    }

    /// The positions of the optimizers that take part in the current step.
    pub(crate) fn optimizers_due(&self) -> Vec<usize> {
        if self.engine.manual_optimization().is_some() {
            return vec![0];
        }
        let due = cadence::optimizers_due(self.config, self.progress.step);
        due.filter(|&optimizer| self.frozen.leaves_work_for(optimizer)).collect()
    }
}

/// The training set, and how far the current epoch has come in it.
pub(crate) struct TrainingData {
    pub source: Option<Box<dyn Source>>,
    /// Whether the current epoch has had its `epoch-start`.
    pub in_epoch: bool,
    /// After the last batch that is wholly used up.
    pub position: Position,
    pub splits: Splits,
    pub empty_batches: EmptyBatchWarning,
}

impl TrainingData {
    /// `None` for a stream, and where nothing is trained.
    pub fn samples(&self) -> Option<usize> {
        self.source.as_ref().and_then(|source| source.rows())
    }

    /// This rank's state of the training set.
    pub fn save(&mut self) -> Result<Vec<u8>> {
        if let Some(state) = &self.splits.data_state {
            return Ok(state.clone());
        }
        let used = match self.position {
            Position::StreamV1 { batches, .. } => batches,
            _ => 0,
        };
        let used = self.in_epoch.then_some(used);
        self.source.as_mut().map_or(Ok(Vec::new()), |source| source.save(used))
    }
}

/// The batches whose gradients the next step will apply. Checkpoints fall where there are none.
#[derive(Default)]
pub(crate) struct Accumulation {
    pub batches: u64,
    /// The number of the latest in its epoch, and of its split.
    pub latest: Option<u64>,
    pub split: Option<u64>,
}

impl Accumulation {
    pub fn is_empty(&self) -> bool {
        self.batches == 0
    }
}
