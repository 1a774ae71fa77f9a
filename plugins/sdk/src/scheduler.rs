//! Learning-rate schedulers.

use serde::de::DeserializeOwned;

use crate::{About, Result, State};

/// Sets the learning rates of one optimizer, by changing the parameter groups that it is given. It
/// has a frozen clock, seeded randomness, no files and no grants. An error or a panic ends the run.
///
/// ```
/// use roundpen_sdk::prelude::*;
///
/// #[derive(Deserialize)]
/// struct Decay {
///     factor: f64,
/// }
///
/// impl Scheduler for Decay {
///     fn step(&mut self, _: Option<f64>, groups: &mut [Group]) -> Result {
///         groups.iter_mut().for_each(|group| group.set_lr(group.lr() * self.factor));
///         Ok(())
///     }
/// }
///
/// export_scheduler!(Decay);
/// # let fake = roundpen_sdk::fake::FakeScheduler::<Decay>::start(json!({"factor": 0.5}), 9, 1.0);
/// # assert_eq!(fake.unwrap().step(None).unwrap(), 0.5);
/// ```
#[allow(unused_variables)]
pub trait Scheduler: DeserializeOwned + 'static {
    /// Adds to what `roundpen plugin inspect` shows. The settings are there already.
    fn describe(about: About) -> About {
        about
    }

    /// Checks the settings just read. An error here ends the command before any rank starts.
    fn configure(&mut self) -> Result {
        Ok(())
    }

    /// What to keep: `Some(&mut self.state)`. Each checkpoint has it, and on resume it is restored
    /// between `start` and `resume`.
    fn state(&mut self) -> Option<&mut dyn State> {
        None
    }

    /// The metric to follow where the run file names no `monitor`. With a `val/` metric, the
    /// default `interval` is `"validation"`.
    fn default_monitor(&self) -> Option<String> {
        None
    }

    /// Called once, also on resume, with the run file's values. Sets those of the first update.
    fn start(&mut self, plan: Plan, groups: &mut [Group]) -> Result {
        Ok(())
    }

    /// Called on resume, with the checkpoint's values. They need changing only if they depend on a
    /// plan that has changed.
    fn resume(&mut self, groups: &mut [Group]) -> Result {
        Ok(())
    }

    /// Moves one step, on every rank. `metric` is the monitored value, where there is a monitor.
    fn step(&mut self, metric: Option<f64>, groups: &mut [Group]) -> Result;
}

/// How long the run is expected to be; `None` where it has no known end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// How often the scheduler will step, given its interval and frequency.
    pub scheduler_steps: Option<u64>,
    /// How many updates the run will make.
    pub updates: Option<u64>,
    /// How many updates an epoch has.
    pub updates_per_epoch: Option<u64>,
}

/// A parameter group, with its `lr` and `momentum` (SGD's, or Adam's first beta). With
/// [`About::all_values`] it also has `weight_decay` and the run file's `[values]`. The whole model
/// shares those `[values]`, so they can be set through any group.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub(crate) name: String,
    pub(crate) values: Vec<(String, f64)>,
}

impl Group {
    /// A group with these values, for tests.
    pub fn new(name: &str, values: &[(&str, f64)]) -> Self {
        let values = values.iter().map(|&(key, value)| (key.into(), value)).collect();
        Self { name: name.into(), values }
    }

    /// Its name in the run file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The learning rate.
    pub fn lr(&self) -> f64 {
        self.get("lr").unwrap_or(f64::NAN)
    }

    /// During `start`: the run file's learning rate, which an earlier scheduler of the same optimizer
    /// may have changed by then. It is torch's `initial_lr`.
    pub fn initial_lr(&self) -> f64 {
        self.get("initial_lr").unwrap_or(self.lr())
    }

    /// Sets the learning rate.
    pub fn set_lr(&mut self, lr: f64) {
        self.set("lr", lr);
    }

    /// The momentum, where the optimizer has one.
    pub fn momentum(&self) -> Option<f64> {
        self.get("momentum")
    }

    /// Sets the momentum.
    pub fn set_momentum(&mut self, momentum: f64) {
        self.set("momentum", momentum);
    }

    /// A value by its name.
    pub fn get(&self, key: &str) -> Option<f64> {
        self.values.iter().find(|(name, _)| name == key).map(|(_, value)| *value)
    }

    /// Sets a value. An unknown name, a value that is not finite or a negative rate ends the run.
    pub fn set(&mut self, key: &str, value: f64) {
        match self.values.iter_mut().find(|(name, _)| name == key) {
            Some((_, old)) => *old = value,
            None => self.values.push((key.into(), value)),
        }
    }
}
