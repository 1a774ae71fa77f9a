//! The environment variables that launchers set for ranks.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};

/// Set by our own launcher: how often it has restarted the ranks.
pub(super) const RESTARTS: &str = "ROUNDPEN_RESTART_COUNT";
/// Set by our own launcher for rank 0: the socket to serve the store on.
pub(super) const LISTENER: &str = "ROUNDPEN_STORE_FD";

/// Reads one variable of the environment.
pub(super) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |value: String| {
            value
                .trim()
                .parse()
                .map_err(|_| anyhow!("{name}={value} in the environment is not a fitting number"))
        };
        self.text(name).map(parse).transpose()
    }

    pub fn required(&self, name: &str, beside: &str) -> Result<usize> {
        self.number(name)?.with_context(|| {
            format!("the environment has {beside} but no {name}; set both, or neither")
        })
    }
}

/// A port that all ranks of a job compute alike, below Linux's range of ephemeral ports.
pub(super) fn port_of_job(job: impl Hash) -> u16 {
    let mut hasher = DefaultHasher::new();
    job.hash(&mut hasher);
    15_000 + (hasher.finish() % 14_000) as u16
}
