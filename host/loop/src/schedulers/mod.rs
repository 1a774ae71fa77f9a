//! Moves schedulers when they are due, and holds the learning rates and other values that they set.

mod values;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use roundpen_core::config::{Interval, PluginConfig, TrainingConfig};
use roundpen_core::engine::{Engine, ParameterGroup, SchedulerMove};
use roundpen_core::logging::LogMemory;
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::Scheduler;
use roundpen_core::profile::Profiler;
use roundpen_core::progress::Progress;
use roundpen_core::suggest;
use serde::{Deserialize, Serialize};
use values::{Values, View};

use crate::cadence::RunLength;

/// What a checkpoint keeps, besides each scheduler's own state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ScheduleState {
    /// The updates that each optimizer has applied.
    updates: Vec<u64>,
    /// In manual optimization: how often the model has moved each scheduler.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    moves: BTreeMap<String, u64>,
    #[serde(flatten)]
    values: Values,
}

pub(crate) struct Schedulers {
    slots: Vec<Slot>,
    state: ScheduleState,
    /// Whether only the model moves them.
    is_manual: bool,
    /// The named values as the model has them.
    sent_to_model: Metrics,
    rank: usize,
    warned: LogMemory,
    profiler: Profiler,
}

impl Schedulers {
    pub fn new(
        config: &TrainingConfig,
        schedulers: Vec<(PluginConfig, Box<dyn Scheduler>)>,
        engine: &dyn Engine,
        rank: usize,
        profiler: Profiler,
    ) -> Self {
        let slots = schedulers.into_iter().map(|scheduler| Slot::new(config, scheduler)).collect();
        let updates = vec![0; config.optimizer.len()];
        let values = Values::new(engine.groups(), config.values.clone());
        let state = ScheduleState { updates, moves: BTreeMap::new(), values };
        let (is_manual, sent_to_model) =
            (engine.manual_optimization().is_some(), config.values.clone());
        Self {
            slots,
            state,
            is_manual,
            sent_to_model,
            rank,
            warned: LogMemory::default(),
            profiler,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The parameter groups, with the values of the coming update.
    pub fn groups(&self) -> &[ParameterGroup] {
        &self.state.values.groups
    }

    /// The named values, if they have changed since the last call.
    pub fn take_new_values(&mut self) -> Option<&Metrics> {
        (self.sent_to_model != self.state.values.named).then(|| {
            self.sent_to_model.clone_from(&self.state.values.named);
            &self.sent_to_model
        })
    }

    /// The values of the coming update that are logged, under their metrics' names.
    pub fn metrics(&self) -> Vec<(String, f64)> {
        self.state.values.metrics(|key| self.targets(key))
    }

    fn targets(&self, key: &str) -> bool {
        self.slots.iter().any(|slot| slot.view.target == key)
    }

    pub fn start(&mut self, config: &TrainingConfig, length: RunLength) -> Result<()> {
        (0..self.slots.len()).try_for_each(|position| {
            let Slot { interval, frequency, view: View { optimizer, .. }, .. } =
                self.slots[position];
            let steps =
                config.optimizer[optimizer].frequency.filter(|_| interval == Interval::Step);
            let plan = length.plan(interval, frequency.saturating_mul(steps.unwrap_or(1)));
            self.slots[position].view.shows_initial_lr = self.is_chained(position);
            let started = self.call(position, 0, |scheduler, groups| scheduler.start(plan, groups));
            self.slots[position].view.shows_initial_lr = false;
            started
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

    /// Whether the next batch must wait for each step's result: a scheduler follows a metric from step
    /// to step, or the model can see that one has moved.
    pub fn need_each_step(&self) -> bool {
        let feeds_model = !self.state.values.named.is_empty();
        let is_urgent = |own: &Slot| own.monitor.is_some() || feeds_model;
        self.is_manual || self.slots.iter().any(|s| s.interval == Interval::Step && is_urgent(s))
    }

    /// In manual optimization: stores the `values` that the model's groups have, and runs its `moves`.
    pub fn follow(
        &mut self,
        values: Vec<Metrics>,
        moves: &[SchedulerMove],
        progress: &mut Progress,
        metrics: &Metrics,
    ) -> Result<()> {
        self.state.values.groups.iter_mut().zip(values).for_each(|(group, own)| group.values = own);
        for SchedulerMove { scheduler, metric, is_made } in moves {
            let position = self.slots.iter().position(|slot| slot.name == *scheduler);
            let position =
                position.with_context(|| format!("there is no scheduler {scheduler}"))?;
            *self.state.moves.entry(scheduler.clone()).or_default() += 1;
            match metric {
                _ if *is_made => {}
                Some(_) => self.call(position, progress.step, |own, all| own.step(*metric, all))?,
                None => self.step(position, progress, metrics)?,
            }
        }
        Ok(())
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
            if !self.is_manual
                && updated.contains(&slot.view.optimizer)
                && slot.is_due(Interval::Step, self.state.updates[slot.view.optimizer])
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
            if !self.is_manual && self.slots[position].is_due(interval, count) {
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
        let values = self.state.values.continued_from(&saved.values, |key| self.targets(key));
        let go_on = !have_changed && values.is_some();
        (self.state.updates, self.state.moves) = (saved.updates.clone(), saved.moves.clone());
        match values.filter(|_| go_on) {
            Some(values) => self.state.values = values,
            None => {
                tracing::info!("rates follow the new settings, as if they had held from the start")
            }
        }
        // The engine has restored the checkpoint's named values, which may differ, so send them again.
        self.sent_to_model.clear();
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
        let is_alike =
            |slot: &Slot| slot.monitor.is_none() && slot.interval == self.slots[0].interval;
        (0..self.slots.len()).any(|position| self.is_chained(position))
            && self.slots.iter().all(is_alike)
    }

    /// Whether an earlier scheduler sets the same value of the same optimizer.
    fn is_chained(&self, position: usize) -> bool {
        let View { optimizer, target, .. } = &self.slots[position].view;
        let mut earlier = self.slots[..position].iter().map(|slot| &slot.view);
        earlier.any(|other| other.optimizer == *optimizer && other.target == *target)
    }

    /// Brings new schedulers to where they would be had they run from the start, taking turns as they
    /// would have. One that follows a metric begins here, since the metric's history is gone.
    fn catch_up(&mut self, positions: &[usize], progress: &Progress) -> Result<()> {
        // Each move, after the share of its optimizer's updates at which it falls.
        let mut moves = Vec::new();
        for &position in positions.iter().filter(|&&i| self.slots[i].monitor.is_none()) {
            let Slot { interval, frequency, ref name, ref view, .. } = self.slots[position];
            let frequency = if self.is_manual { 1 } else { frequency };
            let (count, turn) = match interval {
                _ if self.is_manual => (self.state.moves.get(name).copied().unwrap_or(0), 0),
                Interval::Step => (self.state.updates[view.optimizer], 0),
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

    /// Calls a scheduler with its optimizer's groups, and stores the new values if they are valid.
    fn call<T>(
        &mut self,
        position: usize,
        step: u64,
        call: impl FnOnce(&mut dyn Scheduler, &mut [ParameterGroup]) -> Result<T>,
    ) -> Result<T> {
        let Slot { label, scheduler, view, .. } = &mut self.slots[position];
        let (_span, values) = (self.profiler.span(label), &mut self.state.values);
        let result = values.groups_for(view).and_then(|mut groups| {
            let result = call(scheduler.as_mut(), &mut groups)?;
            values.update_from(view, groups).map(|()| result)
        });
        result.with_context(|| format!("{label}, rank {}, step {step}", self.rank))
    }
}

struct Slot {
    name: String,
    /// `scheduler "NAME"`, for messages and the profile.
    label: String,
    scheduler: Box<dyn Scheduler>,
    view: View,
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
            view: View {
                optimizer: run.optimizer_of(&config),
                target: config.target.unwrap_or_else(|| "lr".into()),
                shows_all: scheduler.sees_all_values(),
                shows_initial_lr: false,
            },
            scheduler,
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
