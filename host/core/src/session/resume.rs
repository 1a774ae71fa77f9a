//! Starts the plugins, and takes up a checkpoint if there is one.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::cadence::{self, Length};
use super::{Session, State};
use crate::checkpoint::{Checkpoint, Saved, has_any};
use crate::config::{Flat, RunConfig, differences};
use crate::data::{Position, Sources};
use crate::engine::Engine;
use crate::plugin::{Details, EventKind};
use crate::tracking;

/// Refuses a checkpoint that the run could not go on from, naming the key and both values.
pub fn check_resume(
    checkpoint: &Checkpoint,
    config: &RunConfig,
    engine: &dyn Engine,
    sources: &Sources,
) -> Result<()> {
    let saved = &checkpoint.saved;
    let refuse = |key: &str, old: &dyn ToString, new: &dyn ToString, fix: &str| {
        let (path, old, new) = (checkpoint.path.display(), old.to_string(), new.to_string());
        bail!("cannot resume from {path}: {key} was {old} and is now {new}; {fix}")
    };
    let afresh = "change it back, or start a new run with model.weights set to the checkpoint's model.safetensors";
    let in_epoch =
        "in the middle of an epoch that would repeat some rows and miss others; change it back";
    let is_in_epoch = saved.state.position != Position::Start;

    let settings = config.comparable()?;
    let changes = differences(&saved.settings, &settings);
    for (key, old, new) in &changes {
        let parts: Vec<&str> = key.split('.').collect();
        match parts[..] {
            ["model", "mlp", "hidden"] | ["optimizer", _, "kind"] => {
                return refuse(key, old, new, afresh);
            }
            ["seed"] | ["data", "shuffle"] if is_in_epoch => {
                return refuse(key, old, new, in_epoch);
            }
            _ => {}
        }
    }
    if saved.rows_per_update != config.rows_per_update() {
        let causes = changes.iter().filter(|(key, ..)| {
            ["data.batch_size", "trainer.accumulate_grad_batches"].contains(key)
        });
        let causes: Vec<_> =
            causes.map(|(key, old, new)| format!("{key} was {old} and is now {new}")).collect();
        let fix = format!(
            "{}. Keep data.batch_size times trainer.accumulate_grad_batches as it was",
            causes.join(", ")
        );
        return refuse(
            "the number of rows in an update",
            &saved.rows_per_update,
            &config.rows_per_update(),
            &fix,
        );
    }
    if let Some((key, old, new)) = differences(&saved.model, &engine.identity()).first() {
        return refuse(&format!("the model's {key}"), old, new, afresh);
    }
    if let (Some(old), Some(new)) =
        (saved.training_rows, sources.train.as_ref().and_then(|set| set.rows()))
        && is_in_epoch
        && old != new
    {
        return refuse("the number of rows in data.train", &old, &new, in_epoch);
    }
    check_same_run(checkpoint, &config.out)
}

fn check_same_run(checkpoint: &Checkpoint, out: &Path) -> Result<()> {
    // A new run that failed before its own first checkpoint starts from the other's again.
    ensure!(
        !has_any(out) || tracking::run_id(out)?.is_none_or(|id| id == checkpoint.saved.run_id),
        "{} belongs to another run than the one in {}; go on from it in a new folder, with --out",
        checkpoint.path.display(),
        out.display()
    );
    Ok(())
}

impl Session<'_> {
    pub(super) fn start_hooks(&mut self) -> Result<()> {
        let (place, trackers) = (self.place(), &self.trackers);
        for slot in &mut self.hooks {
            slot.call(place, |hook| hook.start(trackers.run(), trackers))?;
        }
        Ok(())
    }

    /// Readies hooks and schedulers for training, and says whether the run resumes.
    pub(super) fn start_plugins(&mut self) -> Result<bool> {
        let rows = self.sources.train.as_ref().and_then(|set| set.rows());
        let batches = rows.map(|rows| cadence::training_cut(self.config).batches(rows));
        let length = Length::of(&self.config.trainer, batches);
        self.start_hooks()?;
        self.start_schedulers(length)?;
        let checkpoint = self.checkpoint.take();
        let resumes = checkpoint.is_some();
        checkpoint.map_or(Ok(()), |checkpoint| self.resume(checkpoint))?;
        if let Some(watcher) = &mut self.report.watcher {
            watcher.start(self.state.progress.step, length.updates);
        }
        Ok(resumes)
    }

    fn resume(&mut self, mut checkpoint: Checkpoint) -> Result<()> {
        tracing::info!("resuming from {} at step {}", checkpoint.path.display(), checkpoint.step());
        self.engine.restore(checkpoint.take_snapshot()?)?;
        let saved = &checkpoint.saved;
        let settings = self.config.comparable()?;
        let changes = differences(&saved.settings, &settings);
        for (key, old, new) in &changes {
            tracing::info!("changed since the checkpoint: {key} was {old} and is now {new}");
        }
        if saved.ranks.len() != self.ranks.count() {
            let (old, new) = (saved.ranks.len(), self.ranks.count());
            tracing::info!(
                "changed since the checkpoint: ranks were {old} and are now {new}, so rounding and dropout differ"
            );
        }

        let fresh = std::mem::replace(&mut self.state, saved.state.clone());
        self.report.earlier_seconds = self.state.seconds;
        let limit = self.config.trainer.max_time;
        self.state.out_of_time =
            limit.is_some_and(|limit| self.state.seconds >= limit.0.as_secs_f64());
        if changes
            .iter()
            .any(|(key, ..)| key.starts_with("hook.") || key.starts_with("trainer.max_"))
        {
            self.state.stop_requested = false;
        } else if self.state.stop_requested {
            tracing::info!(
                "a hook has asked this run to stop; to go on, change the hook or a trainer.max_ limit"
            );
        }
        self.note_place("resuming");
        self.restore_schedulers(saved, &settings, fresh)?;
        self.restore_hooks(saved)?;
        let name = checkpoint.path.file_name().unwrap_or_default().to_string_lossy();
        self.emit(
            EventKind::CheckpointLoaded,
            Details { checkpoint: Some(&name), ..Details::default() },
        )
    }

    /// Rates go on as saved. If the run file's rates or schedulers have changed, they are worked out
    /// anew, so that a change is never ignored.
    fn restore_schedulers(&mut self, saved: &Saved, settings: &Flat, fresh: State) -> Result<()> {
        let unchanged = saved.state.initial_groups == fresh.initial_groups
            && !differences(&saved.settings, settings)
                .iter()
                .any(|(key, ..)| key.starts_with("scheduler."));
        if !unchanged {
            tracing::info!("rates follow the new settings, as if they had held from the start");
            (self.state.initial_groups, self.state.groups) = (fresh.initial_groups, fresh.groups);
        }
        for position in 0..self.schedulers.len() {
            match saved.schedulers.get(&self.schedulers[position].name).filter(|_| unchanged) {
                Some(state) => self.call_scheduler(position, |scheduler, groups| {
                    scheduler.restore(&state.0, groups)
                })?,
                None => self.catch_up(position)?,
            }
        }
        Ok(())
    }

    /// A rank that is new takes the main rank's state.
    fn restore_hooks(&mut self, saved: &Saved) -> Result<()> {
        let place = self.place();
        let own = saved.ranks.get(self.ranks.rank()).or(saved.ranks.first());
        for slot in &mut self.hooks {
            if let Some(state) = own.and_then(|own| own.hooks.get(&slot.name)) {
                slot.call(place, |hook| hook.restore(&state.0))?;
            }
        }
        Ok(())
    }
}
