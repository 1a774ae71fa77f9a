//! A tracker that asks for the journal again, and notes all that it is given.

use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Replaying {
    /// Where it asks: any of `start`, `rewind`, `flush` and `close`.
    asks: Vec<String>,
    /// Whether it panics at a record that it has taken before.
    traps: bool,
    /// A granted variable, whose value it keeps in its state.
    keeps: Option<String>,
    /// The newest `seq` that it has taken, and the variable's value.
    #[serde(skip)]
    state: (u64, Option<String>),
}

impl Replaying {
    fn ask(&self, place: &str) -> Result {
        if !self.asks.iter().any(|asks| asks == place) {
            return Ok(());
        }
        let answer = request_replay().map_or("none".into(), |seq| seq.to_string());
        files::append("calls.txt", format!("{place}={answer} "))
    }
}

impl Tracker for Replaying {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, _: &Run) -> Result {
        self.state.1 = self.keeps.as_deref().and_then(system::env_if_granted);
        self.ask("start")
    }

    fn record(&mut self, Record { at, body }: &Record) -> Result {
        assert!(!(self.traps && at.seq <= self.state.0), "it traps during a replay");
        self.state.0 = self.state.0.max(at.seq);
        files::append("calls.txt", format!("{} ", at.seq))?;
        if matches!(body, Body::Rewind { .. }) { self.ask("rewind") } else { Ok(()) }
    }

    fn flush(&mut self) -> Result {
        self.ask("flush")
    }

    fn close(&mut self) -> Result {
        self.ask("close")
    }
}

export_tracker!(Replaying);
