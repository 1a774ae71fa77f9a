//! Copies the run's state for checkpoints, and writes its final weights.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::Session;
use crate::checkpoint::{self, Bytes, Job, RankState, Saved};
use crate::engine::Capture;
use crate::plugin::{Details, EventKind, Requests};
use crate::weights;

impl Session<'_> {
    /// Collective, between windows.
    pub(super) fn save_if_due(&mut self) -> Result<()> {
        self.writer.check()?;
        if self.requests.contains(Requests::SAVE) { self.save(Capture::Copy) } else { Ok(()) }
    }

    /// Collective, between windows: another thread writes the state, and is waited for unless it has
    /// a copy.
    pub(super) fn save(&mut self, capture: Capture) -> Result<()> {
        self.take_request(Requests::SAVE);
        self.unsaved = false;
        if self.out.is_none() {
            return Ok(());
        }
        self.settle()?;
        self.note_place("saving a checkpoint");
        let name = checkpoint::name_at(self.state.progress.step, 0);
        let span = self.profiler.span("checkpoint");
        // Waiting first keeps one copy of the weights in memory, not two.
        self.writer.wait()?;
        let own = serde_json::to_vec(&self.rank_state()?)?;
        let ranks = self.ranks.all_gather(&own)?;
        if let Some(snapshot) = self.engine.snapshot(capture)? {
            // An aborted NCCL collective lets the GPU go on with whatever was in its buffer.
            self.ranks.check()?;
            self.state.seconds = self.report.seconds();
            let saved = Saved {
                run_id: self.trackers.run().id.clone(),
                settings: self.config.comparable()?,
                model: self.engine.identity(),
                rows_per_update: self.config.rows_per_update(),
                training_rows: self.sources.train.as_ref().and_then(|set| set.rows()),
                state: self.state.clone(),
                engine: snapshot.extra,
                schedulers: self.scheduler_states()?,
                ranks: ranks
                    .iter()
                    .map(|bytes| serde_json::from_slice(bytes))
                    .collect::<Result<_, _>>()?,
            };
            let (rest, sync_journal) =
                (Some((snapshot.optimizer, saved)), self.tracking().syncer());
            self.writer.start(Job {
                name: name.clone(),
                weights: snapshot.weights,
                rest,
                sync_journal,
            })?;
            if capture == Capture::Borrow {
                self.writer.wait()?;
            }
        }
        drop(span);
        self.emit(
            EventKind::CheckpointSaved,
            Details { checkpoint: Some(&name), ..Details::default() },
        )
    }

    fn rank_state(&mut self) -> Result<RankState> {
        let place = self.place();
        let mut hooks = BTreeMap::new();
        for slot in &mut self.hooks {
            let state = slot.call(place, |hook| hook.save())?;
            hooks.extend(state.map(|state| (slot.name.clone(), Bytes(state))));
        }
        Ok(RankState { journal: self.tracking().mark(), hooks })
    }

    fn scheduler_states(&mut self) -> Result<BTreeMap<String, Bytes>> {
        let count = self.schedulers.len();
        let state = |position: usize| {
            let state = self.call_scheduler(position, |scheduler, _| scheduler.save())?;
            Ok((self.schedulers[position].name.clone(), Bytes(state)))
        };
        (0..count).map(state).collect()
    }

    /// Spares the checkpoints that the hook at `position` names, and saves this moment if it is one.
    pub(super) fn keep(&mut self, position: usize, names: Vec<String>) -> Result<()> {
        let name = checkpoint::name_at(self.state.progress.step, self.window.batches);
        let wants_this = names.contains(&name);
        self.state.kept.insert(self.hooks[position].name.clone(), names);
        if wants_this && self.window.is_empty() {
            self.requests |= Requests::SAVE;
        } else if wants_this && self.main_folder().is_some() {
            // Inside a window there is nothing to resume from, but these are the weights as scored.
            self.writer.wait()?;
            let (weights, sync_journal) =
                (self.engine.snapshot_weights()?, self.tracking().syncer());
            self.writer.start(Job { name, weights, rest: None, sync_journal })?;
        }
        Ok(())
    }

    /// `relied_on` is what the last checkpoint spares, which a resume would look for.
    pub(super) fn save_final_weights(&mut self, relied_on: &BTreeSet<String>) -> Result<()> {
        let Some(out) = self.main_folder() else { return Ok(()) };
        let _span = self.profiler.span("checkpoint");
        self.writer.prune(&(&self.state.spared() | relied_on))?;
        let weights = self.engine.final_weights().context("cannot copy the final weights")?;
        weights::save(&weights, &out.join("model.safetensors"))
    }
}
