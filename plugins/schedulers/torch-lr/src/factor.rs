//! Schedulers that multiply the current learning rate by a factor.

use roundpen_sdk::prelude::*;

use crate::schedule::{
    Position, Schedule, fraction, not_negative, not_zero, positive, require_nonzero_lr, scale,
};

const DEFAULT_GAMMA: f64 = 0.1;
const DEFAULT_FACTOR: f64 = 1.0 / 3.0;
const DEFAULT_TOTAL_ITERS: u64 = 5;

#[derive(Deserialize)]
pub struct Step {
    step_size: u64,
    gamma: Option<f64>,
}

impl Schedule for Step {
    fn check(&self) -> Result {
        not_zero("step_size", self.step_size)?;
        not_negative("gamma", self.gamma.unwrap_or(DEFAULT_GAMMA))
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        let is_due = now.step > 0 && now.step.is_multiple_of(self.step_size);
        scale(groups, if is_due { self.gamma.unwrap_or(DEFAULT_GAMMA) } else { 1.0 })
    }
}

#[derive(Deserialize)]
pub struct MultiStep {
    milestones: Vec<u64>,
    gamma: Option<f64>,
}

impl Schedule for MultiStep {
    fn check(&self) -> Result {
        not_negative("gamma", self.gamma.unwrap_or(DEFAULT_GAMMA))
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        let times = self.milestones.iter().filter(|&&milestone| milestone == now.step).count();
        scale(groups, self.gamma.unwrap_or(DEFAULT_GAMMA).powf(times as f64))
    }
}

#[derive(Deserialize)]
pub struct Exponential {
    gamma: f64,
}

impl Schedule for Exponential {
    fn check(&self) -> Result {
        not_negative("gamma", self.gamma)
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        scale(groups, if now.step == 0 { 1.0 } else { self.gamma })
    }
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Constant {
    factor: f64,
    total_iters: u64,
}

impl Default for Constant {
    fn default() -> Self {
        Self { factor: DEFAULT_FACTOR, total_iters: DEFAULT_TOTAL_ITERS }
    }
}

impl Schedule for Constant {
    fn check(&self) -> Result {
        positive("factor", self.factor)?;
        fraction("factor", self.factor)?;
        not_zero("total_iters", self.total_iters)
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        match now.step {
            0 => require_nonzero_lr(groups).and_then(|()| scale(groups, self.factor)),
            step if step == self.total_iters => scale(groups, 1.0 / self.factor),
            _ => Ok(()),
        }
    }
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Linear {
    start_factor: f64,
    end_factor: f64,
    total_iters: u64,
}

impl Default for Linear {
    fn default() -> Self {
        Self { start_factor: DEFAULT_FACTOR, end_factor: 1.0, total_iters: DEFAULT_TOTAL_ITERS }
    }
}

impl Schedule for Linear {
    fn check(&self) -> Result {
        positive("start_factor", self.start_factor)?;
        fraction("start_factor", self.start_factor)?;
        fraction("end_factor", self.end_factor)?;
        not_zero("total_iters", self.total_iters)
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        let rise = self.end_factor - self.start_factor;
        match now.step {
            0 if self.start_factor == 1.0 => Ok(()),
            0 => require_nonzero_lr(groups).and_then(|()| scale(groups, self.start_factor)),
            step if step <= self.total_iters => {
                let before = self.total_iters as f64 * self.start_factor + (step - 1) as f64 * rise;
                // In a decay to zero, rounding can make the last factor slightly negative.
                scale(groups, (1.0 + rise / before).max(0.0))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Polynomial {
    total_iters: u64,
    power: f64,
}

impl Default for Polynomial {
    fn default() -> Self {
        Self { total_iters: DEFAULT_TOTAL_ITERS, power: 1.0 }
    }
}

impl Schedule for Polynomial {
    fn check(&self) -> Result {
        not_zero("total_iters", self.total_iters)?;
        not_negative("power", self.power)
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        if now.step == 0 || now.step > self.total_iters {
            return Ok(());
        }
        let left = |step: u64| 1.0 - step as f64 / self.total_iters as f64;
        scale(groups, (left(now.step) / left(now.step - 1)).powf(self.power))
    }
}
