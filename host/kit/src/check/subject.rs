//! The plugin under check, with the config and grants that every rule gives it.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use anyhow::{Context, Result};
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::Kind;
use roundpen_core::run::RunInfo;
use roundpen_sandbox::{Component, Description, Fault, FaultKind, Plugin, describe};
use serde_json::Value;
use tempfile::TempDir;

use super::mock_server::MockServer;

/// An address here is pointed at the mock server.
const EXAMPLE_ORIGIN: &str = "https://example.org";

pub struct Subject {
    pub component: Component,
    pub description: Description,
    pub config: PluginConfig,
    pub server: Option<MockServer>,
}

impl Subject {
    pub fn new(component: Component, given: &PluginConfig) -> Result<Self> {
        // The rule `configure` reports a plugin that cannot describe itself.
        let description = describe(&component).unwrap_or_default();
        let mut config = given.clone();
        let mut settings = description.example.clone().unwrap_or_default();
        settings.extend(config.config);
        config.config = settings;

        // Made-up tensors and variables that are not set give nothing away.
        let kind = component.kind();
        config.grant.tensors |= kind == Kind::Hook && description.grants.tensors;
        if kind != Kind::Scheduler {
            let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let asked =
                description.grants.env.iter().filter(|name| !name.is_empty() && is_name(name));
            config.grant.env.extend(asked.filter(|name| std::env::var_os(name).is_none()).cloned());
        }
        config.name = "checked".into();

        let mut server = None;
        let mut addresses = Vec::new();
        config.config.values_mut().for_each(|value| find_addresses(value, &mut addresses));
        if kind != Kind::Scheduler && !addresses.is_empty() {
            let answer = description.example_answer.as_ref().map_or("{}".into(), Value::to_string);
            let mock = MockServer::start(answer).context("cannot start the mock server")?;
            for address in addresses {
                address.replace_range(..EXAMPLE_ORIGIN.len(), &mock.origin());
            }
            config.grant.http.push(mock.origin());
            server = Some(mock);
        }

        // What is wrong with the flags, not with the plugin, is bad input.
        match Plugin::new(&component, &config) {
            Err(error) if fault_kind(&error).is_none() => Err(without_name(error)),
            _ => Ok(Self { component, description, config, server }),
        }
    }

    /// The plugin, with nothing used up yet and its log kept off the terminal.
    pub fn plugin(&self) -> Result<Plugin> {
        self.plugin_with(&self.config)
    }

    pub fn plugin_with(&self, config: &PluginConfig) -> Result<Plugin> {
        let plugin = Plugin::new(&self.component, config).map_err(without_name)?;
        plugin.hide_log();
        Ok(plugin)
    }
}

/// Drops the outermost context, which is the plugin's name in a run.
fn without_name(error: anyhow::Error) -> anyhow::Error {
    let causes: Vec<String> = error.chain().skip(1).map(ToString::to_string).collect();
    let message = causes.join(": ");
    match fault_kind(&error) {
        Some(kind) => Fault { kind, message }.into(),
        None => anyhow::Error::msg(message),
    }
}

fn find_addresses<'a>(value: &'a mut Value, found: &mut Vec<&'a mut String>) {
    match value {
        Value::String(text) => {
            let rest = text.strip_prefix(EXAMPLE_ORIGIN);
            if rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')) {
                found.push(text);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| find_addresses(item, found)),
        Value::Object(table) => table.values_mut().for_each(|item| find_addresses(item, found)),
        _ => {}
    }
}

/// A run folder that goes when it is dropped.
pub fn run_folder() -> Result<TempDir> {
    tempfile::tempdir().context("cannot make a temporary run folder")
}

/// A run of two ranks with a new id, so that a granted service takes it for a new run.
pub fn run_info(folder: &Path, rank: usize) -> RunInfo {
    let [high, low] = [0, 1].map(|half| RandomState::new().hash_one(half));
    let (id, name) = (format!("{high:016x}{low:016x}"), "plugin-check".into());
    RunInfo { id, name, folder: folder.into(), seed: 0, rank, ranks: 2 }
}

pub fn fault_kind(error: &anyhow::Error) -> Option<FaultKind> {
    error.downcast_ref::<Fault>().map(|fault| fault.kind)
}

/// Whether the plugin answered with an error of its own, rather than trapping or overrunning.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    fault_kind(error) == Some(FaultKind::Refused)
}
