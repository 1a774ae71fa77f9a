//! Rules, and parts of rules, that all three kinds have.

use anyhow::{Result, bail, ensure};
use roundpen_core::config::Size;
use roundpen_sandbox::Plugin;
use serde_json::{Value, json};

use super::rule::Rule;
use super::subject::{Subject, is_refusal};
use super::verdict::Verdict;

pub const CONFIGURE: &str = "configure";
pub const CALL_ORDER: &str = "call-order";

pub(super) const RULES: &[Rule] = &[
    Rule {
        name: CONFIGURE,
        demand: "It describes itself and takes its config",
        fix: "Pass what it needs with --config and --grant, or give an example config in describe",
        run: |subject| subject.plugin().map(|_| Verdict::Pass),
    },
    Rule {
        name: "bad-config",
        demand: "It refuses bad config with an error, never a trap",
        fix: "Check each setting in configure, and return an error that names the key",
        run: bad_config,
    },
];

pub const LIMITS_DEMAND: &str = "It stays within its limits over a long run";
pub const LIMITS_FIX: &str =
    "Keep nothing for each step and log only what is new; --limit tries other limits";
pub const GRANTS_DEMAND: &str = "It reaches for nothing beyond its folder and its grants";
pub const GRANTS_FIX: &str = "Use relative paths, pass --grant for what it needs, and ask check-grant about what is optional";

fn bad_config(subject: &Subject) -> Result<Verdict> {
    // Whether the plugin takes `value` for `key`; `None` leaves the key out.
    let takes = |key: &str, value: Option<&Value>| {
        let mut config = subject.config.clone();
        match value {
            Some(value) => config.config.insert(key.into(), value.clone()),
            None => config.config.remove(key),
        };
        match subject.plugin_with(&config) {
            Ok(_) => Ok(true),
            Err(error) if is_refusal(&error) => Ok(false),
            Err(error) => Err(error.context(match value {
                Some(value) => format!("with {key} = {value}"),
                None => format!("without {key}"),
            })),
        }
    };
    let stray = "no_such_setting";
    ensure!(!takes(stray, Some(&json!(1)))?, "it takes the unknown key {stray}, and so any typo");

    for setting in subject.description.config.iter().flatten() {
        let (key, kind) = (setting.name.as_str(), setting.kind.as_str());
        let is_plain = matches!(kind, "string" | "integer" | "number" | "boolean");
        let wrong = if kind == "string" { json!([1]) } else { json!("word") };
        ensure!(!(takes(key, Some(&wrong))? && is_plain), "it takes {wrong} for the {kind} {key}");
        ensure!(!(takes(key, None)? && setting.required), "it does without the required key {key}");
        for extreme in [json!(0), json!(-1), json!(i64::MAX), json!(1e300), json!(""), json!([])] {
            takes(key, Some(&extreme))?;
        }
    }
    Ok(Verdict::Pass)
}

/// Checks what a plugin has used in a completed run of `steps`.
pub fn check_usage(plugin: &Plugin, steps: u64) -> Result<Verdict> {
    let usage = plugin.usage();
    // A check runs faster than training does, so even one line a step may exceed the rate limit
    // here. Dropped lines therefore count only above two lines a step.
    ensure!(
        usage.dropped_log_lines == 0 || usage.log_lines <= 2 * steps,
        "it logged {} lines in {steps} steps; {} were dropped, beyond its log_rate of {} a second",
        usage.log_lines,
        usage.dropped_log_lines,
        plugin.log_rate()
    );
    Ok(Verdict::Note(format!(
        "{steps} steps used {} of memory, {} of state and {} of disk; the longest call took {:.1?}",
        Size(usage.peak_memory),
        Size(usage.largest_state),
        Size(usage.disk),
        usage.longest_call
    )))
}

/// Fails if the plugin met a refusal during a run that ended in `result`, even one that it hid.
pub fn check_grants<T>(plugin: &Plugin, result: Result<T>) -> Result<Verdict> {
    match (&plugin.usage().denied[..], result) {
        ([], Ok(_)) => Ok(Verdict::Pass),
        ([], Err(_)) => Ok(Verdict::Skip("the run failed for another reason".into())),
        (denied, _) => bail!("{}", denied.join("\n")),
    }
}
