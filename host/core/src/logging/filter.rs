//! Levels by target: `info,torch=debug,plugin::csv=warn`.

use anyhow::{Result, anyhow};
use tracing::Level;
use tracing::level_filters::LevelFilter;

/// Which records pass. Setting one target's level leaves the others alone, and errors always pass.
#[derive(Clone, Debug)]
pub struct Filter {
    default: LevelFilter,
    targets: Vec<(String, LevelFilter)>,
}

impl Default for Filter {
    fn default() -> Self {
        Self { default: LevelFilter::INFO, targets: Vec::new() }
    }
}

impl Filter {
    /// Adds comma-separated `LEVEL` and `TARGET=LEVEL` items over those already there.
    pub fn add(&mut self, items: &str) -> Result<()> {
        for item in items.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            match item.split_once('=') {
                Some((target, level)) => self.targets.push((normal(target), parse_level(level)?)),
                None => self.default = parse_level(item)?,
            }
        }
        Ok(())
    }

    /// The most talkative level of any target.
    pub(super) fn widest(&self) -> LevelFilter {
        let levels = self.targets.iter().map(|(_, level)| *level);
        levels.fold(self.default.max(LevelFilter::ERROR), LevelFilter::max)
    }

    /// Whether a record from a module of the host, or from `plugin`, passes.
    pub(super) fn passes(&self, module: &str, plugin: Option<&str>, level: Level) -> bool {
        // From the widest name for the record to the narrowest.
        let names = match plugin {
            Some(name) => ["plugin".into(), format!("plugin::{name}"), name.into()],
            None => ["roundpen".into(), "host".into(), normal(module)],
        };
        let closeness = |target: &str| {
            let within = |name: &String| {
                name.strip_prefix(target).is_some_and(|r| r.is_empty() || r.starts_with("::"))
            };
            names.iter().position(within).map(|index| (index.min(1), target.len()))
        };
        let matching = self.targets.iter().filter_map(|(t, level)| Some((closeness(t)?, *level)));
        let chosen = matching.max_by_key(|(closeness, _)| *closeness);
        level == Level::ERROR || level <= chosen.map_or(self.default, |(_, level)| level)
    }
}

/// `roundpen_torch::group` is `torch::group`, and `plugin.csv` is `plugin::csv`.
fn normal(target: &str) -> String {
    let target = target.trim();
    match target.strip_prefix("plugin").filter(|rest| rest.starts_with([':', '.', '/'])) {
        Some(rest) => format!("plugin::{}", rest.trim_start_matches([':', '.', '/'])),
        None => target.strip_prefix("roundpen_").unwrap_or(target).into(),
    }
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
