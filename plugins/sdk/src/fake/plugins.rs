//! Calls each kind of plugin in the order that the real host does.

use std::collections::HashMap;

use serde_json::Value;

use super::event::Delivered;
use super::{FakeEvent, Outcome, host, run};
use crate::record::{At, Body, Record};
use crate::{Event, Group, Hook, Plan, Result, Scheduler, Tracker, bail, config, ensure, state};

/// A tracker under test. A replay that it asks for happens before the call that asked returns.
pub struct FakeTracker<T> {
    /// The tracker itself.
    pub plugin: T,
    config: Value,
    seq: u64,
    /// The records that it has taken, without the void ones.
    journal: Vec<Record>,
    /// The journal as it was at each saved state.
    saved_journals: HashMap<Vec<u8>, Vec<Record>>,
}

impl<T: Tracker> FakeTracker<T> {
    /// Configures and starts it.
    pub fn start(config: Value) -> Result<Self> {
        let plugin = Self::open(&config, &[], 0)?;
        let (journal, saved_journals) = Default::default();
        let mut started = Self { plugin, config, seq: 0, journal, saved_journals };
        started.replay_if_requested()?;
        Ok(started)
    }

    fn open(config: &Value, saved: &[u8], newest_seq: u64) -> Result<T> {
        host(|host| (host.wants_replay, host.heartbeat) = (false, 0.0));
        let mut plugin: T = config::parse(config)?;
        plugin.configure()?;
        state::restore(plugin.state(), saved)?;
        allow_replay(Some(newest_seq), || plugin.start(&run()))?;
        Ok(plugin)
    }

    /// Writes one batch of records at `step`. If it fails, the next batch takes the same `seq`s.
    pub fn write(&mut self, step: u64, bodies: impl IntoIterator<Item = Body>) -> Result {
        let at = |seq| At { seq, step, epoch: 0, time: crate::system::now() + seq as f64 };
        let records = (self.seq + 1..).zip(bodies).map(|(seq, body)| Record { at: at(seq), body });
        let records: Vec<Record> = records.collect();
        allow_replay(records.last().map(|last| last.at.seq), || self.plugin.write(&records))?;
        self.seq += records.len() as u64;
        for record in records {
            if let Body::Rewind { kept_seq } = record.body {
                self.journal.retain(|earlier| earlier.at.seq <= kept_seq);
            }
            self.journal.push(record);
        }
        self.replay_if_requested()
    }

    fn replay_if_requested(&mut self) -> Result {
        let is_requested = host(|host| std::mem::take(&mut host.wants_replay));
        let Some(first) = self.journal.first().filter(|_| is_requested) else { return Ok(()) };
        // A real journal begins with this record, which most tests leave out.
        if first.body != Body::Start {
            let at = At { time: first.at.time, ..At::default() };
            self.plugin.write(&[Record { at, body: Body::Start }])?;
        }
        self.plugin.write(&self.journal)
    }

    /// Writes one record of scalars.
    pub fn scalars(&mut self, step: u64, values: &[(&str, f64)]) -> Result {
        let values = values.iter().map(|&(name, value)| (name.into(), value));
        self.write(step, [Body::Scalars(values.collect())])
    }

    /// Moves the clock to the next heartbeat, and makes that call.
    pub fn heartbeat(&mut self) -> Result {
        let seconds = host(|host| host.heartbeat);
        ensure!(seconds > 0.0, "the tracker has not called set_heartbeat");
        host(|host| host.clock += seconds);
        self.plugin.heartbeat()
    }

    /// The `seq` of the last record written, for a later rewind to keep.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Its state, for [`FakeTracker::restart_from`].
    pub fn save(&mut self) -> Result<Vec<u8>> {
        let saved = state::save(self.plugin.state())?;
        self.saved_journals.insert(saved.clone(), self.journal.clone());
        Ok(saved)
    }

    /// Replaces it with a new instance that has its present state.
    pub fn restart(&mut self) -> Result {
        let saved = self.save()?;
        self.restart_from(&saved)
    }

    /// Replaces it with a new instance that has an earlier state, as after a crash.
    pub fn restart_from(&mut self, saved: &[u8]) -> Result {
        if let Some(journal) = self.saved_journals.get(saved) {
            self.journal.clone_from(journal);
        }
        let newest_seq = self.journal.last().map_or(0, |last| last.at.seq);
        self.plugin = Self::open(&self.config, saved, newest_seq)?;
        self.replay_if_requested()
    }

