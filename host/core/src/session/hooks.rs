//! Calls hooks, and turns their answers into agreed requests and metrics.

use anyhow::{Context, Result, ensure};

use super::Session;
use super::meeting::Notes;
use crate::checkpoint;
use crate::config::{OnError, PluginConfig};
use crate::metrics::Sums;
use crate::plugin::{Details, Event, EventKind, Hook, Requests, Response, Subscription};
use crate::tracking::check_name;

pub(super) struct Slot {
    pub name: String,
    /// `hook "NAME"`, for messages and the profile.
    label: String,
    /// `None` once it has failed on this rank. Its subscriptions still vote, since other ranks
    /// may still run it.
    hook: Option<Box<dyn Hook>>,
    subscriptions: Vec<Subscription>,
    on_error: OnError,
}

impl Slot {
    pub fn new((config, hook): (PluginConfig, Box<dyn Hook>)) -> Result<Self> {
        let label = format!("hook \"{}\"", config.name);
        let subscriptions = hook.subscriptions();
        for Subscription { event, requests } in &subscriptions {
            let refused = requests.without(event.allowed_requests()).names().join(", ");
            ensure!(refused.is_empty(), "{label} cannot ask for {refused} at {}", event.name());
        }
        let on_error = config.on_error.unwrap_or_default();
        Ok(Self { name: config.name, label, hook: Some(hook), subscriptions, on_error })
    }

    /// The requests that it may make at `kind`, if it subscribes.
    fn declared(&self, kind: EventKind) -> Option<Requests> {
        let own = self.subscriptions.iter().filter(|subscription| subscription.event == kind);
        own.map(|subscription| subscription.requests).reduce(|all, more| all | more)
    }

    /// Makes a call under the hook's failure policy. A disabled hook gives `None`.
    pub fn call<T>(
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

/// Refuses an answer that was not declared, since no other rank would be there to hear it.
fn checked(mut response: Response, declared: Requests, kind: EventKind) -> Result<Response> {
    if !response.metrics.is_empty() {
        response.metrics.iter().try_for_each(|(name, _)| check_name(name))?;
        response.requests |= Requests::REPORT;
    }
    if response.keep.is_some() {
        response.requests |= Requests::KEEP;
    }
    let undeclared = response.requests.without(declared);
    ensure!(
        undeclared.is_empty(),
        "asked for {} at {} without declaring it; add it to that subscription",
        undeclared.names().join(", "),
        kind.name()
    );
    Ok(response)
}

impl Session<'_> {
    pub(super) fn has_subscriber(&self, kind: EventKind) -> bool {
        self.hooks.iter().any(|slot| slot.declared(kind).is_some())
    }

    /// This rank and its step, as messages about plugins name them.
    pub(super) fn place(&self) -> (usize, u64) {
        (self.ranks.rank(), self.state.progress.step)
    }

    /// Calls each subscriber in turn. Collective where one has declared a request.
    pub(super) fn emit(&mut self, kind: EventKind, details: Details<'_>) -> Result<()> {
        if !self.has_subscriber(kind) {
            return Ok(());
        }
        let may_keep = kind.allowed_requests().contains(Requests::KEEP);
        let moment =
            may_keep.then(|| checkpoint::name_at(self.state.progress.step, self.window.batches));
        let details = Details { checkpoint: moment.as_deref().or(details.checkpoint), ..details };
        let mut votes = None;
        for position in 0..self.hooks.len() {
            let Some(declared) = self.hooks[position].declared(kind) else { continue };
            let Response { requests, metrics, keep } =
                self.ask(position, kind, details, declared)?;
            if declared.is_empty() || details.sanity {
                continue;
            }
            if matches!(kind, EventKind::ValidationBatch | EventKind::TestBatch) {
                self.reported.merge(&metrics);
                continue;
            }
            let requests = requests | votes.take().unwrap_or_default();
            if declared.contains(Requests::REPORT) || declared.contains(Requests::KEEP) {
                // Agreed at once, so that the next hook reads the same metrics on every rank.
                let agreed =
                    self.meet(Notes { requests, sums: metrics, keep, ..Notes::default() })?;
                self.take_requests(agreed.requests);
                self.take_reported(kind, &agreed.sums)?;
                if let Some(names) = agreed.keep {
                    self.keep(position, names)?;
                }
            } else {
                votes = Some(requests);
            }
        }
        if let Some(requests) = votes {
            let agreed = self.meet(Notes { requests, ..Notes::default() })?;
            self.take_requests(agreed.requests);
        }
        Ok(())
    }

    fn ask(
        &mut self,
        position: usize,
        kind: EventKind,
        details: Details<'_>,
        declared: Requests,
    ) -> Result<Response> {
        let place = self.place();
        let slot = &mut self.hooks[position];
        let _span = self.profiler.span(&slot.label);
        let event = Event {
            kind,
            details,
            progress: &self.state.progress,
            metrics: &self.state.metrics,
            groups: &self.state.groups,
            tensors: &*self.engine,
            trackers: &self.trackers,
        };
        Ok(slot
            .call(place, |hook| checked(hook.on_event(&event)?, declared, kind))?
            .unwrap_or_default())
    }

    fn take_requests(&mut self, requests: Requests) {
        self.requests |= requests;
        if self.take_request(Requests::STOP) {
            (self.state.stop_requested, self.unsaved) = (true, true);
        }
    }

    /// Metrics reported around a batch are logged with the step; all others at once.
    fn take_reported(&mut self, kind: EventKind, sums: &Sums) -> Result<()> {
        let means = sums.means().map(|(name, mean)| (name.to_owned(), mean));
        if matches!(kind, EventKind::BatchStart | EventKind::BeforeUpdate | EventKind::BatchEnd) {
            self.state.metrics.extend(means);
            self.add_training_sums("", sums);
            return Ok(());
        }
        self.log_results(means.collect())
    }
}
