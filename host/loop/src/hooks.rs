//! Calls hooks, and turns their answers into agreed requests and metrics.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use roundpen_core::config::{OnError, PluginConfig};
use roundpen_core::engine::{ParameterGroup, Tensors};
use roundpen_core::plugin::{
    Arrays, Details, Event, EventKind, Hook, Requests, Response, Subscription,
};
use roundpen_core::profile::Profiler;
use roundpen_core::progress::Progress;
use roundpen_core::tracking::{TrackerHandle, check_name};

use crate::checkpointer::Pins;
use crate::metric_log::MetricLog;
use crate::peers::Peers;

pub(crate) struct Hooks {
    slots: Vec<Slot>,
    rank: usize,
    profiler: Profiler,
}

impl Hooks {
    pub fn new(
        hooks: Vec<(PluginConfig, Box<dyn Hook>)>,
        rank: usize,
        profiler: Profiler,
    ) -> Result<Self> {
        Ok(Self { slots: hooks.into_iter().map(Slot::new).collect::<Result<_>>()?, rank, profiler })
    }

    pub fn has_subscriber(&self, kind: EventKind) -> bool {
        self.slots.iter().any(|slot| slot.declared(kind).is_some())
    }

    /// Whether any hook may make `request`, at some event.
    pub fn may_ask_for(&self, request: Requests) -> bool {
        self.slots.iter().flat_map(|slot| &slot.subscriptions).any(|s| s.requests.contains(request))
    }

    /// The best checkpoint: the first pin of the first hook that has pinned any.
    pub fn first_pin(&self, pins: &Pins) -> Option<String> {
        self.slots.iter().find_map(|slot| pins.get(&slot.name)?.first().cloned())
    }

    /// What each hook has added to its sums on this rank since they were last taken.
    pub fn addends(&self) -> BTreeMap<String, Arrays> {
        let waiting = self.slots.iter().filter(|slot| !slot.addends.is_empty());
        waiting.map(|slot| (slot.name.clone(), slot.addends.clone())).collect()
    }

    pub fn restore_addends(&mut self, saved: &BTreeMap<String, Arrays>) -> Result<()> {
        let restore = |slot: &mut Slot| saved.get(&slot.name).map(|own| slot.addends.merge(own));
        self.slots.iter_mut().filter_map(restore).collect()
    }

    pub fn start(&mut self, trackers: &TrackerHandle) -> Result<()> {
        for slot in &mut self.slots {
            slot.call((self.rank, 0), |hook| hook.start(trackers.run(), trackers))?;
        }
        Ok(())
    }

    /// Each hook's state on this rank, by name.
    pub fn save(&mut self, step: u64) -> Result<BTreeMap<String, Vec<u8>>> {
        let mut states = BTreeMap::new();
        for slot in &mut self.slots {
            let state = slot.call((self.rank, step), |hook| hook.save())?;
            states.extend(state.map(|state| (slot.name.clone(), state)));
        }
        Ok(states)
    }

    pub fn restore(&mut self, states: &BTreeMap<String, Vec<u8>>, step: u64) -> Result<()> {
        for slot in &mut self.slots {
            if let Some(state) = states.get(&slot.name) {
                slot.call((self.rank, step), |hook| hook.restore(state))?;
            }
        }
        Ok(())
    }
}

/// The hooks, with what they can see of the run.
pub(crate) struct Events<'a> {
    pub hooks: &'a mut Hooks,
    pub peers: &'a mut Peers,
    pub log: &'a mut MetricLog,
    pub progress: &'a Progress,
    pub groups: &'a [ParameterGroup],
    pub frozen: &'a BTreeSet<String>,
}

/// What the hooks of all ranks ask the loop to do.
#[derive(Default)]
pub(crate) struct Answers {
    pub requests: Requests,
    /// Hooks by name, each with the checkpoints that it pins from now on.
    pub pins: Vec<(String, Vec<String>)>,
    /// Groups by name, each to be frozen or to train.
    pub frozen: BTreeMap<String, bool>,
}

