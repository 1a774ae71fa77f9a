//! Moves schedulers when they are due, and holds the learning rates that they set.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::config::{Interval, PluginConfig, TrainingConfig};
use roundpen_core::engine::ParameterGroup;
use roundpen_core::logging::LogMemory;
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::{INITIAL_LR, Scheduler};
use roundpen_core::profile::Profiler;
use roundpen_core::progress::Progress;
use roundpen_core::suggest;
use serde::{Deserialize, Serialize};

use crate::cadence::Length;

/// What a checkpoint keeps, besides each scheduler's own state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ScheduleState {
    /// The updates that each optimizer has applied.
    updates: Vec<u64>,
    /// The groups with the run file's values.
    initial_groups: Vec<ParameterGroup>,
    /// The groups with the values of the coming update.
    groups: Vec<ParameterGroup>,
}

pub(crate) struct Schedulers {
    slots: Vec<Slot>,
    state: ScheduleState,
    rank: usize,
    warned: LogMemory,
    profiler: Profiler,
}

impl Schedulers {
    pub fn new(
        config: &TrainingConfig,
        schedulers: Vec<(PluginConfig, Box<dyn Scheduler>)>,
        groups: Vec<ParameterGroup>,
        rank: usize,
        profiler: Profiler,
    ) -> Self {
        let slots = schedulers.into_iter().map(|scheduler| Slot::new(config, scheduler)).collect();
        let updates = vec![0; config.optimizer.len()];
        let state = ScheduleState { updates, initial_groups: groups.clone(), groups };
        Self { slots, state, rank, warned: LogMemory::default(), profiler }
    }

    /// The parameter groups, with the values of the coming update.
    pub fn groups(&self) -> &[ParameterGroup] {
        &self.state.groups
    }

    pub fn start(&mut self, config: &TrainingConfig, length: Length) -> Result<()> {
        (0..self.slots.len()).try_for_each(|position| {
            let Slot { interval, frequency, optimizer, .. } = self.slots[position];
            let steps =
                config.optimizer[optimizer].frequency.filter(|_| interval == Interval::Step);
            let plan = length.plan(interval, frequency.saturating_mul(steps.unwrap_or(1)));
            let is_chained = self.follows_another(position);
            let initial = self.state.initial_groups.clone();
            self.call(position, 0, |scheduler, groups| {
                let initial = initial.iter().filter(|group| group.optimizer == optimizer);
                for (group, initial) in groups.iter_mut().zip(initial).filter(|_| is_chained) {
                    group
                        .values
                        .extend(initial.values.get("lr").map(|&lr| (INITIAL_LR.into(), lr)));
                }
                let started = scheduler.start(plan, groups);
                for group in groups {
                    group.values.remove(INITIAL_LR);
                }
                started
            })
        })
    }

    /// Whether any optimizer has applied an update, in any attempt.
    pub fn has_updated(&self) -> bool {
        self.state.updates.iter().any(|&count| count > 0)
    }

    /// For each scheduler, the steps that wait for [`Self::after_batch`].
    pub fn waiting_steps(&self) -> Vec<u64> {
        self.slots.iter().map(|slot| slot.waiting).collect()
    }

    pub fn set_waiting_steps(&mut self, counts: &[u64]) {
        let slots = self.slots.iter_mut().zip(counts).filter(|(slot, _)| slot.monitor.is_some());
        slots.for_each(|(slot, &count)| slot.waiting = count);
    }

    /// Whether one of them follows a metric from step to step.
    pub fn monitor_each_step(&self) -> bool {
        self.slots.iter().any(|slot| slot.interval == Interval::Step && slot.monitor.is_some())
    }

    /// After a step in which the optimizers in `updated` applied their gradients. Those that follow a
    /// metric wait for [`Self::after_batch`].
    pub fn after_step(
        &mut self,
        updated: &[usize],
        progress: &mut Progress,
        metrics: &Metrics,
    ) -> Result<()> {
        updated.iter().for_each(|&optimizer| self.state.updates[optimizer] += 1);
        for position in 0..self.slots.len() {
            let slot = &mut self.slots[position];
            if updated.contains(&slot.optimizer)
                && slot.is_due(Interval::Step, self.state.updates[slot.optimizer])
            {
                match slot.monitor {
                    Some(_) => slot.waiting += 1,
                    None => self.step(position, progress, metrics)?,
                }
            }
        }
        Ok(())
    }

    /// After a batch, and any validation that follows it.
    pub fn after_batch(&mut self, progress: &mut Progress, metrics: &Metrics) -> Result<()> {
        for position in 0..self.slots.len() {
            for _ in 0..std::mem::take(&mut self.slots[position].waiting) {
                self.step(position, progress, metrics)?;
            }
        }
        Ok(())
    }

    /// After the `count`th epoch or validation.
    pub fn after(
        &mut self,
        interval: Interval,
        count: u64,
        progress: &mut Progress,
        metrics: &Metrics,
    ) -> Result<()> {
        for position in 0..self.slots.len() {
            if self.slots[position].is_due(interval, count) {
                self.step(position, progress, metrics)?;
            }
        }
        Ok(())
    }

