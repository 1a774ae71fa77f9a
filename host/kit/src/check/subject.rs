//! The plugin under check, with the config, grants and mock server that every rule gives it.

use std::any::Any;
use std::cell::OnceCell;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use anyhow::{Context, Result};
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::Kind;
use roundpen_core::run::RunInfo;
use roundpen_sandbox::{
    Component, Description, Fault, FaultKind, Plugin, describe, names_a_credential,
};
use serde_json::Value;
use tempfile::TempDir;

use super::flags::CheckFlags;
use super::mock::{MockServer, Script, example_origin};
use super::run_id::RUN_ID;
use super::verdict::Verdict;

/// The plugin's name in every made-up run, and so that of its folder.
pub const PLUGIN_NAME: &str = "checked";
/// The value of a credential that the plugin's description gives none for.
const MADE_UP_SECRET: &str = "madeupbytheplugincheckandgoodfornothingx";

pub struct Subject {
    pub component: Component,
    pub description: Description,
    pub config: PluginConfig,
    pub server: Option<MockServer>,
    /// What straight runs gave, which several rules compare with. Its type depends on the kind.
    baseline: OnceCell<Box<dyn Any>>,
    /// The variables that it asks for and the author has not granted, with their values here.
    variables: Vec<(String, Option<String>)>,
    /// Whether the author has granted a real origin, whose requests the check cannot see.
    pub has_real_service: bool,
}

impl Subject {
    pub fn new(component: Component, given: &PluginConfig) -> Result<Self> {
        Self::with_flags(component, given, &CheckFlags::default())
    }

    pub fn with_flags(
        component: Component,
        given: &PluginConfig,
        flags: &CheckFlags,
    ) -> Result<Self> {
        // The rule `configure` reports a plugin that cannot describe itself.
        let mut description = describe(&component).unwrap_or_default();
        flags.apply_to(&mut description.service_traits)?;
        let mut config = given.clone();
        let mut settings = description.example.clone().unwrap_or_default();
        settings.extend(config.config);
        config.config = settings;
        config.name = PLUGIN_NAME.into();
        // The tensors and checkpoints are made up, so granting them exposes nothing.
        if component.kind() == Kind::Hook {
            config.grant.tensors |= description.grants.tensors;
            config.grant.checkpoints |= description.grants.checkpoints;
        }

        let mut subject = Self {
            server: None,
            baseline: OnceCell::new(),
            variables: Vec::new(),
            has_real_service: !given.grant.http.is_empty(),
            component,
            description,
            config,
        };
        let script = flags.script()?;
        if subject.component.kind() != Kind::Scheduler {
            subject.make_up_variables();
            subject.start_server(script)?;
            subject.set_required_variables();
        }
        // An error without a `Fault` comes from the flags and ends the check. The rule `configure`
        // reports the plugin's own faults.
        match subject.plugin() {
            Err(error) if fault_kind(&error).is_none() => Err(error),
            _ => Ok(subject),
        }
    }

    /// Chooses a value for each variable that the plugin asks for and was not granted. The real
    /// environment is not read, so that a check gives the same result in any shell.
    fn make_up_variables(&mut self) {
        let examples = self.description.example_env.clone().unwrap_or_default();
        for name in self.description.grants.env.iter().chain(examples.keys()) {
            let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if is_name && !name.is_empty() && !self.config.grant.env.contains(name) {
                let secret = || names_a_credential(name).then(|| MADE_UP_SECRET.into());
                self.variables.push((name.clone(), examples.get(name).cloned().or_else(secret)));
            }
        }
    }

    /// Gives the other variables a value too, if the plugin cannot be configured without.
    fn set_required_variables(&mut self) {
        let is_unset = |(_, value): &(_, Option<_>)| value.is_none();
        if self.variables.iter().any(is_unset) && self.plugin().is_err() {
            let before = self.variables.clone();
            self.variables
                .iter_mut()
                .for_each(|(_, value)| _ = value.get_or_insert("check".into()));
            if self.plugin().is_err() {
                self.variables = before;
            }
        }
    }

