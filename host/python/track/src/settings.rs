//! The arguments of `roundpen.track` that a run file has too, with a run file's checks.

use anyhow::{Result, anyhow, ensure};
use roundpen_core::config::{PluginConfig, Seconds, deserialize};
use roundpen_core::plugin::Kind;
use roundpen_core::tracking::{TrackerEntry, check_name};
use roundpen_sandbox::{Plugin, Sandbox};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Settings {
    pub name: String,
    trackers: Vec<PluginConfig>,
    pub tracker_wait: Seconds,
}

impl Settings {
    pub fn from_json(text: &str) -> Result<Self> {
        let value = serde_json::from_str(text)?;
        let mut settings: Self =
            deserialize(&value).map_err(|(key, problem)| anyhow!("{key} {problem}"))?;
        check_name(&settings.name)?;
        let mut names = Vec::new();
        for (i, tracker) in settings.trackers.iter_mut().enumerate() {
            if tracker.name.is_empty() {
                tracker.name = PluginConfig::new(&tracker.source).name;
            }
            let checked = tracker.check(Kind::Tracker);
            checked.map_err(|wrong| anyhow!("trackers.{i}.{} {}", wrong.key, wrong.problem))?;
            let name = tracker.name.clone();
            ensure!(
                !names.contains(&name),
                "trackers.{i}.name \"{name}\" is taken; give one of them a \"name\" of its own"
            );
            names.push(name);
            // `roundpen replay` must find the file from any folder.
            if let Some(path) = tracker.path() {
                tracker.source = std::path::absolute(path)?.to_string_lossy().into();
            }
        }
        Ok(settings)
    }

    /// Compiles each tracker and has it check its settings.
    pub fn load_plugins(&self) -> Result<Vec<Plugin>> {
        let sandbox = Sandbox::new(roundpen_bundled::ALL)?;
        self.trackers.iter().map(|config| sandbox.load(config, Kind::Tracker)).collect()
    }

    /// The trackers, ready to be started from their loaded `plugins`.
    pub fn entries(&self, plugins: &[Plugin]) -> Vec<TrackerEntry> {
        let entry = |(config, plugin): (&PluginConfig, &Plugin)| TrackerEntry {
            name: config.name.clone(),
            all_ranks: config.all_ranks.unwrap_or(false),
            factory: plugin.tracker(),
        };
        self.trackers.iter().zip(plugins).map(entry).collect()
    }

    /// What `roundpen replay` needs of them, under a run file's keys and without secrets.
    pub fn for_replay(&self, ranks: usize) -> Result<toml::Table> {
        let mut trackers = self.trackers.clone();
        trackers.iter_mut().for_each(PluginConfig::drop_secrets);
        let (name, ranks) = (self.name.as_str(), i64::try_from(ranks)?);
        let mut table = toml::toml! {
            name = name
            [trainer]
            ranks = ranks
        };
        table.insert("tracker".into(), toml::Value::try_from(trackers)?);
        Ok(table)
    }
}