    /// The shared state, and each scheduler's own by name.
    pub fn save(&mut self, step: u64) -> Result<(ScheduleState, BTreeMap<String, Vec<u8>>)> {
        let mut states = BTreeMap::new();
        for position in 0..self.slots.len() {
            let state = self.call(position, step, |scheduler, _| scheduler.save())?;
            states.insert(self.slots[position].name.clone(), state);
        }
        Ok((self.state.clone(), states))
    }

    /// Learning rates go on as saved. If the run file's rates differ or its schedulers `have_changed`,
    /// they are worked out anew, so that a change is never ignored.
    pub fn restore(
        &mut self,
        (saved, states): (&ScheduleState, &BTreeMap<String, Vec<u8>>),
        have_changed: bool,
        progress: &Progress,
    ) -> Result<()> {
        let go_on = !have_changed && saved.initial_groups == self.state.initial_groups;
        if go_on {
            self.state = saved.clone();
        } else {
            tracing::info!("rates follow the new settings, as if they had held from the start");
            self.state.updates.clone_from(&saved.updates);
        }
        let mut new = Vec::new();
        for position in 0..self.slots.len() {
            match states.get(&self.slots[position].name).filter(|_| go_on) {
                Some(state) => {
                    self.call(position, progress.step, |own, groups| own.restore(state, groups))?;
                }
                None => new.push(position),
            }
        }
        self.catch_up(&new, progress)
    }

    /// Whether an optimizer has several schedulers, and [`Self::catch_up`] would repeat all moves
    /// exactly. One of a chain cannot move to the curve of another length by itself, since it does not
    /// know what the others did to the learning rate.
    pub fn form_a_repeatable_chain(&self) -> bool {
        let is_chained = |position: usize| self.follows_another(position);
        let is_alike =
            |slot: &Slot| slot.monitor.is_none() && slot.interval == self.slots[0].interval;
        (0..self.slots.len()).any(is_chained) && self.slots.iter().all(is_alike)
    }

    fn follows_another(&self, position: usize) -> bool {
        self.slots[..position].iter().any(|other| other.optimizer == self.slots[position].optimizer)
    }

    /// Brings new schedulers to where they would be had they run from the start, taking turns as they
    /// would have. One that follows a metric begins here, since the metric's history is gone.
    fn catch_up(&mut self, positions: &[usize], progress: &Progress) -> Result<()> {
        // Each move, after the share of its optimizer's updates at which it falls.
        let mut moves = Vec::new();
        for &position in positions.iter().filter(|&&i| self.slots[i].monitor.is_none()) {
            let Slot { interval, frequency, optimizer, .. } = self.slots[position];
            let (count, turn) = match interval {
                Interval::Step => (self.state.updates[optimizer], 0),
                Interval::Validation => (progress.validations, 1),
                Interval::Epoch => (progress.epoch, 2),
            };
            let share = |n: u64| (n * frequency) as f64 / count as f64;
            moves.extend((1..=count / frequency).map(|n| (share(n), turn, position)));
        }
        moves.sort_by(|a, b| a.0.total_cmp(&b.0).then((a.1, a.2).cmp(&(b.1, b.2))));
        moves.into_iter().try_for_each(|(.., position)| {
            self.call(position, progress.step, |scheduler, groups| scheduler.step(None, groups))
        })
    }

    fn step(&mut self, position: usize, progress: &mut Progress, metrics: &Metrics) -> Result<()> {
        let (Slot { label, monitor, strict, .. }, step) = (&self.slots[position], progress.step);
        let metric = monitor.as_ref().and_then(|name| metrics.get(name).copied());
        progress.scheduler_steps.reach(|stages| &mut stages.ready);
        if let (Some(name), None) = (monitor, metric) {
            let (rank, hint) = (self.rank, suggest::hint(name, metrics.keys().map(String::as_str)));
            let missing =
                format!("{label}, rank {rank}, step {step}: no metric \"{name}\" yet; {hint}");
            if *strict {
                bail!(
                    "{missing}. Monitor one of these, use interval = \"validation\", or set strict = false"
                );
            } else if self.warned.once(position) {
                tracing::warn!("{missing}. It stands still while that is so");
            }
            return Ok(());
        }
        progress.scheduler_steps.reach(|stages| &mut stages.started);
        self.call(position, step, |scheduler, groups| scheduler.step(metric, groups))?;
        progress.scheduler_steps.reach(|stages| &mut stages.processed);
        progress.scheduler_steps.reach(|stages| &mut stages.completed);
        Ok(())
    }

    /// Calls a scheduler with its optimizer's groups, and takes up the values if they are valid.
    fn call<T>(
        &mut self,
        position: usize,
        step: u64,
        call: impl FnOnce(&mut dyn Scheduler, &mut [ParameterGroup]) -> Result<T>,
    ) -> Result<T> {
        let Slot { label, scheduler, optimizer, .. } = &mut self.slots[position];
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
        result.with_context(|| format!("{label}, rank {}, step {step}", self.rank))
    }
}

struct Slot {
    name: String,
    /// `scheduler "NAME"`, for messages and the profile.
    label: String,
    scheduler: Box<dyn Scheduler>,
    optimizer: usize,
    interval: Interval,
    frequency: u64,
    monitor: Option<String>,
    strict: bool,
    /// Steps that wait for the validation after their update.
    waiting: u64,
}

impl Slot {
    fn new(run: &TrainingConfig, (config, scheduler): (PluginConfig, Box<dyn Scheduler>)) -> Self {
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
