//! A component as a [`Tracker`].

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use roundpen_core::plugin::Kind;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking::{Body, Record, ReplayRequest, Tracker, TrackerError, TrackerFactory};
use serde_json::Value;
use wasmtime::Store;

use crate::bindings::journal::Entry;
use crate::bindings::tracker_api::{Failure, Guest, GuestIndices};
use crate::component::Component;
use crate::host::attachments::Attachments;
use crate::host::{Host, Phase};
use crate::instance::Instance;
use crate::profile::Profile;

/// A longer `retry-after` is probably a timestamp or a mistake.
const MAX_RETRY_SECONDS: f64 = 3600.0;

pub struct Factory(pub Component, pub Arc<Profile>);

impl TrackerFactory for Factory {
    fn open(
        &self,
        run: &RunInfo,
        out: &Path,
        state: Option<&[u8]>,
        replay: &ReplayRequest,
    ) -> Result<Box<dyn Tracker>, TrackerError> {
        let mut instance = Instance::of_kind(Kind::Tracker, &self.0, &self.1)?;
        instance.configure()?;
        instance.host().attachments = Attachments::new(out, run.rank, &self.1.name);
        let run = instance.enter_run(run, out)?;
        instance.host().replay = replay.clone();
        if let Some(state) = state {
            instance.restore(state)?;
        }
        let mut tracker = WasmTracker { exports: exports(&mut instance)?, instance };
        tracker.call("start", Phase::Start, |api, store| api.call_start(store, &run))?;
        Ok(Box::new(tracker))
    }

    fn writes_only_files(&self) -> bool {
        !self.1.grants.has_http()
    }
}

struct WasmTracker {
    instance: Instance,
    exports: Guest,
}

impl WasmTracker {
    fn call(
        &mut self,
        what: &'static str,
        phase: Phase,
        call: impl FnOnce(&Guest, &mut Store<Host>) -> wasmtime::Result<Result<(), Failure>>,
    ) -> Result<(), TrackerError> {
        let answer = self.instance.call(what, phase, |store| call(&self.exports, store));
        let Err(failure) = answer.map_err(anyhow::Error::from)? else { return Ok(()) };
        let fault = self.instance.refusal(failure.message);
        if !failure.retry {
            return Err(TrackerError::Fatal(fault.into()));
        }
        let seconds = failure.retry_after.map(|seconds| seconds.clamp(0.0, MAX_RETRY_SECONDS));
        let after = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        Err(TrackerError::Retry { cause: fault.message, after })
    }
}

impl Tracker for WasmTracker {
    fn write(&mut self, records: &[Record]) -> Result<(), TrackerError> {
        let attachments = &mut self.instance.host().attachments;
        let entries: Vec<Entry> =
            records.iter().map(|record| entry(record, attachments)).collect::<Result<_>>()?;
        self.call("write", Phase::Run, |api, store| api.call_write(store, &entries))
    }

    fn heartbeat_interval(&mut self) -> Option<Duration> {
        self.instance.host().heartbeat
    }

    fn heartbeat(&mut self) -> Result<(), TrackerError> {
        self.call("a heartbeat", Phase::Run, |api, store| api.call_write(store, &[]))
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        self.instance.save()
    }

    fn close(&mut self) -> Result<(), TrackerError> {
        self.call("close", Phase::Run, |api, store| api.call_close(store))
    }
}

pub fn exports(instance: &mut Instance) -> Result<Guest> {
    Ok(instance.interface(|linked, store, all| GuestIndices::new(linked)?.load(store, all))?)
}

/// A record as the contract has it. Its file, if it has one, is added to `attachments`.
fn entry(record: &Record, attachments: &mut Attachments) -> Result<Entry> {
    let Record { seq, step, epoch, time, .. } = *record;
    let (kind, scalars, details) = match &record.body {
        // Nearly all records are scalars, so they go without JSON.
        Body::Scalars { values } => {
            let scalars = values.iter().map(|(name, value)| (name.clone(), *value)).collect();
            ("scalars".to_owned(), scalars, "{}".to_owned())
        }
        body => {
            let mut details: serde_json::Map<_, _> =
                serde_json::from_value(serde_json::to_value(body)?)?;
            let kind = serde_json::from_value(details.shift_remove("kind").unwrap_or_default())?;
            if let Some(Value::String(file)) = details.shift_remove("file") {
                attachments.offer(seq, file);
                details.entry("size").or_insert_with(|| attachments.size(seq).into());
            }
            (kind, Vec::new(), Value::Object(details).to_string())
        }
    };
    Ok(Entry { seq, kind, step, epoch, time, scalars, details })
}
