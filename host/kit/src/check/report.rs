//! The result of a check, for people, as JSON and as JUnit XML.

use std::fmt;
use std::time::Duration;

use roundpen_core::config::PluginConfig;
use roundpen_sandbox::Component;
use serde::Serialize;
use serde_json::{Value, json};

use super::rule::Rule;
use super::verdict::Verdict;

/// What a check found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The bundled name or the file.
    pub plugin: String,
    /// `tracker`, `hook` or `scheduler`.
    pub kind: String,
    /// The version of the contract that it was built for.
    pub api_version: String,
    /// One for each rule.
    pub checks: Vec<Outcome>,
}

/// How one rule went.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The rule's name.
    pub name: &'static str,
    /// What the rule demands.
    pub rule: &'static str,
    /// Whether it held.
    pub status: Status,
    /// Whether the check saw all that the rule demands. If not, the detail of a pass says what it
    /// could not see.
    pub verified: bool,
    /// What went wrong, why it was skipped, or a note on a pass.
    pub detail: Option<String>,
    /// How to mend a failure.
    pub fix: Option<&'static str>,
    /// How long it took.
    pub seconds: f64,
}

/// Whether a rule held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It held.
    Passed,
    /// The plugin broke it.
    Failed,
    /// It did not apply, or could not run.
    Skipped,
}

impl Outcome {
    pub(super) fn of(rule: Rule, verdict: Verdict, time: Duration) -> Self {
        let (status, verified, detail) = match verdict {
            Verdict::Pass => (Status::Passed, true, None),
            Verdict::Note(note) => (Status::Passed, true, Some(note)),
            Verdict::Unverified(doubt) => (Status::Passed, false, Some(doubt)),
            Verdict::Skip(why) => (Status::Skipped, false, Some(why)),
        };
        let (name, seconds) = (rule.name, time.as_secs_f64());
        Self { name, rule: rule.demand, status, verified, detail, fix: None, seconds }
    }

    pub(super) fn failed(rule: Rule, what: String, fix: &'static str, time: Duration) -> Self {
        Self { status: Status::Failed, fix: Some(fix), ..Self::of(rule, Verdict::Note(what), time) }
    }

    fn is_unverified_pass(&self) -> bool {
        self.status == Status::Passed && !self.verified
    }
}

impl Report {
    pub(super) fn new(plugin: &PluginConfig, component: &Component) -> Self {
        Self {
            plugin: plugin.shown_source(),
            kind: component.kind().to_string(),
            api_version: component.api_version().into(),
            checks: Vec::new(),
        }
    }

    /// Whether no rule failed.
    pub fn passed(&self) -> bool {
        self.count(Status::Failed) == 0
    }

    /// The rules that passed although the check could not see all that they demand.
    pub fn unverified(&self) -> Vec<&'static str> {
        let unverified = self.checks.iter().filter(|check| check.is_unverified_pass());
        unverified.map(|check| check.name).collect()
    }

    /// The report as `--json` prints it.
    pub(crate) fn to_json(&self) -> Value {
        let Self { plugin, kind, api_version, checks } = self;
        json!({
            "format": 1, "plugin": plugin, "kind": kind, "api_version": api_version,
            "passed": self.passed(), "unverified": self.unverified(), "checks": checks,
        })
    }

    /// The report as JUnit XML, with one test case for each rule.
    pub(crate) fn to_junit(&self) -> String {
        let plugin = escape(&self.plugin);
        let cases = self.checks.iter().map(|check| {
            let detail = escape(check.detail.as_deref().unwrap_or_default());
            let inside = match check.status {
                Status::Failed => format!(
                    "<failure message=\"{detail}\">Rule: {}\nFix: {}</failure>",
                    escape(check.rule),
                    escape(check.fix.unwrap_or_default())
                ),
                Status::Skipped => format!("<skipped message=\"{detail}\"/>"),
                Status::Passed if detail.is_empty() => detail,
                Status::Passed if !check.verified => {
                    format!("<system-out>Not verified: {detail}</system-out>")
                }
                Status::Passed => format!("<system-out>{detail}</system-out>"),
            };
            format!(
                "    <testcase classname=\"{plugin}\" name=\"{}\" time=\"{:.3}\">{inside}</testcase>\n",
                check.name, check.seconds
            )
        });
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  \
             <testsuite name=\"{plugin}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{}\">\n\
             {}  </testsuite>\n</testsuites>",
            self.checks.len(),
            self.count(Status::Failed),
            self.count(Status::Skipped),
            cases.collect::<String>()
        )
    }

    fn count(&self, status: Status) -> usize {
        self.checks.iter().filter(|check| check.status == status).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} {} (plugin API {})\n", self.kind, self.plugin, self.api_version)?;
        for check in &self.checks {
            let (mark, label) = match check.status {
                Status::Passed if !check.verified => ("pass", "NOT VERIFIED"),
                Status::Passed => ("pass", "note"),
                Status::Failed => ("FAIL", "what"),
                Status::Skipped => ("skip", "why"),
            };
            writeln!(f, "  {mark}  {:<18}{}", check.name, check.rule)?;
            for (label, text) in [(label, check.detail.as_deref()), ("fix", check.fix)] {
                if let Some(text) = text {
                    writeln!(f, "          {label}: {}", text.replace('\n', "\n            "))?;
                }
            }
        }
        let [passed, failed, skipped] =
            [Status::Passed, Status::Failed, Status::Skipped].map(|status| self.count(status));
        write!(f, "\n{passed} passed, {failed} failed, {skipped} skipped")?;
        match self.unverified().join(", ") {
            names if names.is_empty() => Ok(()),
            names => write!(f, "; not fully verified: {names}"),
        }
    }
}

fn escape(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '&' | '<' | '>' | '"' | '\n' | '\t' => format!("&#{};", u32::from(c)),
        // XML has no way to write these.
        '\0'..' ' | '\u{fffe}' | '\u{ffff}' => char::REPLACEMENT_CHARACTER.into(),
        _ => c.into(),
    });
    escaped.collect()
}
