//! A tracker that misbehaves as its settings say.

use mischief::Act;
use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Unruly {
    /// Done in each `write` that brings a step of `from` or later.
    act: Act,
    from: u64,
    /// Whether it acts in one such `write` alone.
    once: bool,
    /// Done in `configure`.
    early: Act,
    /// Where each artifact is put.
    upload: Option<String>,
    /// The size of its state.
    ballast: usize,
    #[serde(skip)]
    state: (bool, String),
}

impl Tracker for Unruly {
    fn configure(&mut self) -> Result {
        self.state.1 = "x".repeat(self.ballast);
        self.early.perform()
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn write(&mut self, records: &[Record]) -> Result {
        let (has_acted, _) = &mut self.state;
        if records.iter().any(|record| record.at.step >= self.from) && !(self.once && *has_acted) {
            *has_acted = true;
            self.act.perform()?;
        }
        records.iter().try_for_each(|record| self.record(record))
    }

    fn artifact(&mut self, _: At, artifact: &Artifact) -> Result {
        if let Some(url) = &self.upload {
            http::put(url).attachment(artifact.file).send()?.require_success()?;
        }
        Ok(())
    }
}

export_tracker!(Unruly);
