//! What all of the schedulers share.

use roundpen_sdk::prelude::*;

/// One of torch's schedulers. Its fields are torch's arguments, and what it derives from them.
pub trait Schedule {
    /// Refuses arguments that no run could use.
    fn check(&self) -> Result;

    /// The metric that it follows where the run file names none.
    fn default_monitor(&self) -> Option<String> {
        None
    }

    /// Reads the run's length and the initial learning rates.
    fn start(&mut self, _plan: Plan, _groups: &[Group]) -> Result {
        Ok(())
    }

    /// Moves `groups` to step `now.step`, which is 0 for the first update.
    fn apply(&self, now: &mut Position, metric: Option<f64>, groups: &mut [Group]) -> Result;

    /// The number of steps that its curve spans, if it has one. A resumed run may change it.
    fn length(&self) -> Option<u64> {
        None
    }

    /// Computes the learning rates of `now.step` from scratch, after the length has changed.
    fn recompute(&self, now: &mut Position, groups: &mut [Group]) -> Result {
        self.apply(now, None, groups)
    }
}

/// The state that a checkpoint saves.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    pub step: u64,
    pub length: Option<u64>,
    pub best: Option<f64>,
    pub bad_steps: u64,
    pub cooldown_left: u64,
    /// Each group's learning rate as this scheduler last set it.
    pub last_lrs: Vec<f64>,
    /// For each group, the product of the factors that other schedulers have applied.
    pub scales: Vec<f64>,
}

/// An argument that is one number for all parameter groups, or a list with one for each.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or a list with one number a parameter group")]
pub enum PerGroup {
    All(f64),
    Each(Vec<f64>),
}

impl PerGroup {
    pub fn check(&self, key: &str) -> Result {
        match self {
            Self::All(value) => not_negative(key, *value),
            Self::Each(values) => values.iter().try_for_each(|value| not_negative(key, *value)),
        }
    }

    pub fn check_length(&self, key: &str, groups: &[Group]) -> Result {
        if let Self::Each(values) = self {
            let names: Vec<&str> = groups.iter().map(Group::name).collect();
            ensure!(
                values.len() == groups.len(),
                "{key} has {} values; give one number, or one for each of the groups {}",
                values.len(),
                names.join(", ")
            );
        }
        Ok(())
    }

    /// The value of the group at `index`; [`PerGroup::check_length`] must have passed.
    pub fn at(&self, index: usize) -> f64 {
        match self {
            Self::All(value) => *value,
            Self::Each(values) => values[index],
        }
    }
}

pub fn not_negative(key: &str, value: f64) -> Result {
    ensure!(value >= 0.0, "{key} is {value}; give 0 or more");
    Ok(())
}

pub fn fraction(key: &str, value: f64) -> Result {
    ensure!((0.0..=1.0).contains(&value), "{key} is {value}; give a number from 0 to 1");
    Ok(())
}

pub fn positive(key: &str, value: f64) -> Result {
    ensure!(value > 0.0, "{key} is {value}; give more than 0");
    Ok(())
}

pub fn not_zero(key: &str, value: impl Into<Option<u64>>) -> Result {
    ensure!(value.into() != Some(0), "{key} is 0; give 1 or more");
    Ok(())
}

/// The length that the config gives under `key`, or else the run's own.
pub fn length_or_plan(key: &str, length: Option<u64>, plan: Plan) -> Result<u64> {
    let length = length.or(plan.scheduler_steps).map(|steps| steps.max(1));
    length.with_context(|| format!("this run has no known length; set {key}, or trainer.max_steps"))
}

/// Multiplies the current learning rates, as torch does, so that schedulers can be chained.
pub fn scale(groups: &mut [Group], factor: f64) -> Result {
    groups.iter_mut().for_each(|group| group.set_lr(group.lr() * factor));
    Ok(())
}

/// Fails if an earlier scheduler has set the first learning rate to 0. Scaling it down would have
/// no effect, and the later steps would then raise it far above the optimizer's.
pub fn require_nonzero_lr(groups: &[Group]) -> Result {
    ensure!(
        groups.iter().all(|group| group.lr() > 0.0 || group.initial_lr() == 0.0),
        "an earlier scheduler starts the learning rate at 0, so this one cannot scale it; use one \
         warm-up, or set the other's warmup to 0"
    );
    Ok(())
}

/// From `start` at 0 to `end` at 1, along half a cosine.
pub fn cosine(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) / 2.0 * ((std::f64::consts::PI * progress).cos() + 1.0)
}
