//! A plugin with its settings, from which instances are made.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::{Hook, Kind, Scheduler, Subscription};
use roundpen_core::tracking::TrackerFactory;

use crate::budget::Usage;
use crate::component::Component;
use crate::description::Description;
use crate::instance::Instance;
use crate::kinds::{hook, scheduler, tracker};
use crate::profile::Profile;

/// A checked plugin. Clones share its code, its log rate and its [`Usage`].
#[derive(Clone)]
pub struct Plugin {
    component: Component,
    profile: Arc<Profile>,
    subscriptions: Vec<Subscription>,
    default_monitor: Option<String>,
    sees_all_values: bool,
}

impl Plugin {
    /// Gives a component its settings, grants and limits. A throwaway instance checks the settings.
    pub fn new(component: &Component, config: &PluginConfig) -> Result<Self> {
        Self::with_profile(component, config, Profile::new(component.kind(), config))
    }

    /// Like [`Plugin::new`], for a made-up run. It is also granted `variables`, with these values in
    /// place of the environment's, and its waits take no real time.
    pub fn simulated(
        component: &Component,
        config: &PluginConfig,
        variables: &[(String, Option<String>)],
    ) -> Result<Self> {
        let profile = Profile::new(component.kind(), config);
        Self::with_profile(component, config, profile.map(|profile| profile.simulated(variables)))
    }

    fn with_profile(
        component: &Component,
        config: &PluginConfig,
        profile: Result<Profile>,
    ) -> Result<Self> {
        let checked = |profile| Self::checked(component.clone(), config, Arc::new(profile));
        profile.and_then(checked).with_context(|| {
            let (kind, name, label) = (component.kind(), &config.name, component.label());
            let file = if name == label { String::new() } else { format!(" ({label})") };
            format!("{kind} \"{name}\"{file}")
        })
    }

    fn checked(component: Component, config: &PluginConfig, profile: Arc<Profile>) -> Result<Self> {
        // Muted, since the real instance will say the same again.
        let mut trial = Instance::new(&component, profile.clone(), true)?;
        let description = trial.describe()?;
        description.check_keys(&config.config).map_err(|error| error.context("config"))?;
        trial.configure()?;

        let (mut subscriptions, mut default_monitor) = (Vec::new(), None);
        match component.kind() {
            Kind::Hook => subscriptions = hook::subscriptions(&mut trial)?,
            Kind::Scheduler => default_monitor = scheduler::default_monitor(&mut trial)?,
            Kind::Tracker => _ = tracker::exports(&mut trial)?,
        }
        let sees_all_values = description.all_values;
        Ok(Self { component, profile, subscriptions, default_monitor, sees_all_values })
    }

    /// A new instance of a hook, whose files go under the run folder `out`. It touches none before
    /// [`Hook::start`].
    pub fn hook(&self, out: &Path) -> Result<Box<dyn Hook>> {
        let instance = Instance::of_kind(Kind::Hook, &self.component, &self.profile)?;
        Ok(Box::new(hook::WasmHook::new(instance, out)?))
    }

    /// A new instance of a scheduler, whose randomness comes from `seed`.
    pub fn scheduler(&self, seed: u64) -> Result<Box<dyn Scheduler>> {
        let instance = Instance::of_kind(Kind::Scheduler, &self.component, &self.profile)?;
        Ok(Box::new(scheduler::WasmScheduler::new(instance, seed, self.sees_all_values)?))
    }

    /// What starts instances of a tracker.
    pub fn tracker(&self) -> Box<dyn TrackerFactory> {
        Box::new(tracker::Factory(self.component.clone(), self.profile.clone()))
    }

    /// Its name in the run.
    pub fn name(&self) -> &str {
        &self.profile.name
    }

    /// Its code.
    pub fn component(&self) -> &Component {
        &self.component
    }

    /// The events that a hook wants.
    pub fn subscriptions(&self) -> &[Subscription] {
        &self.subscriptions
    }

    /// The metric that a scheduler follows where the run file names none.
    pub fn default_monitor(&self) -> Option<&str> {
        self.default_monitor.as_deref()
    }

    /// How many lines a second it may log.
    pub fn log_rate(&self) -> u32 {
        self.profile.budget.log_rate
    }

    /// What its instances have used so far.
    pub fn usage(&self) -> Usage {
        self.profile.usage().clone()
    }

    /// `text` with `[NAME]` in place of the value of each granted variable.
    pub fn mask(&self, text: String) -> String {
        self.profile.secrets.mask(text)
    }

    /// From now on its log lines count in its [`Usage`], but are not shown.
    pub fn hide_log(&self) {
        self.profile.log().is_hidden = true;
    }
}

/// What a component says about itself, asked of an instance with no settings and no grants.
pub fn describe(component: &Component) -> Result<Description> {
    let (kind, label) = (component.kind(), component.label());
    let profile = Arc::new(Profile::new(kind, &PluginConfig::new(label))?);
    let describe = || Instance::new(component, profile, true)?.describe();
    describe().with_context(|| format!("{kind} {label}"))
}
