//! `plugin check`: named rules, each run against the plugin in the real sandbox.
//!
//! A rule is a row in its kind's table, with a function that plays a made-up run. `mock` is the
//! server that such a run talks to, and `output` reads what it wrote and sent.

mod advice;
mod decode;
mod flags;
mod hook;
mod mock;
mod output;
mod report;
mod request_log;
mod rule;
mod run_id;
mod samples;
mod scheduler;
mod shared;
mod subject;
mod tracker;
mod verdict;

use std::time::Instant;

use anyhow::{Result, ensure};
pub use flags::CheckFlags;
pub use report::{Outcome, Report, Status};
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::Kind;
use roundpen_core::suggest;
use roundpen_sandbox::{FaultKind, Sandbox};
use rule::Rule;
pub(crate) use subject::Subject;
use subject::fault_kind;
use verdict::Verdict;

use self::request_log::RequestLog;

/// The rules for one kind of plugin, in the order that they run.
fn rules(kind: Kind) -> Vec<Rule> {
    let of_kind = match kind {
        Kind::Tracker => tracker::RULES,
        Kind::Hook => hook::RULES,
        Kind::Scheduler => scheduler::RULES,
    };
    [shared::RULES, of_kind].concat()
}

/// Plays a run with nothing awkward in it.
fn ordinary_run(subject: &Subject) -> Result<()> {
    match subject.component.kind() {
        Kind::Tracker => tracker::ordinary_run(subject),
        Kind::Hook => hook::ordinary_run(subject),
        Kind::Scheduler => scheduler::ordinary_run(subject),
    }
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
    check_with(plugin, &CheckFlags::default())
}

/// Like [`check`], with the command's flags.
pub(crate) fn check_with(plugin: &PluginConfig, flags: &CheckFlags) -> Result<Report> {
    let component = Sandbox::new(roundpen_bundled::ALL)?.open(plugin)?;
    let mut rules = rules(component.kind());
    for name in &flags.only {
        let known = || rules.iter().map(|rule| rule.name);
        let (kind, hint) = (component.kind(), suggest::hint(name, known()));
        ensure!(known().any(|rule| rule == name), "a {kind} has no rule \"{name}\"; {hint}");
    }
    rules.retain(|rule| flags.only.is_empty() || flags.only.iter().any(|name| name == rule.name));

    let mut report = Report::new(plugin, &component);
    let subject = Subject::with_flags(component, plugin, flags)?;
    let mut request_log =
        flags.requests.as_deref().map(|path| RequestLog::create(path, &subject)).transpose()?;
    let mut blocked = None;
    for rule in rules {
        let began = Instant::now();
        let skip = |why: &str| Ok(Verdict::Skip(why.into()));
        let outcome = match blocked.map_or_else(|| (rule.run)(&subject), skip) {
            Ok(verdict) => Outcome::of(rule, verdict, began.elapsed()),
            Err(error) => {
                if rule.name == shared::CONFIGURE {
                    blocked = Some("it cannot be configured");
                } else if fault_kind(&error) == Some(FaultKind::Deadline) {
                    // Each further rule might wait out the same deadline.
                    blocked = Some("an earlier rule ran out of time");
                }
                let fix = advice::advise(&rule, &error, || ordinary_run(&subject));
                Outcome::failed(rule, format!("{error:#}"), fix, began.elapsed())
            }
        };
        report.checks.push(outcome);
        if let Some(log) = &mut request_log {
            log.write(rule.name, &subject)?;
        }
    }
    Ok(report)
}
