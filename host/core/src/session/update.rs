//! A window of batches, and the update that ends it.

use anyhow::{Result, bail};

use super::Session;
use super::meeting::Notes;
use crate::config::{OnNonFinite, Precision};
use crate::data::Staged;
use crate::engine::{Health, Rider, Turn};
use crate::metrics::Sums;
use crate::plugin::{Details, EventKind, Requests};
use crate::random::Random;

/// What has happened since the last update. Checkpoints fall where it is empty.
#[derive(Default)]
pub(super) struct Window {
    pub batches: u64,
    /// The number of its latest batch in the epoch.
    latest: Option<u64>,
    /// The model's scalars over all ranks.
    sums: Sums,
    /// This rank's scalars that found no place in the rider.
    pub local: Sums,
    /// The optimizers that have applied their gradients.
    updated: Vec<usize>,
}

impl Window {
    pub fn is_empty(&self) -> bool {
        self.batches == 0
    }
}

impl Session<'_> {
    /// Adds a batch's gradients to the window, and updates if that fills it.
    pub(super) fn accumulate(
        &mut self,
        mut staged: Staged,
        details: Details<'_>,
        is_last: bool,
    ) -> Result<()> {
        self.note_place("training");
        self.window.batches += 1;
        self.window.latest = details.batch;
        self.report.count_rows(staged.batch.rows);
        let closes = is_last || self.window.batches >= self.config.trainer.accumulate_grad_batches;
        let mut due = self.optimizers_due().peekable();
        while let Some(optimizer) = due.next() {
            let batch = if due.peek().is_some() {
                staged.batch.clone().into()
            } else {
                std::mem::take(&mut staged)
            };
            let (step, rank) = (self.state.progress.step, self.ranks.rank() as u64);
            let keys = [self.config.seed, step, self.window.batches, optimizer as u64, rank];
            let turn = Turn { optimizer, seed: Random::new("training", &keys).next_u64() };
            let span = self.profiler.span("forward");
            self.engine.forward(turn, batch)?;
            drop(span);
            let rider = closes.then(|| self.load_rider()).transpose()?;
            let span = self.profiler.span("backward");
            self.engine.backward(rider.as_ref())?;
            drop(span);
            if closes {
                self.update(optimizer, None)?;
            }
        }
        if closes { self.end_window() } else { Ok(()) }
    }

    /// Reduces and applies the gradients so far, if there are any.
    pub(super) fn end_window_early(&mut self) -> Result<()> {
        if self.window.is_empty() {
            return Ok(());
        }
        for optimizer in self.optimizers_due() {
            let rider = self.load_rider()?;
            self.update(optimizer, Some(&rider))?;
        }
        self.end_window()
    }

    fn optimizers_due(&self) -> impl Iterator<Item = usize> + use<> {
        let step = self.state.progress.step + 1;
        let optimizers = self.config.optimizer.iter().enumerate();
        let due = optimizers.filter(|(_, o)| step.is_multiple_of(o.frequency.unwrap_or(1)));
        due.map(|(position, _)| position).collect::<Vec<_>>().into_iter()
    }

    /// Whether anyone reads the coming step's numbers. Reading them waits for a GPU, so the other
    /// steps leave them on the device.
    pub(super) fn step_is_observed(&self) -> bool {
        let (trainer, step) = (&self.config.trainer, self.state.progress.step + 1);
        !self.engine.is_asynchronous()
            || step.is_multiple_of(trainer.log_every_n_steps)
            || trainer.on_non_finite == OnNonFinite::Skip
            || trainer.precision == Precision::F16Mixed
            || self.has_subscriber(EventKind::BeforeUpdate)
            || self.has_subscriber(EventKind::BatchEnd)
            || self.monitors_each_step()
    }

    fn update(&mut self, optimizer: usize, rider: Option<&Rider>) -> Result<()> {
        let span = self.profiler.span("communication");
        let rider = self.engine.reduce(optimizer, rider)?;
        drop(span);
        let sums = self.unload_rider(&rider)?;
        self.window.sums.merge(&sums);
        for (name, mean) in self.window.sums.means() {
            self.state.metrics.insert(format!("train/{name}"), mean);
        }

        let mut applies = self.gradients_are_sound(optimizer)?;
        if applies {
            let config = self.config;
            let named = Some((optimizer, config.optimizer[optimizer].name.as_str()));
            let details =
                Details { batch: self.window.latest, optimizer: named, ..Details::default() };
            self.emit(EventKind::BeforeUpdate, details)?;
            applies = !self.take_request(Requests::SKIP_UPDATE);
        }
        let _span = self.profiler.span("optimizer");
        if !applies {
            return self.engine.discard(optimizer);
        }
        self.state.updates[optimizer] += 1;
        self.window.updated.push(optimizer);
        self.engine.update(optimizer, &self.state.groups)
    }

    fn gradients_are_sound(&mut self, optimizer: usize) -> Result<bool> {
        let (step, observed) = (self.state.progress.step + 1, self.step_is_observed());
        let span = self.profiler.span("optimizer");
        let health = self.engine.health(optimizer, observed)?;
        drop(span);
        match health {
            Health::Sound => return Ok(true),
            Health::NonFinite if self.config.trainer.on_non_finite == OnNonFinite::Fail => {
                return non_finite(step, self.engine.is_asynchronous());
            }
            Health::NonFinite => {
                self.state.non_finite_windows += 1;
                if self.said.once("non-finite") {
                    tracing::warn!(
                        "step {step}: the loss or a gradient is not finite; skipping this update and any like it"
                    );
                }
            }
            Health::Overflow => {
                tracing::debug!("step {step}: 16-bit gradients overflowed; lowering the loss scale")
            }
            Health::Weightless if self.said.once("weightless") => {
                tracing::warn!(
                    "step {step}: no rank has any rows or weight; skipping this update and any like it"
                );
            }
            Health::Weightless => {}
        }
        Ok(false)
    }

    /// Counts the step, whether or not its update was applied, so that steps keep pace with data.
    fn end_window(&mut self) -> Result<()> {
        let Window { sums, updated, .. } = std::mem::take(&mut self.window);
        self.state.progress.step += 1;
        self.note_place("training");
        self.record_step(&sums);
        if self
            .config
            .checkpoint
            .every_n_steps
            .is_some_and(|n| self.state.progress.step.is_multiple_of(n))
        {
            self.requests |= Requests::SAVE;
        }
        self.move_step_schedulers(&updated)
    }

    /// Between windows: fetches what unobserved steps left on the device.
    pub(super) fn settle(&mut self) -> Result<()> {
        if !self.engine.is_asynchronous() {
            return Ok(());
        }
        for optimizer in 0..self.config.optimizer.len() {
            if self.engine.health(optimizer, true)? == Health::NonFinite {
                return non_finite(self.state.progress.step, true);
            }
        }
        let sums = self.engine.take_training_sums()?;
        let sums = self.meet(Notes { sums, ..Notes::default() })?.sums;
        self.add_training_sums("train/", &sums);
        Ok(())
    }
}

fn non_finite<T>(step: u64, seen_late: bool) -> Result<T> {
    let when = if seen_late { "at or shortly before step" } else { "step" };
    bail!(
        "{when} {step}: the loss or a gradient is NaN or infinite on some rank; no weight has taken it \
         in. Check the data, lower the rate, or set trainer.on_non_finite = \"skip\""
    )
}
