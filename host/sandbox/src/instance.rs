//! One running plugin in a store of its own, and the one way into it: a call with a deadline.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use roundpen_core::config::Size;
use roundpen_core::folder::{FolderGuard, plugin_folder};
use roundpen_core::plugin::Kind;
use roundpen_core::run::RunInfo;
use wasmtime::component::{self, InstancePre, ResourceTableError};
use wasmtime::{Store, Trap, WasmBacktrace};
use wasmtime_wasi::I32Exit;

use crate::bindings::{lifecycle, types};
use crate::budget::{MAX_HANDLES, MAX_STACK};
use crate::component::Component;
use crate::description::Description;
use crate::fault::{Fault, FaultKind};
use crate::host::plugin_dir::SharedDir;
use crate::host::wasi::timers;
use crate::host::{Host, Phase};
use crate::outline::API_VERSION;
use crate::profile::Profile;
use crate::secrets::names_a_credential;

/// A plugin's error message, with its traceback, is cut to this many bytes.
const MAX_ERROR_BYTES: usize = 32 << 10;

pub struct Instance {
    component: Component,
    store: GuardedStore,
    exports: component::Instance,
    lifecycle: lifecycle::Guest,
}

/// The store, and whether it can still be entered.
struct GuardedStore {
    inner: Store<Host>,
    timers: Option<tokio::runtime::Handle>,
    /// A store cannot be entered after a trap.
    broken: Option<Fault>,
}

impl Instance {
    pub fn new(component: &Component, profile: Arc<Profile>, muted: bool) -> Result<Self> {
        let budget = profile.budget;
        let host = Host::new(profile, muted, component.uses_wasi());
        let mut store = Store::new(&component.runtime().engine, host);
        store.limiter(|host| &mut host.limiter);
        store.epoch_deadline_callback(|mut store| Ok(store.data_mut().at_deadline()));
        store.set_max_component_handles(MAX_HANDLES);
        store.set_hostcall_fuel(usize::try_from(budget.transfer.0).unwrap_or(usize::MAX));

        let timers = component.uses_wasi().then(timers).transpose()?;
        let mut store = GuardedStore { inner: store, timers, broken: None };
        let linked = component.linked();
        let exports = store.call("start-up", Phase::Start, |store| linked.instantiate(store))?;
        let lifecycle = lifecycle::GuestIndices::new(linked)
            .and_then(|indices| indices.load(&mut store.inner, &exports))
            .map_err(mismatch)?;
        Ok(Self { component: component.clone(), store, exports, lifecycle })
    }

    /// An instance for a run, not yet configured.
    pub fn of_kind(kind: Kind, component: &Component, profile: &Arc<Profile>) -> Result<Self> {
        ensure!(profile.kind == kind, "\"{}\" is a {}, not a {kind}", profile.name, profile.kind);
        Self::new(component, profile.clone(), false)
    }

    pub fn host(&mut self) -> &mut Host {
        self.store.inner.data_mut()
    }

    /// Looks up the interface of the plugin's kind.
    pub fn interface<T>(
        &mut self,
        load: impl FnOnce(
            &InstancePre<Host>,
            &mut Store<Host>,
            &component::Instance,
        ) -> wasmtime::Result<T>,
    ) -> Result<T, Fault> {
        load(self.component.linked(), &mut self.store.inner, &self.exports).map_err(mismatch)
    }

    /// Calls into the plugin. Messages name the call as `what`.
    pub fn call<T>(
        &mut self,
        what: &'static str,
        phase: Phase,
        call: impl FnOnce(&mut Store<Host>) -> wasmtime::Result<T>,
    ) -> Result<T, Fault> {
        self.store.call(what, phase, call)
    }

    /// An error that the plugin returned, shortened and without secrets.
    pub fn refusal(&mut self, message: String) -> Fault {
        let message = self.host().wasi.with_refusal(message);
        Fault::new(FaultKind::Refused, self.host().logger.clean(message, MAX_ERROR_BYTES))
    }

    pub fn describe(&mut self) -> Result<Description> {
        let json =
            self.store.call("describe", Phase::Start, |s| self.lifecycle.call_describe(s))?;
        Ok(Description::parse(&json)?)
    }

    pub fn configure(&mut self) -> Result<()> {
        let config = self.host().profile.config.clone();
        self.store
            .call("configure", Phase::Start, |s| self.lifecycle.call_configure(s, &config))?
            .map_err(|message| self.refusal(message))
            .context("config")
    }

    /// Lets the plugin use files and HTTP from now on, and gives the run as the contract has it.
    pub fn enter_run(&mut self, run: &RunInfo, out: &Path) -> Result<types::RunInfo> {
        let plugin_name = self.host().profile.name.clone();
        if let (Some(cache), Ok(real)) = (
            self.component.runtime().cache.folder(),
            plugin_folder(out, &plugin_name, 0).canonicalize(),
        ) {
            ensure!(
                !cache.starts_with(real),
                "its folder holds the cache of compiled plugins, {}; set ROUNDPEN_CACHE elsewhere",
                cache.display()
            );
        }
        let (host, path) = (self.host(), plugin_folder(out, &plugin_name, run.rank));
        host.dir = Some(SharedDir::new(path, &host.profile, FolderGuard::new(out)));
        Ok(types::RunInfo {
            id: run.id.clone(),
            name: run.name.clone(),
            folder: run.folder.to_string_lossy().into_owned(),
            seed: run.seed,
            rank: run.rank.try_into()?,
            ranks: run.ranks.try_into()?,
            plugin_name,
        })
    }