    /// Says that no more records will come.
    pub fn close(&mut self) -> Result {
        self.plugin.close()
    }
}

fn allow_replay(newest_seq: Option<u64>, call: impl FnOnce() -> Result) -> Result {
    host(|host| host.newest_seq = newest_seq);
    let result = call();
    host(|host| host.newest_seq = None);
    result
}

/// A hook under test.
pub struct FakeHook<H> {
    /// The hook itself.
    pub plugin: H,
    config: Value,
}

impl<H: Hook> FakeHook<H> {
    /// Configures and starts it.
    pub fn start(config: Value) -> Result<Self> {
        let mut plugin: H = config::parse(&config)?;
        plugin.configure()?;
        plugin.start(&run())?;
        Ok(Self { plugin, config })
    }

    /// Delivers an event, if the hook subscribes to it. An undeclared request is an error.
    pub fn send(&mut self, event: FakeEvent) -> Result<Outcome> {
        let kind = event.kind;
        let mut wanted = self.plugin.subscriptions();
        wanted.retain(|subscription| subscription.event == kind);
        if wanted.is_empty() {
            return Ok(Outcome::default());
        }
        let delivered = Delivered { event, outcome: Default::default() };
        self.plugin.on_event(&Event::new(&delivered, None)?)?;
        let outcome = delivered.outcome.into_inner();
        for request in &outcome.requests {
            let is_declared = wanted.iter().any(|own| own.requests.contains(request));
            ensure!(is_declared, "{} is not declared for {}", request.name(), kind.name());
        }
        Ok(outcome)
    }

    /// Replaces it with a new instance that has its present state, as on resume.
    pub fn restart(&mut self) -> Result {
        let saved = state::save(self.plugin.state())?;
        *self = Self::start(self.config.clone())?;
        state::restore(self.plugin.state(), &saved)
    }
}

/// A scheduler under test.
pub struct FakeScheduler<S> {
    /// The scheduler itself.
    pub plugin: S,
    /// The values of the coming update.
    pub groups: Vec<Group>,
    config: Value,
    first_groups: Vec<Group>,
}

impl<S: Scheduler> FakeScheduler<S> {
    /// Starts it for a run of `steps`, on one group with the learning rate `lr` and a momentum of 0.9.
    pub fn start(config: Value, steps: u64, lr: f64) -> Result<Self> {
        let groups = vec![Group::new("default", &[("lr", lr), ("momentum", 0.9)])];
        Self::start_with(config, plan_of(steps), groups)
    }

    /// Starts it with any plan and groups.
    pub fn start_with(config: Value, plan: Plan, first_groups: Vec<Group>) -> Result<Self> {
        let mut plugin: S = config::parse(&config)?;
        plugin.configure()?;
        let mut groups = first_groups.clone();
        plugin.start(plan, &mut groups)?;
        let started = Self { plugin, groups, config, first_groups };
        started.check()?;
        Ok(started)
    }

    /// The first group's learning rate.
    pub fn lr(&self) -> f64 {
        self.groups[0].lr()
    }

    /// Moves one step, and returns the first group's new learning rate.
    pub fn step(&mut self, metric: Option<f64>) -> Result<f64> {
        self.plugin.step(metric, &mut self.groups)?;
        self.check()?;
        Ok(self.lr())
    }

    /// Replaces it with a new instance that has its present state, as on resuming a run of `steps`.
    pub fn restart(&mut self, steps: u64) -> Result {
        let saved = state::save(self.plugin.state())?;
        let new = Self::start_with(self.config.clone(), plan_of(steps), self.first_groups.clone())?;
        self.plugin = new.plugin;
        state::restore(self.plugin.state(), &saved)?;
        self.plugin.resume(&mut self.groups)?;
        self.check()
    }

    fn check(&self) -> Result {
        let is_rate = |key: &str| ["lr", "momentum", "weight_decay"].contains(&key);
        let mut values = self.groups.iter().flat_map(|group| &group.values);
        match values.find(|(key, value)| !value.is_finite() || *value < 0.0 && is_rate(key)) {
            Some((key, value)) => bail!("the scheduler set {key} to {value}"),
            None => Ok(()),
        }
    }
}

fn plan_of(steps: u64) -> Plan {
    Plan { scheduler_steps: Some(steps), updates: Some(steps), updates_per_epoch: Some(steps) }
}
