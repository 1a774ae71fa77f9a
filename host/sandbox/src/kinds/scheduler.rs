//! A component as a [`Scheduler`].

use anyhow::{Context, Result};
use roundpen_core::engine::ParameterGroup;
use roundpen_core::plugin::{INITIAL_LR, Plan, Scheduler};
use roundpen_core::suggest;
use wasmtime::Store;

use crate::bindings::scheduler_api::{self, Group, Guest};
use crate::fault::Fault;
use crate::host::rng::SchedulerRng;
use crate::host::{Host, Phase};
use crate::instance::Instance;

/// A saved state is this, the count of steps, a line break, and the plugin's own bytes.
const HEADER: &str = "steps ";

type Answer = wasmtime::Result<Result<Vec<Group>, String>>;

pub struct WasmScheduler {
    instance: Instance,
    exports: Guest,
    default_monitor: Option<String>,
    sees_all_values: bool,
    seed: u64,
    /// With the seed, all that its randomness depends on.
    steps: u64,
    /// The groups as the plugin last saw them, kept so that a step need not copy their names.
    shown: Vec<Group>,
}

impl WasmScheduler {
    pub fn new(mut instance: Instance, seed: u64, sees_all_values: bool) -> Result<Self> {
        instance.host().rng = Some(SchedulerRng::new(seed, 0, "configure"));
        instance.configure()?;
        let default_monitor = default_monitor(&mut instance)?;
        let exports = exports(&mut instance)?;
        Ok(Self {
            instance,
            exports,
            default_monitor,
            sees_all_values,
            seed,
            steps: 0,
            shown: Vec::new(),
        })
    }

    fn reseed(&mut self, what: &'static str) {
        self.instance.host().rng = Some(SchedulerRng::new(self.seed, self.steps, what));
    }

    /// Shows `groups` to the plugin, and takes in the values that it returns.
    fn adjust(
        &mut self,
        what: &'static str,
        phase: Phase,
        groups: &mut [ParameterGroup],
        call: impl FnOnce(&Guest, &mut Store<Host>, &[Group]) -> Answer,
    ) -> Result<()> {
        self.reseed(what);
        refresh(&mut self.shown, groups);
        let shown = &self.shown;
        let answer = self.instance.call(what, phase, |store| call(&self.exports, store, shown))?;
        for Group { name, values } in answer.map_err(|message| self.instance.refusal(message))? {
            let Some(group) = groups.iter_mut().find(|group| group.name == name) else {
                let hint = suggest::hint(&name, shown.iter().map(|group| group.name.as_str()));
                let message = format!("set values of the unknown group \"{name}\"; {hint}");
                return Err(Fault::contract(self.instance.refusal(message).message).into());
            };
            group.values.extend(values);
        }
        Ok(())
    }
}

impl Scheduler for WasmScheduler {
    fn start(&mut self, plan: Plan, groups: &mut [ParameterGroup]) -> Result<()> {
        let Plan { scheduler_steps, updates, updates_per_epoch } = plan;
        let plan = scheduler_api::Plan { scheduler_steps, updates, updates_per_epoch };
        self.adjust("start", Phase::Start, groups, |api, store, g| api.call_start(store, plan, g))
    }

    fn step(&mut self, metric: Option<f64>, groups: &mut [ParameterGroup]) -> Result<()> {
        self.steps += 1;
        self.adjust("step", Phase::Run, groups, |api, store, g| api.call_step(store, metric, g))
    }

    fn default_monitor(&self) -> Option<String> {
        self.default_monitor.clone()
    }

    fn sees_all_values(&self) -> bool {
        self.sees_all_values
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        self.reseed("save");
        Ok([format!("{HEADER}{}\n", self.steps).into_bytes(), self.instance.save()?].concat())
    }

    fn restore(&mut self, state: &[u8], groups: &mut [ParameterGroup]) -> Result<()> {
        let (steps, plugin_state) =
            split_state(state).context("the saved state is not a plugin's")?;
        self.steps = steps;
        self.reseed("restore");
        self.instance.restore(plugin_state)?;
        self.adjust("resume", Phase::Start, groups, |api, store, g| api.call_resume(store, g))
    }
}

/// Makes `shown` a copy of `groups`, in the memory that it already has.
fn refresh(shown: &mut Vec<Group>, groups: &[ParameterGroup]) {
    shown.resize_with(groups.len(), || Group { name: String::new(), values: Vec::new() });
    for (shown, group) in shown.iter_mut().zip(groups) {
        shown.name.clone_from(&group.name);
        shown.values.resize_with(group.values.len(), Default::default);
        for ((shown_key, shown_value), (key, value)) in shown.values.iter_mut().zip(&group.values) {
            shown_key.clone_from(key);
            *shown_value = *value;
        }
        // A plugin may take `lr` to be the first value.
        shown.values.sort_by_key(|(key, _)| (key != "lr", key == INITIAL_LR));
    }
}

fn split_state(state: &[u8]) -> Option<(u64, &[u8])> {
    let mut parts = state.strip_prefix(HEADER.as_bytes())?.splitn(2, |&byte| byte == b'\n');
    Some((str::from_utf8(parts.next()?).ok()?.parse().ok()?, parts.next()?))
}

fn exports(instance: &mut Instance) -> Result<Guest, Fault> {
    instance.interface(|linked, s, all| scheduler_api::GuestIndices::new(linked)?.load(s, all))
}

/// The metric that a configured scheduler follows by default.
pub fn default_monitor(instance: &mut Instance) -> Result<Option<String>, Fault> {
    let exports = exports(instance)?;
    instance.call("default-monitor", Phase::Start, |store| exports.call_default_monitor(store))
}
