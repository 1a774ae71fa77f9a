//! Chooses the advice for a failure by its cause, which need not be what the rule is about.

use anyhow::{Error, Result};
use roundpen_sandbox::FaultKind;

use super::rule::Rule;
use super::shared::{CALL_ORDER, CONFIGURE, GRANTS_FIX};
use super::subject::{fault_kind, is_refusal};
use super::verdict::Finding;

/// What Python and JavaScript say of a name that does not exist.
const WRONG_NAMES: [&str; 7] = [
    "AttributeError: ",
    "NameError: ",
    "UnboundLocalError: ",
    "ImportError: ",
    "ModuleNotFoundError: ",
    "ReferenceError: ",
    " is not a function",
];
/// What they say of an operation on a value that the code did not expect.
const WRONG_VALUES: [&str; 6] = [
    "TypeError: ",
    "ZeroDivisionError: ",
    "IndexError: ",
    "KeyError: ",
    "OverflowError: ",
    "math domain error",
];

const NAME_FIX: &str = "Its code uses a name that does not exist, at the place shown. Check the \
    spelling against the SDK, and set each attribute in configure or start, which every new instance runs";
const ORDINARY_BUG_FIX: &str = "It fails in the same way in an ordinary run, so the cause is not what this \
    rule tries. Mend the error shown";
const DEADLINE_FIX: &str = "Return from each call promptly. A tracker answers \"retry later\" \
    instead of waiting or trying again itself; --limit call=… tries another deadline";
const LIMIT_FIX: &str = "Hold less at a time, or try another limit with --limit";

/// How to mend `error`, which failed `rule`. `ordinary_run` plays a run with nothing awkward in it.
pub fn advise(
    rule: &Rule,
    error: &Error,
    ordinary_run: impl FnOnce() -> Result<()>,
) -> &'static str {
    if let Some(finding) = error.downcast_ref::<Finding>() {
        return finding.fix;
    }
    let Some(kind) = fault_kind(error) else { return rule.fix };
    let cause = error.root_cause().to_string();
    if names_something_missing(&cause) {
        return NAME_FIX;
    } else if cause.contains("is not granted") {
        return GRANTS_FIX;
    }
    match kind {
        _ if rule.name == CONFIGURE || rule.name == "limits" && is_over_a_limit(kind) => rule.fix,
        FaultKind::Deadline => DEADLINE_FIX,
        FaultKind::Limit => LIMIT_FIX,
        _ if rule.name == CALL_ORDER => rule.fix,
        _ if ordinary_run().is_err_and(|other| other.root_cause().to_string() == cause) => {
            ORDINARY_BUG_FIX
        }
        _ => rule.fix,
    }
}

fn is_over_a_limit(kind: FaultKind) -> bool {
    matches!(kind, FaultKind::Deadline | FaultKind::Limit)
}

/// An `AttributeError` on `None` does not count: it means a missing value and no misspelt name, so
/// the rule's own advice fits better.
fn names_something_missing(message: &str) -> bool {
    let message = summary(message);
    WRONG_NAMES.iter().any(|words| message.contains(words)) && !message.contains("'NoneType'")
}

/// Whether the plugin meant to refuse. An interpreter's own exception reaches the host as an error
/// too, but is an accident, as a trap is.
pub fn is_deliberate(error: &Error) -> bool {
    is_refusal(error) && !is_accident(&error.root_cause().to_string())
}

fn is_accident(message: &str) -> bool {
    WRONG_NAMES.iter().chain(&WRONG_VALUES).any(|words| summary(message).contains(words))
}

/// An error without its traceback, which may hold exceptions that the plugin caught.
fn summary(message: &str) -> &str {
    message.lines().next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_an_accident_from_a_refusal() {
        for (message, expected) in [
            ("TypeError: unsupported operand type(s) for /: 'int' and 'NoneType'", true),
            ("ValueError: math domain error (plugin.py:9)", true),
            ("ValueError: set total_steps (plugin.py:9)", false),
            ("ValueError: set total_steps\nTraceback…\nTypeError: bad operand", false),
            ("the run has no length; set total_steps", false),
        ] {
            assert_eq!(is_accident(message), expected, "{message}");
        }
    }
}
