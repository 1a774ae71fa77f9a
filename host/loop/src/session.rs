//! The parts of one run on one rank, and how hooks and the model are told of its events.

use anyhow::{Result, ensure};
use roundpen_core::config::TrainingConfig;
use roundpen_core::engine::{Engine, EngineState, Selection};
use roundpen_core::plugin::{Details, EventKind, Requests};
use roundpen_core::profile::Profiler;
use roundpen_core::progress::Progress;
use roundpen_core::tracking::TrackerHandle;

use crate::cadence;
use crate::checkpoint;
use crate::checkpointer::Checkpointer;
use crate::evaluator::Evaluator;
use crate::freezing::FrozenGroups;
use crate::hooks::{Answers, Hooks};
use crate::interruption::Fallback;
use crate::listener;
use crate::metric_log::MetricLog;
use crate::peers::Peers;
use crate::schedulers::Schedulers;
use crate::step_results::StepResults;
use crate::stop::StopPolicy;
use crate::training_data::TrainingData;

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

/// Borrows only the fields that hooks can see. A method would borrow the engine too.
macro_rules! events {
    ($session:ident) => {
        $crate::hooks::Events {
            hooks: &mut $session.hooks,
            peers: &mut $session.peers,
            log: &mut $session.log,
            progress: &$session.progress,
            groups: $session.schedulers.groups(),
            frozen: &$session.frozen.wanted,
        }
    };
}
pub(crate) use events;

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
        due.filter(|&optimizer| self.frozen.has_trainable_groups(optimizer)).collect()
    }

    /// Tells the hooks of an event, and acts on their answers.
    pub(crate) fn emit(&mut self, kind: EventKind, details: Details<'_>) -> Result<()> {
        if !self.hooks.has_subscriber(kind) {
            return Ok(());
        }
        // After a failure the other ranks may be gone.
        if kind != EventKind::Failure {
            self.synchronize()?;
        }
        let may_pin = kind.allowed_requests().contains(Requests::KEEP);
        let current =
            may_pin.then(|| checkpoint::name_at(self.progress.step, self.accumulation.batches));
        let details = Details { checkpoint: current.as_deref().or(details.checkpoint), ..details };
        let answers = events!(self).emit(kind, details, &*self.engine.tensors())?;
        self.apply_answers(answers)
    }

    pub(crate) fn apply_answers(
        &mut self,
        Answers { mut requests, pins, frozen }: Answers,
    ) -> Result<()> {
        self.frozen.record_requests(frozen);
        if requests.take(Requests::STOP) {
            self.stop.request_stop();
            self.checkpointer.has_unsaved_work = true;
        }
        self.checkpointer.is_due |= requests.take(Requests::SAVE);
        self.requests |= requests;
        for (hook, names) in pins {
            let current = checkpoint::name_at(self.progress.step, self.accumulation.batches);
            if names.contains(&current) && self.accumulation.is_empty() {
                self.checkpointer.is_due = true;
            } else if names.contains(&current) {
                let weights = EngineState {
                    averaged: self.engine.averaged_weights(Selection::Checkpoint),
                    ..EngineState::of_weights(self.engine.weights(Selection::Checkpoint))
                };
                self.checkpointer.save(current, weights, None, &self.log.journal, true)?;
            }
            self.checkpointer.pins.insert(hook, names);
        }
        Ok(())
    }

    pub(crate) fn notify_model(&mut self, kind: EventKind) -> Result<()> {
        self.send_values_to_model()?;
        let (event, seen) =
            ((kind, listener::place_of(&self.progress)), (self.log.latest(), "train"));
        let reported = listener::notify(self.engine.listener(), event, seen, &mut self.peers)?;
        self.log.write_results(reported)?;
        self.sync_manual_optimization()
    }

    /// Gives the model the named values, if schedulers have changed any.
    pub(crate) fn send_values_to_model(&mut self) -> Result<()> {
        self.schedulers.take_new_values().map_or(Ok(()), |values| self.engine.set_values(values))
    }

    /// Collective, in manual optimization, after the model's own code has run: reads the values that
    /// it set on its optimizers, steps the schedulers as it asked, and gives it the new values.
    pub(crate) fn sync_manual_optimization(&mut self) -> Result<()> {
        let Some(model) = self.engine.manual_optimization() else { return Ok(()) };
        let (values, moves) = model.take_moves()?;
        if !self.schedulers.is_empty() {
            let own: Vec<_> = moves.iter().map(|own| own.scheduler.as_str()).collect();
            let all = self.peers.ranks.all_gather(&serde_json::to_vec(&(&own, &values))?)?;
            ensure!(
                all.iter().all(|other| *other == all[0]),
                "step {}: the ranks have moved their schedulers differently; call step() on every rank \
                 alike, and give a scheduler only metrics that are the same on all",
                self.progress.step
            );
        }
        self.schedulers.follow(values, &moves, &mut self.progress, self.log.latest())?;
        model.set_groups(self.schedulers.groups())
    }

    /// Tells the journal and the other ranks where this one is.
    pub(crate) fn note_place(&self) {
        self.log.journal.set_position(self.progress.step, self.progress.epoch);
        self.peers.ranks.note_place("training", self.progress.step);
    }
}

/// The batches whose gradients the next step will apply. Checkpoints fall where there are none.
#[derive(Default)]
pub(crate) struct Accumulation {
    pub batches: u64,
    /// The latest batch's index in its epoch, and the number of its split.
    pub latest: Option<u64>,
    pub split: Option<u64>,
}

impl Accumulation {
    pub fn is_empty(&self) -> bool {
        self.batches == 0
    }
}