    /// Points each address at example.org to a new mock server, if there is such an address.
    fn start_server(&mut self, script: Option<Script>) -> Result<()> {
        let mut texts = Vec::new();
        self.config.config.values_mut().for_each(|value| find_texts(value, &mut texts));
        texts.extend(self.variables.iter_mut().filter_map(|(_, value)| value.as_mut()));
        texts.retain(|text| example_origin(text).is_some());
        if texts.is_empty() {
            return Ok(());
        }
        let script = match (script, self.description.example_routes.clone()) {
            (Some(script), _) => script,
            (None, Some(routes)) => Script::parse(routes).context("its example_routes")?,
            (None, None) => Script::default(),
        };
        let script = script.or_else(self.description.example_answer.clone());
        let server = MockServer::start(script).context("cannot start the mock server")?;
        for text in texts {
            let length = example_origin(text).map_or(0, str::len);
            text.replace_range(..length, &server.origin());
        }
        self.config.grant.http.push(server.origin());
        self.server = Some(server);
        Ok(())
    }

    /// The plugin, with nothing used up yet and its log kept off the terminal.
    pub fn plugin(&self) -> Result<Plugin> {
        self.plugin_with(&self.config)
    }

    pub fn plugin_with(&self, config: &PluginConfig) -> Result<Plugin> {
        let plugin = Plugin::simulated(&self.component, config, &self.variables);
        plugin.inspect(Plugin::hide_log).map_err(without_name)
    }

    /// The result of `measure`, which runs at the first call alone.
    pub fn baseline<T: Any>(&self, measure: impl FnOnce(&Self) -> Result<T>) -> Result<&T> {
        let baseline = match self.baseline.get() {
            Some(baseline) => baseline,
            None => {
                let measured = Box::new(measure(self)?);
                self.baseline.get_or_init(|| measured)
            }
        };
        baseline.downcast_ref().context("its baseline is that of another kind of plugin")
    }

    /// The metrics that its config names, which a made-up run must have.
    pub fn named_metrics(&self) -> impl Iterator<Item = &str> {
        let keys = ["monitor", "metric", "metrics"].into_iter();
        let values = keys.filter_map(|key| self.config.config.get(key));
        let items = values.flat_map(|value| match value {
            Value::Array(items) => items.as_slice(),
            other => std::slice::from_ref(other),
        });
        items.filter_map(Value::as_str).filter(|name| !name.is_empty())
    }

    /// A run of two ranks. A real service gets a new id each time, and so takes it for a new run.
    pub fn run_info(&self, rank: usize) -> RunInfo {
        let [high, low] = [0, 1].map(|half| RandomState::new().hash_one(half));
        let id =
            if self.has_real_service { format!("{high:016x}{low:016x}") } else { RUN_ID.into() };
        let (name, folder) = ("plugin-check".into(), Path::new("runs/plugin-check").into());
        RunInfo { id, name, folder, seed: 0, rank, ranks: 2 }
    }

    /// The verdict of a rule that needs the mock server, where there is none.
    pub fn without_server(&self) -> Verdict {
        if self.has_real_service {
            let how = "give it an address at https://example.org to use the mock server";
            Verdict::Unverified(format!("the check cannot see or disturb a real service; {how}"))
        } else {
            Verdict::Skip("its config has no address at https://example.org".into())
        }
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

fn find_texts<'a>(value: &'a mut Value, found: &mut Vec<&'a mut String>) {
    match value {
        Value::String(text) => found.push(text),
        Value::Array(items) => items.iter_mut().for_each(|item| find_texts(item, found)),
        Value::Object(table) => table.values_mut().for_each(|item| find_texts(item, found)),
        _ => {}
    }
}

/// A temporary run folder.
pub fn run_folder() -> Result<TempDir> {
    tempfile::tempdir().context("cannot make a temporary run folder")
}

pub fn fault_kind(error: &anyhow::Error) -> Option<FaultKind> {
    error.downcast_ref::<Fault>().map(|fault| fault.kind)
}

/// Whether the plugin answered with an error of its own, rather than trapping or overrunning.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    fault_kind(error) == Some(FaultKind::Refused)
}
