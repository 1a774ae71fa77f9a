//! The flags that `roundpen` and `roundpen-plugin` share.

use anyhow::{Context, Result, bail};
use roundpen_core::config::PluginConfig;
use roundpen_core::logging::{self, Audience, Filter};
use serde_json::{Map, Value};

/// The flags that say what is logged.
#[derive(Clone, Debug, clap::Args)]
pub struct LogFlags {
    /// Levels to log at, over those in ROUNDPEN_LOG: `warn`, `info,plugin::csv=debug`
    #[arg(long, global = true, value_name = "LEVELS", help_heading = "Logging")]
    log_level: Vec<String>,
    /// Whose records to show: main, all, or all in rank order (ordered). Errors always show
    #[arg(
        long,
        global = true,
        value_name = "WHOSE",
        default_value = "main",
        help_heading = "Logging"
    )]
    log_ranks: Audience,
}

impl LogFlags {
    /// Sets up this process's logging. After an error it logs at the default level.
    pub fn install(&self) -> Result<()> {
        let filter = log_filter(&self.log_level);
        logging::install(filter.as_ref().cloned().unwrap_or_default(), self.log_ranks);
        filter.map(drop)
    }
}

/// The levels in `ROUNDPEN_LOG`, and those in `flags` over them.
pub fn log_filter(flags: &[String]) -> Result<Filter> {
    let mut filter = Filter::default();
    filter.add(&std::env::var("ROUNDPEN_LOG").unwrap_or_default()).context("ROUNDPEN_LOG")?;
    flags.iter().try_for_each(|levels| filter.add(levels)).context("--log-level")?;
    Ok(filter)
}

/// The flags that configure a plugin outside a run file.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct PluginFlags {
    /// A setting of the plugin, or a whole table such as '{ every = 2 }'; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub config: Vec<String>,
    /// What the plugin may reach: http=ORIGIN, uploads, env=NAME, tensors or checkpoints; may be repeated
    #[arg(long, value_name = "KIND=TARGET")]
    pub grant: Vec<String>,
    /// A limit, such as memory=64MiB or call=5s; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub limit: Vec<String>,
    /// The SHA-256 that its file must have; an https:// or oci:// address needs one
    #[arg(long, value_name = "HASH")]
    pub sha256: Option<String>,
}

impl PluginFlags {
    /// Adds the flags to `plugin`; a key given here replaces the same key there.
    pub fn apply(&self, plugin: &mut PluginConfig) -> Result<()> {
        plugin.sha256 = self.sha256.clone().or(plugin.sha256.take());
        for flag in &self.config {
            set(&mut plugin.config, flag).with_context(|| format!("--config {flag}"))?;
        }
        for flag in &self.grant {
            match flag.split_once('=') {
                Some(("http", origin)) => plugin.grant.http.push(origin.into()),
                Some(("env", name)) => plugin.grant.env.push(name.into()),
                _ if matches!(flag.as_str(), "tensors" | "tensors=true") => {
                    plugin.grant.tensors = true;
                }
                _ if matches!(flag.as_str(), "checkpoints" | "checkpoints=true") => {
                    plugin.grant.checkpoints = true;
                }
                _ if matches!(flag.as_str(), "uploads" | "uploads=true") => {
                    plugin.grant.uploads = true;
                }
                _ => bail!(
                    "--grant {flag}: write http=ORIGIN, uploads, env=NAME, tensors or checkpoints"
                ),
            }
        }
        for flag in &self.limit {
            let mut limits = serde_json::from_value(serde_json::to_value(&plugin.limits)?)?;
            let read =
                set(&mut limits, flag).and_then(|()| Ok(serde_json::from_value(limits.into())?));
            plugin.limits = read.with_context(|| format!("--limit {flag}"))?;
        }
        Ok(())
    }
}

/// Takes `a.b=VALUE`, where what is not TOML is a string, or a whole table in TOML or JSON.
fn set(table: &mut Map<String, Value>, flag: &str) -> Result<()> {
    if flag.trim_start().starts_with('{') {
        let Some(Value::Object(whole)) =
            serde_json::from_str(flag).ok().or_else(|| toml_value(flag))
        else {
            bail!("this is no table; write one such as '{{ url = \"…\", every = 2 }}'");
        };
        table.extend(whole);
        return Ok(());
    }
    let (key, text) = flag.split_once('=').context("write KEY=VALUE")?;
    let mut parts = key.trim().split('.');
    let last = parts.next_back().unwrap_or_default();
    let mut table = table;
    for part in parts {
        let inner = table.entry(part).or_insert_with(|| Map::new().into());
        table = inner.as_object_mut().with_context(|| format!("{part} is no table"))?;
    }
    table.insert(last.into(), toml_value(text).unwrap_or_else(|| text.into()));
    Ok(())
}

fn toml_value(text: &str) -> Option<Value> {
    match text.trim().parse().ok()? {
        toml::Value::Datetime(_) => None,
        value => serde_json::to_value(value).ok(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn apply(config: &[&str], grant: &[&str], limit: &[&str]) -> Result<PluginConfig> {
        let strings = |flags: &[&str]| flags.iter().map(|&flag| flag.into()).collect();
        let mut plugin = PluginConfig::new("csv");
        PluginFlags {
            config: strings(config),
            grant: strings(grant),
            limit: strings(limit),
            sha256: None,
        }
        .apply(&mut plugin)?;
        Ok(plugin)
    }

    #[test]
    fn reads_values_tables_grants_and_limits() {
        let config = ["url=http://a:1", "n=2", "t.day=2026-01-01", "{ x = [1] }", r#"{"y": true}"#];
        let grants = ["http=http://a:1", "env=TOKEN", "tensors"];
        let plugin = apply(&config, &grants, &["memory=1MiB", "call=2s"]).unwrap();
        let expected =
            json!({"url": "http://a:1", "n": 2, "t": {"day": "2026-01-01"}, "x": [1], "y": true});
        assert_eq!(Value::Object(plugin.config), expected);
        assert_eq!(
            (plugin.grant.http.len(), plugin.grant.env.len(), plugin.grant.tensors),
            (1, 1, true)
        );
        assert_eq!(plugin.limits.memory.unwrap().0, 1 << 20);
        assert_eq!(plugin.limits.call.unwrap().0.as_secs(), 2);
    }

    #[test]
    fn names_the_flag_that_is_wrong() {
        for (result, message) in [
            (apply(&["url"], &[], &[]), "--config url: write KEY=VALUE"),
            (apply(&["{ a"], &[], &[]), "--config { a: this is no table"),
            (apply(&[], &["files"], &[]), "--grant files: write http=ORIGIN"),
            (apply(&[], &[], &["memry=1"]), "--limit memry=1: unknown field"),
        ] {
            let error = format!("{:#}", result.unwrap_err());
            assert!(error.starts_with(message), "{error}");
        }
    }
}
