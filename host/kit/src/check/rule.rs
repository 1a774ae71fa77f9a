//! What a rule is.

use anyhow::Result;

use super::subject::Subject;

/// One thing that every plugin of a kind must do.
#[derive(Clone, Copy)]
pub struct Rule {
    /// Its name in reports and for `--only`.
    pub name: &'static str,
    /// What it demands.
    pub demand: &'static str,
    /// How to mend a plugin that breaks it.
    pub fix: &'static str,
    pub run: fn(&Subject) -> Result<Verdict>,
}

/// How a rule that did not fail ended.
pub enum Verdict {
    Pass,
    /// A pass, with something that the author should know.
    Note(String),
    Skip(&'static str),
}
