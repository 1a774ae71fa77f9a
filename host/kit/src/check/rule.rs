//! What a rule is.

use anyhow::Result;

use super::subject::Subject;
use super::verdict::Verdict;

/// One thing that every plugin of a kind must do.
#[derive(Clone, Copy)]
pub struct Rule {
    /// Its name in reports and for `--only`.
    pub name: &'static str,
    /// What it demands.
    pub demand: &'static str,
    /// How to mend a plugin that breaks it, unless the cause calls for other advice.
    pub fix: &'static str,
    pub run: fn(&Subject) -> Result<Verdict>,
}
