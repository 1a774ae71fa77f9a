//! Levels by target: `info,torch=debug,plugin::csv=warn`.

use anyhow::{Result, anyhow};
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

/// Which records pass. Setting one target's level leaves the others alone, and errors always pass.
#[derive(Clone, Debug)]
pub struct Filter(Targets);

impl Default for Filter {
    fn default() -> Self {
        Self(Targets::new().with_target("", Level::INFO))
    }
}

impl Filter {
    /// Adds comma-separated `LEVEL` and `TARGET=LEVEL` items over those already there.
    pub fn add(&mut self, items: &str) -> Result<()> {
        for item in items.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (target, level) = item.split_once('=').unwrap_or(("", item));
            let (target, level) = (target.trim(), parse_level(level)?);
            let prefixes = match target.split_once([':', '.', '/']).unwrap_or((target, "")) {
                ("", _) => vec![String::new()],
                ("host" | "roundpen", "") => vec!["host::".into()],
                ("plugin", "") => vec!["plugin::".into()],
                ("plugin", name) => vec![path("plugin", name.trim_start_matches(':'))],
                _ => vec![path("host", target), path("plugin", target)],
            };
            self.0.extend(prefixes.into_iter().map(|prefix| (prefix, level)));
        }
        Ok(())
    }

    /// The most verbose level of any target.
    pub(super) fn max_level(&self) -> LevelFilter {
        self.0.iter().map(|(_, level)| level).fold(LevelFilter::ERROR, LevelFilter::max)
    }

    /// Whether a record from a module of the host, or from `plugin`, passes.
    pub(super) fn passes(&self, module: &str, plugin: Option<&str>, level: Level) -> bool {
        let target = plugin.map_or_else(|| path("host", module), |name| path("plugin", name));
        level == Level::ERROR || self.0.would_enable(&target, &level)
    }
}

/// The name under which [`Targets`] knows a module or plugin. It matches by prefix, so the final
/// `::` keeps `csv` from matching `csv2`.
fn path(root: &str, name: &str) -> String {
    format!("{root}::{}::", name.strip_prefix("roundpen_").unwrap_or(name))
}

fn parse_level(text: &str) -> Result<LevelFilter> {
    let text = text.trim();
    let level =
        text.to_lowercase().replace("warning", "warn").parse().ok().filter(|_| !text.is_empty());
    level.ok_or_else(|| anyhow!("\"{text}\" is no level; give error, warn, info, debug or trace"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_targets_level_leaves_the_others_alone() {
        for (items, module, plugin, level, expected) in [
            ("plugin::csv=debug", "plugin", Some("csv"), Level::DEBUG, true),
            ("plugin::csv=debug", "plugin", Some("csv2"), Level::DEBUG, false),
            ("plugin::csv=debug", "roundpen_core::session", None, Level::INFO, true),
            ("csv=warn,plugin=debug", "plugin", Some("csv"), Level::INFO, false),
            ("csv=warn", "plugin", Some("report"), Level::INFO, true),
            ("warn,torch=debug", "roundpen_torch::group", None, Level::DEBUG, true),
            ("warn,torch=debug", "roundpen_core", None, Level::INFO, false),
            ("host=warn", "plugin", Some("csv"), Level::INFO, true),
            ("off", "roundpen_core", None, Level::ERROR, true),
        ] {
            let mut filter = Filter::default();
            filter.add(items).unwrap();
            assert_eq!(
                filter.passes(module, plugin, level),
                expected,
                "{items} {module} {plugin:?}"
            );
        }
    }
}
