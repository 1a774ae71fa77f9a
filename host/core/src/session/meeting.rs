//! How ranks agree: in a meeting of their own, or through the rider of the gradient reduction.

use std::sync::atomic::Ordering;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Session;
use crate::engine::Rider;
use crate::logging;
use crate::metrics::{Sum, Sums};
use crate::plugin::Requests;

/// What a rank brings to a meeting, and what all take away.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Notes {
    pub requests: Requests,
    pub sums: Sums,
    pub keep: Option<Vec<String>>,
    pub interrupted: bool,
    /// Log lines for rank order. They ride along, so logging never makes a rank wait.
    pub lines: Vec<String>,
}

// The rider's places. Those from `METRICS` on hold a total and a weight for each agreed name.
const INTERRUPTED: usize = 0;
const OUT_OF_TIME: usize = 1;
const WANTS_MEETING: usize = 2;
const METRICS: usize = 4;
const METRIC_PLACES: usize = (size_of::<Rider>() / size_of::<f32>() - METRICS) / 2;

impl Session<'_> {
    /// Collective: merges all ranks' notes. One rank's request or signal binds all.
    pub(super) fn meet(&mut self, mut own: Notes) -> Result<Notes> {
        own.interrupted = self.interrupt.load(Ordering::Relaxed);
        if self.ranks.count() == 1 {
            self.note_interrupt(own.interrupted);
            return Ok(own);
        }
        let _span = self.profiler.span("communication");
        own.lines = logging::take_ordered();
        let messages = self
            .ranks
            .all_gather(&serde_json::to_vec(&own)?)
            .inspect_err(|_| logging::show(&own.lines))?;
        let mut all = Notes::default();
        for message in messages {
            let notes: Notes = serde_json::from_slice(&message)?;
            all.requests |= notes.requests;
            all.sums.merge(&notes.sums);
            all.keep = all.keep.or(notes.keep);
            all.interrupted |= notes.interrupted;
            all.lines.extend(notes.lines);
        }
        if self.is_main() {
            logging::show(&all.lines);
        }
        self.note_interrupt(all.interrupted);
        Ok(all)
    }

    fn note_interrupt(&mut self, interrupted: bool) {
        if interrupted && !self.interrupted {
            tracing::info!(
                "told to stop: finishing the update and saving. A second Ctrl-C quits at once"
            );
            self.interrupted = true;
        }
    }

    /// This rank's flags and scalars. A scalar without a place in the rider asks for a meeting.
    pub(super) fn load_rider(&mut self) -> Result<Rider> {
        let mut rider = Rider::default();
        let mut wants_meeting = logging::has_ordered();
        if self.step_is_observed() {
            for (name, sum) in self.engine.take_training_sums()?.iter() {
                match self.state.rider_names.iter().position(|own| own == name) {
                    Some(place) if self.ranks.count() > 1 => {
                        rider[METRICS + 2 * place] = sum.total as f32;
                        rider[METRICS + 2 * place + 1] = sum.weight as f32;
                    }
                    _ => {
                        self.window.local.add_sum(name, sum);
                        wants_meeting = true;
                    }
                }
            }
        }
        let limit = self.config.trainer.max_time.filter(|_| self.is_main());
        rider[OUT_OF_TIME] =
            limit.is_some_and(|limit| self.report.seconds() >= limit.0.as_secs_f64()).into();
        rider[INTERRUPTED] = self.interrupt.load(Ordering::Relaxed).into();
        rider[WANTS_MEETING] = wants_meeting.into();
        Ok(rider)
    }

    /// Takes in the sum of all ranks' riders, and gives the scalars over all ranks.
    pub(super) fn unload_rider(&mut self, rider: &Rider) -> Result<Sums> {
        self.note_interrupt(rider[INTERRUPTED] > 0.0);
        self.state.out_of_time |= rider[OUT_OF_TIME] > 0.0;
        let mut sums = Sums::default();
        if rider[WANTS_MEETING] > 0.0 {
            let local = std::mem::take(&mut self.window.local);
            sums = self.meet(Notes { sums: local, ..Notes::default() })?.sums;
        }
        let names = &mut self.state.rider_names;
        for (name, place) in names.iter().zip(rider[METRICS..].chunks(2)) {
            sums.add_sum(name, Sum { total: place[0].into(), weight: place[1].into() });
        }
        for (name, _) in sums.iter() {
            if names.len() < METRIC_PLACES && !names.iter().any(|own| own == name) {
                names.push(name.into());
            }
        }
        Ok(sums)
    }
}
