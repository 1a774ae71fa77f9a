//! Freezes a group for a while, sums a confusion matrix over ranks, and copies checkpoints.

use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Steering {
    /// A group, and the steps between which the last rank alone asks to freeze it.
    freeze: Option<(String, u64, u64)>,
    /// How many classes the confusion matrices have.
    classes: Option<usize>,
    copy_checkpoints: bool,
    #[serde(skip)]
    is_last_rank: bool,
}

impl Steering {
    fn count(&self, event: &Event, name: &str, classes: usize) -> Result {
        if event.shapes(Family::Output)?.is_empty() {
            return Ok(());
        }
        let (logits, labels) =
            (event.tensor(Family::Output, "logits")?, event.tensor(Family::Input, "y")?);
        let mut counts = vec![0.0; classes * classes];
        for (row, &label) in logits.values.chunks(classes).zip(&labels.values) {
            let best = (0..classes).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0);
            counts[label as usize * classes + best] += 1.0;
        }
        event.add_to_sum(name, &counts);
        Ok(())
    }
}

impl Hook for Steering {
    fn subscriptions(&self) -> Vec<Subscription> {
        vec![
            On::BatchEnd.may([Request::Freeze]),
            On::ValidationBatch.into(),
            On::ValidationEnd.may([Request::Sum]),
            On::CheckpointSaved.into(),
        ]
    }

    fn start(&mut self, run: &Run) -> Result {
        self.is_last_rank = run.rank + 1 == run.ranks;
        Ok(())
    }

    fn on_event(&mut self, event: &Event) -> Result {
        match (event.kind(), self.classes, &self.freeze) {
            (On::BatchEnd, _, Some((group, from, to))) if self.is_last_rank => match event.step() {
                step if step == *from => event.freeze(group),
                step if step == *to && event.frozen_groups().contains(group) => {
                    event.unfreeze(group)
                }
                _ => {}
            },
            (On::BatchEnd, Some(classes), _) => self.count(event, "train", classes)?,
            (On::ValidationBatch, Some(classes), _) => self.count(event, "val", classes)?,
            (On::ValidationEnd, Some(_), _) => {
                let sums = json!({"train": event.sum("train"), "val": event.sum("val")});
                files::replace("confusion.json", sums.to_string())?;
            }
            (On::CheckpointSaved, ..) if self.copy_checkpoints => {
                let name = event.checkpoint().context("no checkpoint")?;
                ensure!(
                    event.read_checkpoint(&name, "../../run.toml", 0, 9).is_err(),
                    "read outside"
                );
                for (file, size) in event.checkpoint_files(&name)? {
                    let halves = [0, size / 2].map(|at| {
                        event.read_checkpoint(
                            &name,
                            &file,
                            at,
                            if at == 0 { size / 2 } else { u64::MAX },
                        )
                    });
                    let halves = halves.into_iter().collect::<Result<Vec<_>>>()?;
                    files::replace(&format!("{name}/{file}"), halves.concat())?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

export_hook!(Steering);
