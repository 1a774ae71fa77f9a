//! `ReduceLROnPlateau`.

use roundpen_sdk::prelude::*;
use roundpen_support::Mode;

use crate::schedule::{PerGroup, Position, Schedule, not_negative};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ThresholdMode {
    Rel,
    Abs,
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Plateau {
    mode: Mode,
    factor: f64,
    patience: u64,
    threshold: f64,
    threshold_mode: ThresholdMode,
    cooldown: u64,
    min_lr: PerGroup,
    eps: f64,
}

impl Default for Plateau {
    fn default() -> Self {
        Self {
            mode: Mode::Min,
            factor: 0.1,
            patience: 10,
            threshold: 1e-4,
            threshold_mode: ThresholdMode::Rel,
            cooldown: 0,
            min_lr: PerGroup::All(0.0),
            eps: 1e-8,
        }
    }
}

impl Plateau {
    fn is_better(&self, value: f64, best: Option<f64>) -> bool {
        let best = best.unwrap_or(self.mode.worst());
        match (self.mode, self.threshold_mode) {
            (Mode::Min, ThresholdMode::Rel) => value < best * (1.0 - self.threshold),
            (Mode::Min, ThresholdMode::Abs) => value < best - self.threshold,
            (Mode::Max, ThresholdMode::Rel) => value > best * (1.0 + self.threshold),
            (Mode::Max, ThresholdMode::Abs) => value > best + self.threshold,
        }
    }

    fn reduce(&self, groups: &mut [Group]) {
        for (index, group) in groups.iter_mut().enumerate() {
            let lr = (group.lr() * self.factor).max(self.min_lr.at(index));
            if group.lr() - lr > self.eps {
                group.set_lr(lr);
            }
        }
    }
}

impl Schedule for Plateau {
    fn check(&self) -> Result {
        not_negative("factor", self.factor)?;
        ensure!(self.factor < 1.0, "factor is {}; give less than 1", self.factor);
        not_negative("eps", self.eps)?;
        self.min_lr.check("min_lr")
    }

    fn default_monitor(&self) -> Option<String> {
        Some("val/loss".into())
    }

    fn start(&mut self, _: Plan, groups: &[Group]) -> Result {
        self.min_lr.check_length("min_lr", groups)
    }

    fn apply(&self, now: &mut Position, metric: Option<f64>, groups: &mut [Group]) -> Result {
        let Some(value) = metric else { return Ok(()) };
        if self.is_better(value, now.best) {
            (now.best, now.bad_steps) = (Some(value), 0);
        } else {
            now.bad_steps += 1;
        }
        if now.cooldown_left > 0 {
            (now.cooldown_left, now.bad_steps) = (now.cooldown_left - 1, 0);
        }
        if now.bad_steps > self.patience {
            self.reduce(groups);
            (now.cooldown_left, now.bad_steps) = (self.cooldown, 0);
        }
        Ok(())
    }
}