impl Events<'_> {
    /// Calls each subscriber in turn, and logs the metrics that they report. Collective where one has
    /// declared a request.
    pub fn emit(
        &mut self,
        kind: EventKind,
        details: Details<'_>,
        tensors: &dyn Tensors,
    ) -> Result<Answers> {
        let Self { hooks, peers, log, progress, groups, frozen } = self;
        let mut answers = Answers::default();
        // This rank's requests that the others have not heard yet.
        let mut unsent = None;
        for slot in &mut hooks.slots {
            let Some(mut declared) = slot.declared(kind) else { continue };
            let sums = declared.take(Requests::SUM).then(|| std::mem::take(&mut slot.addends));
            let sums = sums.map(|own| peers.sum(&own)).transpose()?.transpose();
            let (metrics, trackers) = (log.latest(), log.trackers());
            let span = hooks.profiler.span(&slot.label);
            let mut addends = std::mem::take(&mut slot.addends);
            let own = slot.call((hooks.rank, progress.step), |hook| {
                let sums = sums?;
                let details =
                    Details { sums: sums.as_ref(), frozen_groups: Some(frozen), ..details };
                let event = Event { kind, details, progress, metrics, groups, tensors, trackers };
                let response = check_response(hook.on_event(&event)?, declared, kind)?;
                addends.merge(&response.addends).map(|()| response)
            })?;
            drop(span);
            slot.addends = addends;
            let own = own.unwrap_or_default();
            if declared.is_empty() || details.sanity {
                continue;
            }
            if matches!(kind, EventKind::ValidationBatch | EventKind::TestBatch) {
                log.add_to_evaluation("", &own.metrics);
                continue;
            }
            let requests = own.requests | unsent.take().unwrap_or_default();
            if declared.intersects(Requests::REPORT | Requests::KEEP | Requests::FREEZE) {
                // Agreed at once, so that the next hook reads the same metrics on every rank.
                let agreed = peers.agree(Response { requests, ..own })?;
                answers.requests |= agreed.requests;
                answers.pins.extend(agreed.keep.map(|names| (slot.name.clone(), names)));
                answers.frozen.extend(agreed.frozen);
                log.record_reported(kind, &agreed.metrics)?;
            } else {
                unsent = Some(requests);
            }
        }
        if let Some(requests) = unsent {
            answers.requests |= peers.agree(Response { requests, ..Response::default() })?.requests;
        }
        Ok(answers)
    }
}

struct Slot {
    name: String,
    /// `hook "NAME"`, for messages and the profile.
    label: String,
    /// `None` once it has failed on this rank. Its subscriptions still count, since other ranks
    /// may still run it.
    hook: Option<Box<dyn Hook>>,
    subscriptions: Vec<Subscription>,
    on_error: OnError,
    /// What it has added to its sums on this rank since they were last taken.
    addends: Arrays,
}

impl Slot {
    fn new((config, hook): (PluginConfig, Box<dyn Hook>)) -> Result<Self> {
        let label = format!("hook \"{}\"", config.name);
        let subscriptions = hook.subscriptions();
        for Subscription { event, requests } in &subscriptions {
            let refused = requests.difference(event.allowed_requests()).names().join(", ");
            ensure!(refused.is_empty(), "{label} cannot ask for {refused} at {}", event.name());
        }
        let on_error = config.on_error.unwrap_or_default();
        let (name, addends) = (config.name, Arrays::default());
        Ok(Self { name, label, hook: Some(hook), subscriptions, on_error, addends })
    }

    /// The requests that it may make at `kind`, if it subscribes.
    fn declared(&self, kind: EventKind) -> Option<Requests> {
        let own = self.subscriptions.iter().filter(|subscription| subscription.event == kind);
        own.map(|subscription| subscription.requests).reduce(|all, more| all | more)
    }

    /// Makes a call under the hook's failure policy. A disabled hook gives `None`.
    fn call<T>(
        &mut self,
        (rank, step): (usize, u64),
        call: impl FnOnce(&mut dyn Hook) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(hook) = &mut self.hook else { return Ok(None) };
        let result = call(hook.as_mut())
            .with_context(|| format!("{}, rank {rank}, step {step}", self.label));
        if result.is_err() {
            self.hook = None;
        }
        match result {
            Err(error) if self.on_error == OnError::Disable => {
                tracing::warn!(
                    audience = "all",
                    "{error:#}; the hook is disabled, and the run goes on"
                );
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

/// Refuses a request that was not declared: ranks exchange requests only where one is declared.
fn check_response(mut response: Response, declared: Requests, kind: EventKind) -> Result<Response> {
    if !response.metrics.is_empty() {
        response.metrics.iter().try_for_each(|(name, _)| check_name(name))?;
        response.requests |= Requests::REPORT;
    }
    if response.keep.is_some() {
        response.requests |= Requests::KEEP;
    }
    let undeclared = response.requests.difference(declared);
    ensure!(
        undeclared.is_empty(),
        "asked for {} at {} without declaring it; add it to that subscription",
        undeclared.names().join(", "),
        kind.name()
    );
    Ok(response)
}
