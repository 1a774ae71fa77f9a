//! A hook that misbehaves as its settings say.

use mischief::Act;
use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Unruly {
    /// Done at the end of the batch that makes update `at`, on `rank` or else on all.
    act: Act,
    at: u64,
    rank: Option<u32>,
    /// At that moment, it also does these.
    deeds: Vec<Deed>,
    #[serde(skip)]
    acts_here: bool,
    #[serde(skip)]
    remembered: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Deed {
    /// Puts a variable's value in every kind of record, and in its state.
    Spread(String),
    /// Fails unless its state holds a variable's value.
    Recall(String),
    /// Logs an artifact of this many bytes, which count up modulo 251.
    Artifact(usize),
    /// Writes a weight, read in pieces of seven, to `weight.json`.
    ReadWeight(String),
    FloodJournal,
    StopUndeclared,
}

impl Hook for Unruly {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.remembered)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        vec![On::BatchEnd.may([Request::Report])]
    }

    fn start(&mut self, run: &Run) -> Result {
        self.acts_here = self.rank.is_none_or(|rank| rank == run.rank);
        Ok(())
    }

    fn on_event(&mut self, event: &Event) -> Result {
        if !self.acts_here || event.step() != self.at {
            return Ok(());
        }
        for deed in &self.deeds {
            deed.perform(event, &mut self.remembered)?;
        }
        self.act.perform()
    }
}

impl Deed {
    fn perform(&self, event: &Event, remembered: &mut String) -> Result {
        let trackers = trackers()?;
        match self {
            Self::Spread(name) => {
                let secret = system::env(name)?.context("the variable is not set")?;
                trackers.log_scalars([(format!("scalar {secret}"), 1.0)])?;
                trackers.log_text("text", &format!("text {secret}"))?;
                trackers.log_config(&json!({ "nested": [{ &secret: secret }] }))?;
                let (columns, rows) = (vec![secret.clone()], vec![vec![json!(secret)]]);
                trackers.log_table(&Table::new("table", columns, rows))?;
                trackers.log_artifact("artifact.txt", &secret)?;
                files::replace("scratch", &secret)?;
                trackers.log_artifact_file("file.txt", "scratch")?;
                files::remove("scratch")?;
                event.report(&format!("metric {secret}"), 1.0);
                *remembered = secret;
            }
            Self::Recall(name) => {
                ensure!(system::env(name)?.as_ref() == Some(remembered), "it forgot");
                files::append("recalled", "")?;
            }
            Self::Artifact(size) => {
                let content: Vec<u8> = (0..*size).map(|n| (n % 251) as u8).collect();
                trackers.log_artifact("counting.bin", content)?;
            }
            Self::ReadWeight(name) => {
                let mut values = Vec::new();
                loop {
                    let piece = event.tensor_part(Family::Weight, name, values.len() as u64, 7)?;
                    if piece.values.is_empty() {
                        break;
                    }
                    values.extend(piece.values);
                }
                files::replace("weight.json", json!(values).to_string())?;
            }
            Self::FloodJournal => loop {
                trackers.log_text("flood", &"x".repeat(10_000))?;
            },
            Self::StopUndeclared => event.request(Request::Stop),
        }
        Ok(())
    }
}

export_hook!(Unruly);
