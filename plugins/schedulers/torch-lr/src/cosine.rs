//! Cosine annealing, without and with restarts.

use std::f64::consts::PI;

use roundpen_sdk::prelude::*;

use crate::schedule::{Position, Schedule, cosine, length_or_plan, not_negative, not_zero};

#[derive(Deserialize)]
pub struct Annealing {
    #[serde(rename = "T_max")]
    t_max: Option<u64>,
    #[serde(default)]
    eta_min: f64,
    #[serde(skip)]
    length: u64,
    #[serde(skip)]
    base_lrs: Vec<f64>,
}

impl Schedule for Annealing {
    fn check(&self) -> Result {
        not_zero("T_max", self.t_max)?;
        not_negative("eta_min", self.eta_min)
    }

    fn start(&mut self, plan: Plan, groups: &[Group]) -> Result {
        self.length = length_or_plan("T_max", self.t_max, plan)?;
        self.base_lrs = groups.iter().map(Group::initial_lr).collect();
        Ok(())
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        self.track_other_schedulers(now, groups);
        let Some(before) = now.step.checked_sub(1) else { return Ok(()) };
        let height = |step: u64| 1.0 + (PI * step as f64 / self.length as f64).cos();
        let follows_minimum = before.is_multiple_of(self.length) && before / self.length % 2 == 1;
        let ratio = height(now.step) / height(before);
        for (group, base_lr) in groups.iter_mut().zip(&self.base_lrs) {
            let lr = if follows_minimum {
                group.lr()
                    + (base_lr - self.eta_min) * (1.0 - (PI / self.length as f64).cos()) / 2.0
            } else {
                ratio * (group.lr() - self.eta_min) + self.eta_min
            };
            group.set_lr(lr);
        }
        now.last_lrs = groups.iter().map(Group::lr).collect();
        Ok(())
    }

    fn length(&self) -> Option<u64> {
        Some(self.length)
    }

    fn recompute(&self, now: &mut Position, groups: &mut [Group]) -> Result {
        self.track_other_schedulers(now, groups);
        let progress = now.step as f64 / self.length as f64;
        for ((group, base_lr), scale) in groups.iter_mut().zip(&self.base_lrs).zip(&now.scales) {
            group.set_lr(cosine(base_lr * scale, self.eta_min, progress));
        }
        now.last_lrs = groups.iter().map(Group::lr).collect();
        Ok(())
    }
}

impl Annealing {
    /// Records how other schedulers scale the learning rates, so that `recompute` does not undo it.
    fn track_other_schedulers(&self, now: &mut Position, groups: &[Group]) {
        if now.step == 0 && now.last_lrs.is_empty() {
            now.last_lrs.clone_from(&self.base_lrs);
        }
        now.scales.resize(groups.len(), 1.0);
        for ((scale, &last), group) in now.scales.iter_mut().zip(&now.last_lrs).zip(groups) {
            let changed = *scale * (group.lr() / last);
            *scale = if changed.is_normal() { changed } else { *scale };
        }
        now.last_lrs = groups.iter().map(Group::lr).collect();
    }
}

#[derive(Deserialize)]
pub struct WarmRestarts {
    #[serde(rename = "T_0")]
    t_0: u64,
    #[serde(rename = "T_mult")]
    t_mult: Option<u64>,
    #[serde(default)]
    eta_min: f64,
    #[serde(skip)]
    base_lrs: Vec<f64>,
}

impl WarmRestarts {
    /// How far `step` is through its period, from 0 to 1.
    fn progress(&self, mut step: u64) -> f64 {
        let mut period = self.t_0;
        if let Some(t_mult @ 2..) = self.t_mult {
            while step >= period {
                step -= period;
                period = period.saturating_mul(t_mult);
            }
        }
        (step % period) as f64 / period as f64
    }
}

impl Schedule for WarmRestarts {
    fn check(&self) -> Result {
        not_zero("T_0", self.t_0)?;
        not_zero("T_mult", self.t_mult)?;
        not_negative("eta_min", self.eta_min)
    }

    fn start(&mut self, _: Plan, groups: &[Group]) -> Result {
        self.base_lrs = groups.iter().map(Group::initial_lr).collect();
        Ok(())
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        let progress = self.progress(now.step);
        for (group, &base_lr) in groups.iter_mut().zip(&self.base_lrs) {
            group.set_lr(cosine(base_lr, self.eta_min, progress));
        }
        Ok(())
    }
}
