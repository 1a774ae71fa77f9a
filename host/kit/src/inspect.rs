//! `plugin inspect` and `plugin list`.

use std::fmt;

use anyhow::Result;
use roundpen_core::config::{PluginConfig, Size};
use roundpen_core::plugin::Kind;
use roundpen_sandbox::{Description, Sandbox, describe};
use serde::Serialize;
use serde_json::Value;

use crate::check::Subject;

/// What a plugin is, and what it asks for.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    /// The bundled name, the file or the address.
    pub plugin: String,
    /// `tracker`, `hook` or `scheduler`.
    pub kind: String,
    /// Its own version, if its file has one.
    pub version: Option<String>,
    /// The version of the contract that it was built for.
    pub api_version: String,
    /// For pinning it in a run file.
    pub sha256: String,
    /// In bytes.
    pub size: u64,
    /// What it says about itself.
    #[serde(flatten)]
    pub description: Description,
    /// A hook's events, which may depend on its config.
    pub subscriptions: Vec<Subscribed>,
    /// The metric that a scheduler follows by default, which may depend on its config.
    pub default_monitor: Option<String>,
    /// Why the last two are not known.
    pub config_error: Option<String>,
}

/// An event that a hook wants.
#[derive(Clone, Debug, Serialize)]
pub struct Subscribed {
    /// The event's name.
    pub event: &'static str,
    /// The requests that it may make there.
    pub requests: Vec<&'static str>,
}

/// Asks a plugin about itself. Keys that its config lacks come from the plugin's own example.
pub fn inspect(plugin: &PluginConfig) -> Result<Inspection> {
    let plugin = &mut plugin.clone();
    Sandbox::pin(plugin)?;
    let component = Sandbox::new(roundpen_bundled::ALL)?.open(plugin)?;
    let mut inspection = Inspection {
        plugin: plugin.shown_source(),
        kind: component.kind().to_string(),
        version: component.version().map(String::from),
        api_version: component.api_version().into(),
        sha256: component.sha256().into(),
        size: component.size() as u64,
        description: describe(&component)?,
        subscriptions: Vec::new(),
        default_monitor: None,
        config_error: None,
    };
    if component.kind() == Kind::Tracker {
        return Ok(inspection);
    }
    match Subject::new(component, plugin)?.plugin() {
        Ok(plugin) => {
            inspection.default_monitor = plugin.default_monitor().map(String::from);
            inspection.subscriptions.extend(plugin.subscriptions().iter().map(|wanted| {
                Subscribed { event: wanted.event.name(), requests: wanted.requests.names() }
            }));
        }
        Err(error) => inspection.config_error = Some(format!("{error:#}")),
    }
    Ok(inspection)
}

/// Each bundled plugin's kind, name and summary, with trackers first and schedulers last.
pub fn list() -> Result<Vec<(Kind, &'static str, String)>> {
    let sandbox = Sandbox::new(roundpen_bundled::ALL)?;
    let mut rows = Vec::new();
    for name in sandbox.bundled() {
        let component = sandbox.open(&PluginConfig::new(name))?;
        rows.push((component.kind(), name, describe(&component)?.summary));
    }
    rows.sort_by_key(|&(kind, name, _)| (kind as u8, name));
    Ok(rows)
}

impl Inspection {
    fn settings(&self) -> Vec<String> {
        let Some(settings) = &self.description.config else { return vec!["not listed".into()] };
        let width = settings.iter().map(|setting| setting.name.len()).max().unwrap_or(0);
        let lines = settings.iter().map(|setting| {
            let need = match &setting.default {
                Some(default) => format!("default {default}"),
                None if setting.required => "required".into(),
                None => String::new(),
            };
            let facts = join(&[&setting.kind, &need], ", ");
            format!("{:width$}  {}", setting.name, join(&[&facts, &setting.doc], ". "))
        });
        lines.collect()
    }

    fn grants(&self) -> Vec<String> {
        let asked = &self.description.grants;
        let http = asked.http.iter().map(|origin| format!("http: {origin}"));
        let env = asked.env.iter().map(|name| format!("env: {name}"));
        let flags = [("tensors", asked.tensors), ("checkpoints", asked.checkpoints)];
        http.chain(env)
            .chain(flags.iter().filter(|flag| flag.1).map(|flag| flag.0.into()))
            .collect()
    }

    fn events(&self) -> Vec<String> {
        let lines =
            self.subscriptions.iter().map(|Subscribed { event, requests }| match &requests[..] {
                [] => event.to_string(),
                _ => format!("{event}, may {}", requests.join(", ")),
            });
        lines.collect()
    }
}

fn join(parts: &[&str], between: &str) -> String {
    parts.iter().copied().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(between)
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![
            ("kind", vec![self.kind.clone()]),
            ("version", Vec::from_iter(self.version.clone())),
            ("plugin API", vec![self.api_version.clone()]),
            ("size", vec![Size(self.size).to_string()]),
            ("sha256", vec![self.sha256.clone()]),
            ("config", self.settings()),
        ];
        let example = self.description.example.clone();
        rows.extend(example.map(|example| ("example", vec![Value::from(example).to_string()])));
        rows.push(("grants", self.grants()));
        rows.extend(self.default_monitor.clone().map(|metric| ("monitor", vec![metric])));
        if let Some(error) = &self.config_error {
            rows.push(("note", vec![format!("pass --config to see more; {error}")]));
        } else if self.kind == "hook" {
            rows.push(("subscriptions", self.events()));
        }

        write!(f, "{}", printable(&join(&[&self.plugin, &self.description.summary], ": ")))?;
        for (label, mut lines) in rows {
            if lines.is_empty() {
                lines.push("none".into());
            }
            for (index, line) in lines.iter().enumerate() {
                write!(f, "\n  {:15}{}", if index == 0 { label } else { "" }, printable(line))?;
            }
        }
        Ok(())
    }
}

/// A plugin's own words must not steer the terminal, or fake a line of the list.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
