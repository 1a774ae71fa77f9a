//! Moves schedulers when they are due, and checks what they return.

use anyhow::{Context, Result, bail, ensure};

use super::Session;
use super::cadence::Length;
use crate::config::{Interval, PluginConfig, RunConfig};
use crate::engine::ParameterGroup;
use crate::plugin::Scheduler;
use crate::suggest;

pub(super) struct Slot {
    pub name: String,
    /// `scheduler "NAME"`, for messages and the profile.
    label: String,
    scheduler: Box<dyn Scheduler>,
    pub optimizer: usize,
    interval: Interval,
    frequency: u64,
    monitor: Option<String>,
    strict: bool,
    /// Steps that wait for the validation after their update.
    waiting: u64,
}

impl Slot {
    pub fn new(run: &RunConfig, (config, scheduler): (PluginConfig, Box<dyn Scheduler>)) -> Self {
        let monitor = config.monitor.clone().or_else(|| scheduler.default_monitor());
        // A scheduler that chooses a validation metric by itself could not follow it by step.
        let follows_validation =
            config.monitor.is_none() && monitor.as_ref().is_some_and(|m| m.starts_with("val/"));
        let usual = if follows_validation { Interval::Validation } else { Interval::Step };
        Self {
            label: format!("scheduler \"{}\"", config.name),
            scheduler,
            optimizer: run.optimizer_of(&config),
            interval: config.interval.unwrap_or(usual),
            frequency: config.frequency.unwrap_or(1),
            monitor,
            strict: config.strict.unwrap_or(true),
            waiting: 0,
            name: config.name,
        }
    }

    fn is_due(&self, interval: Interval, count: u64) -> bool {
        self.interval == interval && count.is_multiple_of(self.frequency)
    }
}

impl Session<'_> {
    pub(super) fn start_schedulers(&mut self, length: Length) -> Result<()> {
        (0..self.schedulers.len()).try_for_each(|position| {
            let Slot { interval, frequency, optimizer, .. } = self.schedulers[position];
            let windows =
                self.config.optimizer[optimizer].frequency.filter(|_| interval == Interval::Step);
            let plan = length.plan(interval, frequency.saturating_mul(windows.unwrap_or(1)));
            self.call_scheduler(position, |scheduler, groups| scheduler.start(plan, groups))
        })
    }

    pub(super) fn monitors_each_step(&self) -> bool {
        self.schedulers.iter().any(|slot| slot.interval == Interval::Step && slot.monitor.is_some())
    }

    /// Right after the update of the optimizers in `updated`. Metric-driven schedulers wait.
    pub(super) fn move_step_schedulers(&mut self, updated: &[usize]) -> Result<()> {
        for position in 0..self.schedulers.len() {
            let slot = &mut self.schedulers[position];
            if updated.contains(&slot.optimizer)
                && slot.is_due(Interval::Step, self.state.updates[slot.optimizer])
            {
                match slot.monitor {
                    Some(_) => slot.waiting += 1,
                    None => self.move_scheduler(position)?,
                }
            }
        }
        Ok(())
    }

    pub(super) fn move_schedulers_after_validation(&mut self) -> Result<()> {
        for position in 0..self.schedulers.len() {
            for _ in 0..std::mem::take(&mut self.schedulers[position].waiting) {
                self.move_scheduler(position)?;
            }
        }
        Ok(())
    }

    pub(super) fn move_validation_schedulers(&mut self) -> Result<()> {
        self.move_all_due(Interval::Validation, self.state.progress.validations)
    }

    pub(super) fn move_epoch_schedulers(&mut self) -> Result<()> {
        self.move_all_due(Interval::Epoch, self.state.progress.epoch + 1)
    }

    fn move_all_due(&mut self, interval: Interval, count: u64) -> Result<()> {
        for position in 0..self.schedulers.len() {
            if self.schedulers[position].is_due(interval, count) {
                self.move_scheduler(position)?;
            }
        }
        Ok(())
    }

    fn move_scheduler(&mut self, position: usize) -> Result<()> {
        let Slot { label, monitor, strict, .. } = &self.schedulers[position];
        let metric = monitor.as_ref().and_then(|name| self.state.metrics.get(name).copied());
        self.state.progress.scheduler_steps.reach(|stages| &mut stages.ready);
        if let (Some(name), None) = (monitor, metric) {
            let hint = suggest::hint(name, self.state.metrics.keys().map(String::as_str));
            let (rank, step) = self.place();
            let missing =
                format!("{label}, rank {rank}, step {step}: no metric \"{name}\" yet; {hint}");
            if *strict {
                bail!(
                    "{missing}. Monitor one of these, use interval = \"validation\", or set strict = false"
                );
            } else if self.said.once(("monitor", position)) {
                tracing::warn!("{missing}. It stands still while that is so");
            }
            return Ok(());
        }
        self.state.progress.scheduler_steps.reach(|stages| &mut stages.started);
        self.call_scheduler(position, |scheduler, groups| scheduler.step(metric, groups))?;
        self.state.progress.scheduler_steps.reach(|stages| &mut stages.processed);
        self.state.progress.scheduler_steps.reach(|stages| &mut stages.completed);
        Ok(())
    }

    /// Brings a new scheduler to where it would be had it run from the start. One that follows a
    /// metric begins here, since the metric's history is gone.
    pub(super) fn catch_up(&mut self, position: usize) -> Result<()> {
        let slot = &self.schedulers[position];
        let count = match slot.interval {
            _ if slot.monitor.is_some() => 0,
            Interval::Step => self.state.updates[slot.optimizer],
            Interval::Epoch => self.state.progress.epoch,
            Interval::Validation => self.state.progress.validations,
        };
        (0..count / slot.frequency).try_for_each(|_| {
            self.call_scheduler(position, |scheduler, groups| scheduler.step(None, groups))
        })
    }

    /// Calls a scheduler with its optimizer's groups, and takes up the values if they are sound.
    pub(super) fn call_scheduler<T>(
        &mut self,
        position: usize,
        call: impl FnOnce(&mut dyn Scheduler, &mut [ParameterGroup]) -> Result<T>,
    ) -> Result<T> {
        let (rank, step) = self.place();
        let Slot { label, scheduler, optimizer, .. } = &mut self.schedulers[position];
        let _span = self.profiler.span(label);
        let own = |group: &ParameterGroup| group.optimizer == *optimizer;
        let mut groups: Vec<_> =
            self.state.groups.iter().filter(|group| own(group)).cloned().collect();
        let result = call(scheduler.as_mut(), &mut groups).and_then(|result| {
            for (old, new) in self.state.groups.iter_mut().filter(|group| own(group)).zip(groups) {
                check_values(old, &new)?;
                old.values.extend(new.values);
            }
            Ok(result)
        });
        result.with_context(|| format!("{label}, rank {rank}, step {step}"))
    }
}

fn check_values(old: &ParameterGroup, new: &ParameterGroup) -> Result<()> {
    for (name, value) in &new.values {
        ensure!(
            old.values.contains_key(name),
            "set \"{name}\", which group \"{}\" does not have; {}",
            old.name,
            suggest::hint(name, old.values.keys().map(String::as_str))
        );
        ensure!(
            value.is_finite() && *value >= 0.0,
            "set {name} = {value} for group \"{}\"; it must be finite and not negative",
            old.name
        );
    }
    Ok(())
}
