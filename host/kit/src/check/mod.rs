//! `plugin check`: named rules, each run against the plugin in the real sandbox.

mod hook;
mod hook_run;
mod mock_server;
mod report;
mod rule;
mod samples;
mod scheduler;
mod shared;
mod subject;
mod tracker;
mod tracker_run;

use std::time::Instant;

use anyhow::{Result, ensure};
pub use report::{Outcome, Report, Status};
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::Kind;
use roundpen_core::suggest;
use roundpen_sandbox::{FaultKind, Sandbox};
use rule::{Rule, Verdict};
pub(crate) use subject::Subject;
use subject::fault_kind;

/// The rules for one kind of plugin, in the order that they run.
fn rules(kind: Kind) -> Vec<Rule> {
    let own = match kind {
        Kind::Tracker => tracker::RULES,
        Kind::Hook => hook::RULES,
        Kind::Scheduler => scheduler::RULES,
    };
    [shared::RULES, own].concat()
}

/// Checks a plugin against every rule of its kind. Keys that its config lacks come from the
/// plugin's own example. An error means that it could not be checked at all.
///
/// ```
/// use roundpen_plugin::{PluginConfig, check};
///
/// let mut plugin = PluginConfig::new("warmup-decay"); // or the path of a .wasm file
/// plugin.config.insert("warmup".into(), 10.into());
/// let report = check(&plugin)?;
/// assert!(report.passed(), "{report}");
/// # anyhow::Ok(())
/// ```
pub fn check(plugin: &PluginConfig) -> Result<Report> {
    check_only(plugin, &[])
}

/// Like [`check`], for the named rules alone; no names means all.
pub(crate) fn check_only(plugin: &PluginConfig, names: &[String]) -> Result<Report> {
    let component = Sandbox::new(roundpen_bundled::ALL)?.open(plugin)?;
    let mut rules = rules(component.kind());
    for name in names {
        let known = || rules.iter().map(|rule| rule.name);
        let (kind, hint) = (component.kind(), suggest::hint(name, known()));
        ensure!(known().any(|own| own == name), "a {kind} has no rule \"{name}\"; {hint}");
    }
    rules.retain(|rule| names.is_empty() || names.iter().any(|name| name == rule.name));

    let mut report = Report::new(plugin, &component);
    let subject = Subject::new(component, plugin)?;
    let mut blocked = None;
    for rule in rules {
        let began = Instant::now();
        let verdict = blocked.map_or_else(|| (rule.run)(&subject), |why| Ok(Verdict::Skip(why)));
        let (status, detail) = match verdict {
            Ok(Verdict::Pass) => (Status::Passed, None),
            Ok(Verdict::Note(note)) => (Status::Passed, Some(note)),
            Ok(Verdict::Skip(why)) => (Status::Skipped, Some(why.into())),
            Err(error) => {
                if rule.name == shared::CONFIGURE {
                    blocked = Some("it cannot be configured");
                } else if fault_kind(&error) == Some(FaultKind::Deadline) {
                    // Each further rule might wait out the same deadline.
                    blocked = Some("an earlier rule ran out of time");
                }
                (Status::Failed, Some(format!("{error:#}")))
            }
        };
        report.checks.push(Outcome::new(rule, status, detail, began.elapsed()));
    }
    Ok(report)
}
