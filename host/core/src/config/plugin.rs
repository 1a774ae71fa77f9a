//! `[[tracker]]`, `[[hook]]` and `[[scheduler]]`.

use serde::{Deserialize, Serialize};

use super::mistake::{Checked, require};
use super::values::{Seconds, Size, is_default};
use crate::plugin::Kind;

/// One plugin in a run file. Keys that belong to another kind of plugin are refused.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PluginConfig {
    /// A bundled name, the path of a component, or its `https://` or `oci://` address.
    #[serde(rename = "use")]
    pub source: String,
    /// Unique in the run, and the name of its folder. Once loaded: the bundled name or the file's
    /// stem, unless set.
    pub name: String,
    /// The SHA-256 that the component must have. An address needs one.
    pub sha256: Option<String>,
    /// The plugin's own settings.
    pub config: serde_json::Map<String, serde_json::Value>,
    /// What it may reach.
    #[serde(skip_serializing_if = "is_default")]
    pub grant: Grant,
    /// Its limits on time, memory and disk.
    #[serde(skip_serializing_if = "is_default")]
    pub limits: Limits,
    /// Trackers: whether every rank has an instance.
    pub all_ranks: Option<bool>,
    /// Hooks: what a failure does.
    pub on_error: Option<OnError>,
    /// Schedulers: whether they step after updates, epochs or validations.
    pub interval: Option<Interval>,
    /// Schedulers: step once in this many intervals.
    pub frequency: Option<u64>,
    /// Schedulers: the metric that drives them.
    pub monitor: Option<String>,
    /// Schedulers: whether a missing `monitor` is an error (the default) or a warning.
    pub strict: Option<bool>,
    /// Schedulers: the name of their optimizer, where there are several.
    pub optimizer: Option<String>,
    /// Schedulers: the value that they set in place of the learning rate.
    pub target: Option<String>,
}

impl PluginConfig {
    /// The plugin at `source`, under its default name, with no settings and no grants.
    pub fn new(source: &str) -> Self {
        let plugin = Self { source: source.into(), ..Self::default() };
        Self { name: plugin.default_name(), ..plugin }
    }

    /// Checks the keys for a plugin of that kind.
    pub fn check(&self, kind: Kind) -> Checked {
        self.check_source()?;
        let name = &self.name;
        require(
            !name.is_empty()
                && !name.starts_with('.')
                && name.len() <= 100
                && name.chars().all(|c| c.is_alphanumeric() || "-_. +@".contains(c)),
            "name",
            format!(
                "\"{name}\" cannot name a folder; set a name of letters, digits, \"-\" and \"_\""
            ),
        )?;
        for (key, is_set, owner) in [
            ("all_ranks", self.all_ranks.is_some(), Kind::Tracker),
            ("on_error", self.on_error.is_some(), Kind::Hook),
            ("grant.tensors", self.grant.tensors, Kind::Hook),
            ("grant.checkpoints", self.grant.checkpoints, Kind::Hook),
            ("limits.journal", self.limits.journal.is_some(), Kind::Hook),
            ("interval", self.interval.is_some(), Kind::Scheduler),
            ("frequency", self.frequency.is_some(), Kind::Scheduler),
            ("monitor", self.monitor.is_some(), Kind::Scheduler),
            ("strict", self.strict.is_some(), Kind::Scheduler),
            ("optimizer", self.optimizer.is_some(), Kind::Scheduler),
            ("target", self.target.is_some(), Kind::Scheduler),
        ] {
            let problem =
                format!("is for {owner}s; a {kind}'s own settings go in config = {{ … }}");
            require(!is_set || kind == owner, key, problem)?;
        }
        require(
            kind != Kind::Scheduler || is_default(&self.grant),
            "grant",
            "is not for schedulers, which must give the same rates on every rank; remove it",
        )?;
        for (key, time) in [
            ("limits.call", self.limits.call),
            ("limits.start", self.limits.start),
            ("limits.fetch", self.limits.fetch),
        ] {
            let is_zero = time.is_some_and(|time| time.0.is_zero());
            require(!is_zero, key, "is 0, which no plugin can meet; give a time such as \"30s\"")?;
        }
        require(self.frequency != Some(0), "frequency", "is 0; give 1 or more")
    }
}

/// What a plugin may reach beyond its own folder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grant {
    /// Origins, such as `https://example.org`.
    pub http: Vec<String>,
    /// Whether it may `PUT` to the addresses that those origins name in their answers.
    #[serde(skip_serializing_if = "is_default")]
    pub uploads: bool,
    /// Names of environment variables.
    pub env: Vec<String>,
    /// Hooks: reading inputs, outputs, weights and gradients.
    pub tensors: bool,
    /// Hooks: reading the files of saved checkpoints.
    #[serde(skip_serializing_if = "is_default")]
    pub checkpoints: bool,
}

/// A plugin's limits on time, memory and disk. The sandbox has the defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// All of its linear memories together.
    pub memory: Option<Size>,
    /// The time for one call, sleeps and HTTP included.
    pub call: Option<Seconds>,
    /// The time to start up.
    pub start: Option<Seconds>,
    /// The time to fetch its file from an address.
    pub fetch: Option<Seconds>,
    /// The time to compile its file.
    pub compile: Option<Seconds>,
    /// The memory that compiling takes.
    pub compile_memory: Option<Size>,
    /// Its saved state.
    pub state: Option<Size>,
    /// The files in its folder.
    pub disk: Option<Size>,
    /// Hooks: all that it logs to trackers.
    pub journal: Option<Size>,
    /// What it hands the host in one go, and an HTTP answer.
    pub transfer: Option<Size>,
    /// Log lines a second.
    pub log_rate: Option<u32>,
}

/// What a hook's failure does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    /// End the run on all ranks.
    #[default]
    Fail,
    /// Warn once, and go on without the hook on that rank.
    Disable,
}

/// What a scheduler counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interval {
    /// Updates of its optimizer.
    #[default]
    Step,
    /// Epochs.
    Epoch,
    /// Validation passes, not counting sanity checks.
    Validation,
}
