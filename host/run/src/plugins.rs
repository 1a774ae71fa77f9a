//! A run file's plugins: loaded and checked first, instantiated once there is a folder.

use std::path::Path;

use anyhow::{Context, Result};
use roundpen_core::config::{Flat, PluginConfig};
use roundpen_core::plugin::Kind;
use roundpen_core::tracking::TrackerEntry;
use roundpen_loop::Plugins;
use roundpen_sandbox::{Plugin, Sandbox};

use crate::config::RunConfig;

/// Each plugin of a run file, compiled.
#[derive(Default)]
pub struct LoadedPlugins(Vec<(Kind, PluginConfig, Plugin)>);

impl LoadedPlugins {
    /// Compiles each plugin and has it check its settings. Only the cache is written to.
    pub fn new(config: &RunConfig) -> Result<Self> {
        let mut loaded = Vec::new();
        if config.plugins().next().is_some() {
            let sandbox = Sandbox::new(roundpen_bundled::ALL)?;
            for (kind, _, entry) in config.plugins() {
                loaded.push((kind, entry.clone(), sandbox.load(entry, kind)?));
            }
        }
        Ok(Self(loaded))
    }

    /// Each plugin's hash, which all ranks must share.
    pub(crate) fn hashes(&self) -> Flat {
        let hash = |(kind, entry, plugin): &(Kind, PluginConfig, Plugin)| {
            (
                format!("the SHA-256 of {kind} \"{}\"", entry.name),
                plugin.component().sha256().to_owned(),
            )
        };
        self.0.iter().map(hash).collect()
    }

    /// Notes each plugin's version and hash in the run folder `out`.
    pub(crate) fn record(&self, out: &Path) -> Result<()> {
        roundpen_sandbox::record_plugins(out, self.0.iter().map(|(.., plugin)| plugin))
    }

    /// Instances for one session.
    pub(crate) fn instantiate(&self, config: &RunConfig, out: &Path) -> Result<Plugins> {
        let mut plugins = Plugins { trackers: self.trackers(), ..Plugins::default() };
        for (kind, entry, plugin) in &self.0 {
            let named = || format!("{kind} \"{}\"", entry.name);
            match kind {
                Kind::Hook => {
                    plugins.hooks.push((entry.clone(), plugin.hook(out).with_context(named)?))
                }
                Kind::Scheduler => {
                    plugins
                        .schedulers
                        .push((entry.clone(), plugin.scheduler(config.seed).with_context(named)?));
                }
                Kind::Tracker => {}
            }
        }
        Ok(plugins)
    }

    /// The trackers, ready to be started.
    pub fn trackers(&self) -> Vec<TrackerEntry> {
        let trackers = self.0.iter().filter(|(kind, ..)| *kind == Kind::Tracker);
        let entry = |(_, config, plugin): &(Kind, PluginConfig, Plugin)| TrackerEntry {
            name: config.name.clone(),
            all_ranks: config.all_ranks.unwrap_or(false),
            factory: plugin.tracker(),
        };
        trackers.map(entry).collect()
    }
}
