//! How a rule can end.

use std::fmt;

use anyhow::Result;

/// How a rule that did not fail ended.
#[derive(Clone, Debug)]
pub enum Verdict {
    Pass,
    /// A pass, with something that the author should know.
    Note(String),
    /// Nothing wrong was found, but for this reason the check could not see all that the rule
    /// demands.
    Unverified(String),
    Skip(String),
}

impl Verdict {
    /// For a rule about requests, where the plugin made none.
    pub fn no_requests() -> Self {
        Self::Unverified("it made no request in the made-up runs; try other settings".into())
    }

    /// Combines the verdicts on two parts of one rule. `Unverified` takes precedence over `Note`.
    pub fn and(self, other: Self) -> Self {
        let join = |a: String, b: String| {
            let new = b.lines().filter(|line| !a.contains(line));
            new.fold(a.clone(), |all, line| format!("{all}\n{line}"))
        };
        match (self, other) {
            (Self::Unverified(a), Self::Unverified(b)) => Self::Unverified(join(a, b)),
            (Self::Note(a), Self::Note(b)) => Self::Note(join(a, b)),
            (doubt @ Self::Unverified(_), _) | (_, doubt @ Self::Unverified(_)) => doubt,
            (note @ Self::Note(_), _) | (_, note @ Self::Note(_)) => note,
            (Self::Skip(why), Self::Skip(_)) => Self::Skip(why),
            _ => Self::Pass,
        }
    }
}

/// A fault whose cause the check knows, so that it brings its own advice.
#[derive(Debug)]
pub struct Finding {
    pub what: String,
    pub fix: &'static str,
}

/// Fails a rule with a [`Finding`].
pub fn fail_with<T>(what: impl Into<String>, fix: &'static str) -> Result<T> {
    Err(Finding { what: what.into(), fix }.into())
}

/// `summary`, and below it the first few of `items`.
pub fn with_examples(summary: impl fmt::Display, items: Vec<String>) -> String {
    const SHOWN: usize = 6;
    let more = items.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
    let lines: Vec<String> = items.into_iter().take(SHOWN).chain(more).collect();
    format!("{summary}:\n{}", lines.join("\n"))
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.what)
    }
}

impl std::error::Error for Finding {}

/// "1 value", or "3 values".
pub fn count_of_values(items: &[String]) -> String {
    format!("{} value{}", items.len(), if items.len() == 1 { "" } else { "s" })
}
