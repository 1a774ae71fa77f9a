//! A component as a [`Hook`].

use std::path::{Path, PathBuf};

use anyhow::Result;
use roundpen_core::plugin::{Event, EventKind, Hook, Requests, Response, Subscription};
use roundpen_core::run::RunInfo;
use roundpen_core::suggest;
use roundpen_core::tracking::TrackerHandle;
use wasmtime::component::Resource;

use crate::bindings::hook_api;
use crate::fault::Fault;
use crate::host::Phase;
use crate::host::current_event::CurrentEvent;
use crate::imports::events::request_named;
use crate::instance::Instance;

pub struct WasmHook {
    instance: Instance,
    exports: hook_api::Guest,
    subscriptions: Vec<Subscription>,
    out: PathBuf,
}

impl WasmHook {
    pub fn new(mut instance: Instance, out: &Path) -> Result<Self> {
        instance.configure()?;
        let subscriptions = subscriptions(&mut instance)?;
        Ok(Self { exports: exports(&mut instance)?, instance, subscriptions, out: out.to_owned() })
    }
}

impl Hook for WasmHook {
    fn subscriptions(&self) -> Vec<Subscription> {
        self.subscriptions.clone()
    }

    fn start(&mut self, run: &RunInfo, trackers: &TrackerHandle) -> Result<()> {
        let Self { instance, exports, .. } = self;
        let run = instance.enter_run(run, &self.out)?;
        instance.host().trackers = Some(trackers.clone());
        let answer =
            instance.call("start", Phase::Start, |store| exports.call_start(store, &run))?;
        Ok(answer.map_err(|message| instance.refusal(message))?)
    }

    fn on_event(&mut self, event: &Event<'_>) -> Result<Response> {
        let Self { instance, exports, .. } = self;
        let (answer, response) = instance.call(event.kind.name(), Phase::Run, |store| {
            CurrentEvent::during(
                store,
                |host| &mut host.current_event,
                event,
                |store| exports.call_on_event(store, Resource::new_borrow(0)),
            )
        })?;
        answer.map_err(|message| instance.refusal(message))?;
        Ok(response)
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        self.instance.save()
    }

    fn restore(&mut self, state: &[u8]) -> Result<()> {
        self.instance.restore(state)
    }
}

fn exports(instance: &mut Instance) -> Result<hook_api::Guest, Fault> {
    instance.interface(|linked, store, all| hook_api::GuestIndices::new(linked)?.load(store, all))
}

/// What a configured hook wants, checked, with each event once.
pub fn subscriptions(instance: &mut Instance) -> Result<Vec<Subscription>, Fault> {
    let exports = exports(instance)?;
    let asked = instance.call("subscriptions", Phase::Start, |s| exports.call_subscriptions(s))?;
    let mut merged: Vec<Subscription> = Vec::new();
    for subscription in &asked {
        let new = check(subscription)
            .map_err(|fault| Fault { kind: fault.kind, ..instance.refusal(fault.message) })?;
        match merged.iter_mut().find(|earlier| earlier.event == new.event) {
            Some(earlier) => earlier.requests |= new.requests,
            None => merged.push(new),
        }
    }
    Ok(merged)
}

fn check(asked: &hook_api::Subscription) -> Result<Subscription, Fault> {
    let name = &asked.event;
    let event = EventKind::from_name(name).ok_or_else(|| {
        let hint = suggest::hint(name, EventKind::ALL.iter().map(|kind| kind.name()));
        Fault::contract(format!("subscribes to the unknown event \"{name}\"; {hint}"))
    })?;
    let mut requests = Requests::empty();
    for request in &asked.requests {
        requests |= request_named(request)?;
    }
    let allowed = event.allowed_requests();
    if let Some(request) = requests.difference(allowed).names().first() {
        let allowed = if allowed.is_empty() { "none".into() } else { allowed.names().join(", ") };
        return Err(Fault::contract(format!(
            "declares the request \"{request}\" at {name}, which allows {allowed}"
        )));
    }
    Ok(Subscription { event, requests })
}