    pub fn save(&mut self) -> Result<Vec<u8>> {
        let state = self
            .store
            .call("save", Phase::Run, |store| self.lifecycle.call_save(store))?
            .map_err(|message| self.refusal(message))?;
        let Host { profile, dir, .. } = self.host();
        let size = Size(state.len() as u64);
        let largest = profile.usage().largest_state.max(size.0);
        profile.usage().largest_state = largest;
        if size > profile.budget.state {
            Err(Fault::limit(&format!("saved {size}"), "state", profile.budget.state))?;
        }
        if let Some(dir) = dir.as_mut().filter(|_| !profile.is_simulated) {
            dir.sync().context("cannot make its files durable")?;
        }
        // A sealed value can be restored only while its variable is set, and `roundpen replay` may
        // run without it. So a tracker's state, which is in no checkpoint, hides only credentials.
        let chosen =
            if profile.kind == Kind::Tracker { names_a_credential } else { |_: &str| true };
        Ok(profile.secrets.seal(state, chosen))
    }

    pub fn restore(&mut self, state: &[u8]) -> Result<()> {
        let state = self.host().profile.secrets.unseal(state)?;
        self.store
            .call("restore", Phase::Start, |store| self.lifecycle.call_restore(store, &state))?
            .map_err(|message| self.refusal(message))
            .context("cannot restore its state")
    }
}

impl GuardedStore {
    /// Kept small, with failures handled in a cold function: a training step evicts the processor's
    /// caches between two calls, so all code and data that this touches is a cache miss.
    fn call<T>(
        &mut self,
        what: &'static str,
        phase: Phase,
        call: impl FnOnce(&mut Store<Host>) -> wasmtime::Result<T>,
    ) -> Result<T, Fault> {
        if let Some(fault) = &self.broken {
            return Err(fault.clone());
        }
        let ticks = self.inner.data_mut().begin_call(what, phase);
        self.inner.set_epoch_deadline(ticks);
        let result = {
            let _timers = self.timers.as_ref().map(tokio::runtime::Handle::enter);
            call(&mut self.inner)
        };
        let timed_out = self.inner.data_mut().end_call();
        match result {
            _ if timed_out => Err(self.fail(what, None)),
            Ok(answer) => Ok(answer),
            Err(error) => Err(self.fail(what, Some(error))),
        }
    }

    /// Closes the store after `error` or, without one, after a wait that the deadline cut short.
    #[cold]
    fn fail(&mut self, what: &str, error: Option<wasmtime::Error>) -> Fault {
        let host = self.inner.data_mut();
        let fault = match error {
            Some(error) => explain(&error, what, host),
            None => host.overrun("waited"),
        };
        let fault = Fault::new(fault.kind, host.logger.clean(fault.message, MAX_ERROR_BYTES));
        self.broken.insert(fault).clone()
    }
}

fn mismatch(error: wasmtime::Error) -> Fault {
    Fault::contract(format!(
        "its exports are not those of plugin API {API_VERSION}: {error:#}; rebuild it against this \
         version's WIT"
    ))
}

/// Says why a call ended without an answer.
fn explain(error: &wasmtime::Error, what: &str, host: &mut Host) -> Fault {
    if let Some(fault) = error.downcast_ref::<Fault>() {
        return fault.clone();
    }
    let cause = error.root_cause().to_string();
    if cause.contains("hostcalls") {
        let did = format!("handed the host too much at once during {what}");
        return Fault::limit(&did, "transfer", host.profile.budget.transfer);
    }
    let is_table_full = matches!(error.downcast_ref(), Some(ResourceTableError::Full));
    if is_table_full || cause.contains("handle limit") {
        let did =
            format!("holds over {MAX_HANDLES} handles, which is the limit; drop them after use");
        return Fault::new(FaultKind::Limit, did);
    }
    let place = innermost_function(error).map(|name| format!(", in {name}")).unwrap_or_default();
    let message = match (error.downcast_ref::<Trap>(), host.panic.take()) {
        (Some(Trap::Interrupt), _) => return host.overrun("ran"),
        (_, Some(panic)) => panic,
        (Some(Trap::StackOverflow), _) => {
            format!("stack overflow during {what}{place}; the limit is {}", Size(MAX_STACK as u64))
        }
        // Rust and C keep a second stack at the bottom of memory, which overflows to below zero.
        (Some(Trap::MemoryOutOfBounds), _) if format!("{error:#}").contains("address 0xfff") => {
            format!("stack overflow during {what}{place}")
        }
        _ => {
            let how = match error.downcast_ref() {
                Some(I32Exit(status)) => format!("exited with status {status} during {what}"),
                None => format!("trapped during {what}{place}: {cause}"),
            };
            match host.wasi.last_stderr_line() {
                Some(line) => format!("{how}; it last printed: {line}"),
                None => how,
            }
        }
    };
    Fault::new(FaultKind::Trap, host.wasi.with_refusal(message))
}

fn innermost_function(error: &wasmtime::Error) -> Option<String> {
    // Only the backtrace's own text has names demangled; its frames are lines of `MODULE!FUNCTION`.
    let text = error.downcast_ref::<WasmBacktrace>()?.to_string();
    let name = text.lines().nth(1)?.split_once('!')?.1.trim();
    let name =
        name.rsplit_once("::h").filter(|(_, hash)| hash.len() == 16).map_or(name, |(n, _)| n);
    (!name.starts_with("<wasm function")).then(|| name.to_owned())
}
