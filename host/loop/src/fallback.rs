//! Gathers the state that a run falls back on if a signal cuts an evaluation short, and saves it then.

use anyhow::Result;
use roundpen_core::engine::Signals;

use crate::cadence::{self, EpochPosition};
use crate::checkpoint::{PendingValidation, Saved};
use crate::evaluator::Split;
use crate::interruption::Fallback;
use crate::session::Session;

impl Session<'_> {
    /// Collective, before a step that follows the epoch's first `batches`. Accumulated gradients cannot
    /// be saved, so a validation inside the step falls back on this moment.
    pub(crate) fn prepare_for_step(&mut self, batches: u64, length: Option<u64>) -> Result<()> {
        self.fallback = Fallback::None;
        if self.checkpointer.is_enabled()
            && self.config.trainer.truncated_bptt_steps.is_none()
            && cadence::validates_inside_step(
                &self.config.trainer,
                &self.progress,
                (batches, length),
            )
            && self.evaluator.has(Split::Validation)
        {
            self.synchronize()?;
            // Dropping the gradients can change the engine's own values, such as the loss scale.
            let engine = self.engine.state()?.extra;
            self.fallback = Fallback::State(Box::new(Saved { engine, ..self.gather_state()? }));
        }
        Ok(())
    }

    /// Collective, before the validation that follows the batch `at`.
    pub(crate) fn prepare_for_validation(&mut self, at: EpochPosition) -> Result<()> {
        if self.checkpointer.is_enabled() && self.accumulation.is_empty() {
            self.synchronize()?;
            let mut saved = self.gather_state()?;
            let (requests, waiting_steps) = (self.requests, self.schedulers.waiting_steps());
            saved.state.pending_validation =
                Some(PendingValidation { at, requests, waiting_steps });
            self.fallback = Fallback::State(Box::new(saved));
        }
        Ok(())
    }

    /// Collective, after an interrupted evaluation: saves what the run falls back on.
    pub(crate) fn fall_back(&mut self) -> Result<()> {
        let Fallback::State(saved) = std::mem::replace(&mut self.fallback, Fallback::None) else {
            return Ok(());
        };
        if !std::mem::take(&mut self.accumulation).is_empty() {
            for optimizer in self.optimizers_due() {
                let reduction = self.engine.reduce(optimizer, Signals::default())?;
                (reduction.result)()?;
                reduction.gradients.discard()?;
            }
        }
        self.checkpointer.pins.clone_from(&saved.state.pins);
        self.write_checkpoint(*saved, false)
    }
}
