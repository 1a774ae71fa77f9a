//! Finds out whether a model scores each position against the next one's target, as GPT-2 does, or
//! against its own, as T5 and BERT do. Both readings are tallied, and the model's loss decides.

use anyhow::Result;
use roundpen_core::data::{Batch, Outputs};

use super::metric::Metric;
use super::tally::{Tally, take_u64};

/// The relative error allowed between the model's loss and our cross-entropy, as with bfloat16.
const TOLERANCE: f64 = 0.02;
/// How many times closer to the loss one reading must come than the other.
const MARGIN: f64 = 4.0;

/// What one metric has seen of a dataset.
#[derive(Clone, Default)]
pub struct ShiftTallies {
    /// Without a shift and with one. Where the run file decides, one stays empty.
    tallies: [Tally; 2],
    /// Over the batches, how far each reading's cross-entropy was from the model's loss.
    loss_errors: [f64; 2],
    /// The sum of those batches' losses.
    losses: f64,
    /// The reading that holds unless the losses show otherwise.
    shifts_by_default: bool,
}

impl ShiftTallies {
    /// Takes in one batch.
    pub fn add(&mut self, metric: &Metric, outputs: &dyn Outputs, batch: &Batch) -> Result<()> {
        let Some(assumed) = metric.assumed_shift(batch) else {
            let shift = metric.config.shift.unwrap_or(false);
            self.shifts_by_default |= shift;
            let samples = metric.samples(outputs, batch, shift)?;
            return self.tallies[usize::from(shift)].add(metric, &samples);
        };
        self.shifts_by_default |= assumed;
        let mut means = [0.0; 2];
        for (shift, (tally, mean)) in
            [false, true].into_iter().zip(self.tallies.iter_mut().zip(&mut means))
        {
            let before = tally.clone();
            tally.add(metric, &metric.samples(outputs, batch, shift)?)?;
            *mean = tally.mean_loss_since(&before);
        }
        let is_scalar =
            outputs.describe("loss").is_ok_and(|(_, shape)| shape.iter().all(|&n| n == 1));
        let loss = if is_scalar { outputs.copy("loss")?.to_f64()[0] } else { f64::NAN };
        if (loss + means[0] + means[1]).is_finite() {
            self.losses += loss.abs();
            self.loss_errors = [0, 1].map(|i| self.loss_errors[i] + (means[i] - loss).abs());
        }
        Ok(())
    }

    /// The tally of the reading that the model follows.
    pub fn choose(self, metric: &Metric) -> Tally {
        let is_closer = |i: usize| self.loss_errors[i] * MARGIN < self.loss_errors[1 - i];
        let shown = (0..2).find(|&i| is_closer(i));
        let chosen = shown.unwrap_or(self.shifts_by_default.into());
        let [plain, shifted] = self.tallies.each_ref().map(|tally| tally.mean_loss().exp());
        // Before a model has learnt anything, both readings may come to the same.
        if metric.config.shift.is_none() && (plain / shifted).ln().abs() > 1e-3 {
            let (name, shift) = (&metric.name, chosen == 1);
            let is_sure = shown.is_some() && self.loss_errors[chosen] <= TOLERANCE * self.losses;
            if is_sure {
                metric.shift_is_logged.call_once(|| {
                    tracing::info!("metric \"{name}\": shift = {shift}, as the model's loss shows");
                });
            } else {
                metric.guess_is_logged.call_once(|| {
                    tracing::warn!(
                        "metric \"{name}\": the model's loss does not show whether it shifts its \
                         targets, so shift = {shift} is a guess. Set shift = true if the model predicts \
                         the next target (the value is then {shifted:.4}), or else false ({plain:.4})"
                    );
                });
            }
        }
        self.tallies.into_iter().nth(chosen).unwrap_or_default()
    }

    /// Appends all of it, for [`Self::merge_from`] on another rank.
    pub fn write(&self, out: &mut Vec<u8>) {
        self.tallies.iter().for_each(|tally| tally.write(out));
        let numbers =
            [self.loss_errors[0], self.loss_errors[1], self.losses, self.shifts_by_default.into()];
        out.extend(numbers.into_iter().flat_map(f64::to_le_bytes));
    }

    /// Adds the readings at the start of `bytes`, and moves past them.
    pub fn merge_from(&mut self, bytes: &mut &[u8]) -> Option<()> {
        self.tallies.iter_mut().try_for_each(|tally| tally.merge_from(bytes))?;
        let mut next = || take_u64(bytes).map(f64::from_bits);
        self.loss_errors = [self.loss_errors[0] + next()?, self.loss_errors[1] + next()?];
        self.losses += next()?;
        self.shifts_by_default |= next()? != 0.0;
        Some(())
    }
}
