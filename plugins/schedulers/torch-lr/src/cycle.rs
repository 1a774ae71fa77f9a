//! Schedulers that cycle the learning rate, and move the momentum the opposite way.

use roundpen_sdk::prelude::*;

use crate::schedule::{
    PerGroup, Position, Schedule, cosine, fraction, length_or_plan, not_negative, not_zero,
    positive,
};

/// Declares the functions that `#[serde(default = …)]` names.
macro_rules! defaults {
    ($($name:ident: $type:ty = $value:expr;)*) => { $(fn $name() -> $type { $value })* };
}

defaults! {
    yes: bool = true;
    cyclic_step_size_up: u64 = 2000;
    cyclic_gamma: f64 = 1.0;
    cyclic_base_momentum: PerGroup = PerGroup::All(0.8);
    cyclic_max_momentum: PerGroup = PerGroup::All(0.9);
    one_cycle_pct_start: f64 = 0.3;
    one_cycle_base_momentum: PerGroup = PerGroup::All(0.85);
    one_cycle_max_momentum: PerGroup = PerGroup::All(0.95);
    one_cycle_div_factor: f64 = 25.0;
    one_cycle_final_div_factor: f64 = 1e4;
}

fn check_momentum(base: &PerGroup, max: &PerGroup, groups: &[Group]) -> Result {
    ensure!(
        groups.iter().all(|group| group.momentum().is_some()),
        "this optimizer has no momentum; set cycle_momentum = false"
    );
    base.check_length("base_momentum", groups)?;
    max.check_length("max_momentum", groups)
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Shape {
    #[default]
    Triangular,
    Triangular2,
    ExpRange,
}

#[derive(Deserialize)]
pub struct Cyclic {
    base_lr: PerGroup,
    max_lr: PerGroup,
    #[serde(default = "cyclic_step_size_up")]
    step_size_up: u64,
    step_size_down: Option<u64>,
    #[serde(default)]
    mode: Shape,
    #[serde(default = "cyclic_gamma")]
    gamma: f64,
    #[serde(default = "yes")]
    cycle_momentum: bool,
    #[serde(default = "cyclic_base_momentum")]
    base_momentum: PerGroup,
    #[serde(default = "cyclic_max_momentum")]
    max_momentum: PerGroup,
}

impl Cyclic {
    /// How far `step` is from the base towards the maximum, from 0 to 1.
    fn height(&self, step: u64) -> f64 {
        let (up, down) = (self.step_size_up, self.step_size_down.unwrap_or(self.step_size_up));
        let period = up.saturating_add(down);
        let (cycles, within) = (step / period, step % period);
        let (from_base, side) = if within <= up { (within, up) } else { (period - within, down) };
        let peak = match self.mode {
            Shape::Triangular => 1.0,
            Shape::Triangular2 => 0.5_f64.powf(cycles as f64),
            Shape::ExpRange => self.gamma.powf(step as f64),
        };
        peak * from_base as f64 / side as f64
    }
}

impl Schedule for Cyclic {
    fn check(&self) -> Result {
        self.base_lr.check("base_lr")?;
        self.max_lr.check("max_lr")?;
        not_zero("step_size_up", self.step_size_up)?;
        not_negative("gamma", self.gamma)?;
        self.base_momentum.check("base_momentum")?;
        self.max_momentum.check("max_momentum")
    }

    fn start(&mut self, _: Plan, groups: &[Group]) -> Result {
        if self.cycle_momentum {
            check_momentum(&self.base_momentum, &self.max_momentum, groups)?;
        }
        self.base_lr.check_length("base_lr", groups)?;
        self.max_lr.check_length("max_lr", groups)
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        let height = self.height(now.step);
        for (index, group) in groups.iter_mut().enumerate() {
            group.set_lr(linear(self.base_lr.at(index), self.max_lr.at(index), height));
            if self.cycle_momentum {
                let (max, base) = (self.max_momentum.at(index), self.base_momentum.at(index));
                group.set_momentum(linear(max, base, height));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Anneal {
    #[default]
    Cos,
    Linear,
}

#[derive(Deserialize)]
pub struct OneCycle {
    max_lr: PerGroup,
    total_steps: Option<u64>,
    epochs: Option<u64>,
    steps_per_epoch: Option<u64>,
    #[serde(default = "one_cycle_pct_start")]
    pct_start: f64,
    #[serde(default)]
    anneal_strategy: Anneal,
    #[serde(default = "yes")]
    cycle_momentum: bool,
    #[serde(default = "one_cycle_base_momentum")]
    base_momentum: PerGroup,
    #[serde(default = "one_cycle_max_momentum")]
    max_momentum: PerGroup,
    #[serde(default = "one_cycle_div_factor")]
    div_factor: f64,
    #[serde(default = "one_cycle_final_div_factor")]
    final_div_factor: f64,
    #[serde(default)]
    three_phase: bool,
    #[serde(skip)]
    length: u64,
}

/// A point at which one phase of the cycle ends and the next begins.
#[derive(Clone, Copy)]
struct Corner {
    step: f64,
    lr: f64,
    momentum: f64,
}

impl OneCycle {
    /// The two corners around `step`, for the group at `index`.
    fn phase(&self, step: f64, index: usize) -> (Corner, Corner) {
        let (length, max_lr) = (self.length as f64, self.max_lr.at(index));
        let momentum_at =
            |values: &PerGroup| if self.cycle_momentum { values.at(index) } else { 0.0 };
        let (low, high) = (momentum_at(&self.base_momentum), momentum_at(&self.max_momentum));
        let first = Corner { step: 0.0, lr: max_lr / self.div_factor, momentum: high };
        let peak = Corner { step: self.pct_start * length - 1.0, lr: max_lr, momentum: low };
        let back = Corner { step: 2.0 * self.pct_start * length - 2.0, ..first };
        let last = Corner { step: length - 1.0, lr: first.lr / self.final_div_factor, ..first };
        match self.three_phase {
            _ if step <= peak.step => (first, peak),
            false => (peak, last),
            true if step <= back.step => (peak, back),
            true => (back, last),
        }
    }
}

impl Schedule for OneCycle {
    fn check(&self) -> Result {
        self.max_lr.check("max_lr")?;
        not_zero("total_steps", self.total_steps)?;
        not_zero("epochs", self.epochs)?;
        not_zero("steps_per_epoch", self.steps_per_epoch)?;
        ensure!(
            self.total_steps.is_some() || self.epochs.is_some() || self.steps_per_epoch.is_none(),
            "steps_per_epoch needs epochs; or leave both out for the run's own length"
        );
        fraction("pct_start", self.pct_start)?;
        positive("div_factor", self.div_factor)?;
        positive("final_div_factor", self.final_div_factor)?;
        self.base_momentum.check("base_momentum")?;
        self.max_momentum.check("max_momentum")
    }

    fn start(&mut self, plan: Plan, groups: &[Group]) -> Result {
        let length = match (self.total_steps, self.epochs) {
            (None, Some(epochs)) => {
                let each = self.steps_per_epoch.or(plan.updates_per_epoch);
                let each = each.context("an epoch has no known length; set steps_per_epoch")?;
                Some(epochs.saturating_mul(each))
            }
            (total_steps, _) => total_steps,
        };
        self.length = length_or_plan("total_steps", length, plan)?;
        if self.cycle_momentum {
            check_momentum(&self.base_momentum, &self.max_momentum, groups)?;
        }
        self.max_lr.check_length("max_lr", groups)
    }

    fn apply(&self, now: &mut Position, _: Option<f64>, groups: &mut [Group]) -> Result {
        // Past its end the cycle holds its last rate, where torch would end the run.
        let step = now.step.min(self.length - 1) as f64;
        let anneal = match self.anneal_strategy {
            Anneal::Cos => cosine,
            Anneal::Linear => linear,
        };
        for (index, group) in groups.iter_mut().enumerate() {
            let (from, to) = self.phase(step, index);
            let span = to.step - from.step;
            let progress = if span > 0.0 { (step - from.step) / span } else { 1.0 };
            group.set_lr(anneal(from.lr, to.lr, progress));
            if self.cycle_momentum {
                group.set_momentum(anneal(from.momentum, to.momentum, progress));
            }
        }
        Ok(())
    }

    fn length(&self) -> Option<u64> {
        Some(self.length)
    }
}

fn linear(start: f64, end: f64, progress: f64) -> f64 {
    (end - start) * progress + start
}
