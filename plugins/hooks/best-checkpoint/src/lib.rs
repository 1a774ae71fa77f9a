//! Keeps the weights that scored best on a metric.

use roundpen_sdk::prelude::*;
use roundpen_support::{Mode, event_to_check};

#[derive(Deserialize)]
#[serde(default)]
struct BestCheckpoint {
    monitor: String,
    mode: Mode,
    top_k: usize,
    check_on_train_epoch_end: Option<bool>,
    #[serde(skip)]
    ranking: Ranking,
}

impl Default for BestCheckpoint {
    fn default() -> Self {
        let (monitor, ranking) = ("val/loss".into(), Ranking::default());
        Self { monitor, mode: Mode::Min, top_k: 1, check_on_train_epoch_end: None, ranking }
    }
}

/// The state, and the content of `best.json`.
#[derive(Default, Serialize, Deserialize)]
struct Ranking {
    monitor: String,
    mode: Mode,
    /// Best first. Of two equal scores, the earlier one comes first.
    best: Vec<Scored>,
}

#[derive(Serialize, Deserialize)]
struct Scored {
    checkpoint: String,
    step: u64,
    value: f64,
}

impl BestCheckpoint {
    /// Adds `new` to the ranking if it is among the best `top_k`, and returns whether it is.
    fn insert_if_top_k(&mut self, new: Scored) -> bool {
        let Self { mode, ranking, .. } = self;
        // Scores of another metric, from before a resume, cannot be compared.
        if ranking.monitor != self.monitor || ranking.mode != *mode {
            *ranking = Ranking { monitor: self.monitor.clone(), mode: *mode, best: Vec::new() };
        }
        let best = &mut ranking.best;
        let position = best.partition_point(|old| !mode.is_better(new.value, old.value, 0.0));
        let has_scored_better = best[..position].iter().any(|old| old.checkpoint == new.checkpoint);
        if !new.value.is_finite() || position >= self.top_k || has_scored_better {
            return false;
        }
        best.retain(|old| old.checkpoint != new.checkpoint);
        best.insert(position, new);
        best.truncate(self.top_k);
        true
    }

    fn write_ranking(&self) -> Result {
        if self.ranking.best.is_empty() {
            return files::remove("best.json");
        }
        files::replace("best.json", format!("{:#}\n", json!(self.ranking)))
    }
}

impl Hook for BestCheckpoint {
    fn describe(about: About) -> About {
        about
            .doc("monitor", "The metric to rank by.")
            .default("monitor", "val/loss")
            .doc("mode", "Whether lower or higher is better.")
            .default("mode", "min")
            .doc("top_k", "How many to keep.")
            .default("top_k", 1)
            .doc("check_on_train_epoch_end", "Score at each epoch's end, not after each validation. The default for train/ metrics.")
    }

    fn configure(&mut self) -> Result {
        ensure!(!self.monitor.is_empty(), "monitor is empty; name a metric, such as val/loss");
        ensure!(self.top_k > 0, "top_k is 0; give 1 or more");
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.ranking)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        let check_event = event_to_check(&self.monitor, self.check_on_train_epoch_end);
        vec![
            On::CheckpointLoaded.into(),
            On::FitStart.into(),
            check_event.may([Request::Keep]),
            On::FitEnd.into(),
        ]
    }

    fn on_event(&mut self, event: &Event) -> Result {
        match (event.kind(), event.checkpoint()) {
            (On::CheckpointLoaded, _) => {
                let missing = event.text("missing-checkpoints").unwrap_or_default();
                self.ranking
                    .best
                    .retain(|old| missing.split(' ').all(|name| name != old.checkpoint));
            }
            // After a resume, the file may name checkpoints from beyond the one resumed.
            (On::FitStart, _) => self.write_ranking()?,
            (On::FitEnd, _) => {
                if let Some(Scored { checkpoint, step, value }) = self.ranking.best.first() {
                    let monitor = &self.ranking.monitor;
                    log::info(format!(
                        "the best {monitor} is {value:.6}, at step {step}: checkpoints/{checkpoint}"
                    ));
                }
            }
            (_, Some(checkpoint)) if !event.is_sanity() => {
                let value = event.require_metric(&self.monitor)?;
                if self.insert_if_top_k(Scored { checkpoint, step: event.step(), value }) {
                    let names = self.ranking.best.iter().map(|scored| scored.checkpoint.clone());
                    event.keep(&names.collect::<Vec<_>>());
                    self.write_ranking()?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

export_hook!(BestCheckpoint);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::{FakeEvent, FakeHook};

    use super::*;

    #[test]
    fn keeps_the_best_and_asks_only_when_they_change() {
        let mut hook = FakeHook::<BestCheckpoint>::start(json!({"top_k": 2})).unwrap();
        for (name, value, kept) in [
            ("a", 0.5, Some("a")),
            ("b", f64::NAN, None),
            ("c", 0.7, Some("a c")),
            ("d", 0.7, None),
            ("e", 0.4, Some("e a")),
            ("e", 0.45, None),
            ("e", 0.3, Some("e a")),
        ] {
            hook.restart().unwrap();
            let event = FakeEvent::new(On::ValidationEnd, 1).text("checkpoint", name);
            let outcome = hook.send(event.metric("val/loss", value)).unwrap();
            assert_eq!(
                outcome.keep.map(|names| names.join(" ")).as_deref(),
                kept,
                "{name} {value}"
            );
        }
    }
}
