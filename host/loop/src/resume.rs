//! Gathers the parts' states for a checkpoint, and hands them back on resume.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use roundpen_core::config::{TrainingConfig, differences};
use roundpen_core::data::Sources;
use roundpen_core::engine::{Engine, Selection};
use roundpen_core::plugin::{Details, EventKind, Requests};
use roundpen_core::storage::Bytes;
use roundpen_core::tracking;

use crate::batches::Position;
use crate::cadence::RunLength;
use crate::checkpoint::{self, Checkpoint, LoopState, PluginStates, RankState, Saved, has_any};
use crate::model_changes::ModelChanges;
use crate::peers::all_gather_json;
use crate::session::Session;

/// Refuses a checkpoint that the run could not go on from, naming the key and both values.
pub fn check_resume(
    checkpoint: &Checkpoint,
    config: &TrainingConfig,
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
    let is_in_epoch = saved.state.position != Position::Start || saved.state.splits > 0;

    let changes = differences(&saved.settings, &config.comparable);
    for (key, old, new) in &changes {
        let parts: Vec<&str> = key.split('.').collect();
        match parts[..] {
            ["model", "mlp", "hidden"]
            | ["optimizer", _, "kind"]
            | ["optimizer", _, "group", _, "kind"] => {
                return refuse(key, old, new, afresh);
            }
            ["seed"] | ["data", "shuffle"] if is_in_epoch => {
                return refuse(key, old, new, in_epoch);
            }
            ["trainer", "truncated_bptt_steps"] | ["data", "batch_size"]
                if saved.state.splits > 0 =>
            {
                return refuse(
                    key,
                    old,
                    new,
                    "the checkpoint is in the middle of a batch; change it back",
                );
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
    if let Some((key, old, new)) = ModelChanges::since(&saved.model, engine)?.incompatibility {
        return refuse(&format!("the model's {key}"), &old, &new, afresh);
    }
    if let (Some(old), Some(new)) =
        (saved.training_rows, sources.train.as_ref().and_then(|set| set.rows()))
        && is_in_epoch
        && old != new
    {
        return refuse("the number of rows in data.train", &old, &new, in_epoch);
    }
    check_same_run(checkpoint, &config.out)?;
    check_starting_weights(checkpoint, config, engine)
}

/// A checkpoint leaves out the frozen tensors that had the model file's values. If `model.weights`
/// now gives them others, nothing would put them back.
fn check_starting_weights(
    checkpoint: &Checkpoint,
    config: &TrainingConfig,
    engine: &dyn Engine,
) -> Result<()> {
    let Some(file) = &config.starting_weights else { return Ok(()) };
    let needed = engine.weights(Selection::Replaced).names();
    if let Some(name) = needed.iter().find(|name| !checkpoint.has_weight(name)) {
        bail!(
            "cannot resume from {}: the run took the frozen tensor {name} from model.file, but \
             model.weights, {}, now changes it; use the weights that the run started with",
            checkpoint.path.display(),
            file.display()
        );
    }
    Ok(())
}

fn check_same_run(checkpoint: &Checkpoint, out: &Path) -> Result<()> {
    // A new run that failed before its own first checkpoint starts from the other's again.
    ensure!(
        !has_any(out)
            || checkpoint::contains(out, checkpoint)
            || tracking::run_id(out)?.is_none_or(|id| id == checkpoint.saved.run_id),
        "{} belongs to another run than the one in {}; go on from it in a new folder, with --out",
        checkpoint.path.display(),
        out.display()
    );
    Ok(())
}

impl Session<'_> {
    /// Collective, between steps: saves a checkpoint, unless there is no run folder.
    pub(crate) fn save_checkpoint(&mut self, run_continues: bool) -> Result<()> {
        self.synchronize()?;
        (self.checkpointer.is_due, self.checkpointer.has_unsaved_work) = (false, false);
        if !self.checkpointer.is_enabled() {
            return Ok(());
        }
        let saved = self.gather_state()?;
        self.write_checkpoint(saved, run_continues)
    }

    /// Collective, between steps: all of a checkpoint but the engine's state.
    pub(crate) fn gather_state(&mut self) -> Result<Saved> {
        let (step, _span) = (self.progress.step, self.profiler.span("checkpoint"));
        self.log.journal.set_position(step, self.progress.epoch);
        self.peers.ranks.note_place("saving a checkpoint", step);
        let own = RankState {
            journal: self.log.journal.mark(),
            hooks: PluginStates(self.hooks.save(step)?),
            addends: self.hooks.addends(),
            data: Bytes(self.data.save()?),
        };
        let ranks = all_gather_json(&*self.peers.ranks, &own)?;
        let (schedule, schedulers) = self.schedulers.save(step)?;
        Ok(Saved {
            run_id: self.trackers().run().id.clone(),
            settings: self.config.comparable.clone(),
            model: self.engine.identity(),
            rows_per_update: self.config.rows_per_update(),
            training_rows: self.data.samples(),
            state: LoopState {
                progress: self.progress,
                in_epoch: self.data.in_epoch,
                position: self.data.position,
                splits: self.data.splits.used,
                frozen_groups: self.frozen.wanted.clone(),
                non_finite_updates: self.results.non_finite_updates,
                validated_after: self.evaluator.validated_after,
                schedule,
                stop: self.stop.save(),
                log: self.log.state.clone(),
                pins: self.checkpointer.pins.clone(),
                pending_validation: None,
                unused_names: Vec::new(),
            },
            engine: serde_json::Value::Null,
            schedulers: PluginStates(schedulers),
            ranks,
        })
    }

    /// Collective: saves `saved` with the engine's state, and tells the trackers and the hooks.
    pub(crate) fn write_checkpoint(&mut self, mut saved: Saved, run_continues: bool) -> Result<()> {
        let span = self.profiler.span("checkpoint");
        let name = checkpoint::name_at(saved.state.progress.step, 0);
        self.send_values_to_model()?;
        let mut state = self.engine.state()?;
        if saved.engine.is_null() {
            saved.engine = state.extra.take();
        }
        self.checkpointer.save(
            name.clone(),
            state,
            Some(saved),
            &self.log.journal,
            run_continues,
        )?;
        drop(span);
        self.publish_checkpoint(&name)?;
        let details = Details { checkpoint: Some(name.as_str()), ..Details::default() };
        self.emit(EventKind::CheckpointSaved, details)
    }

    /// Collective: copies pinned checkpoints into the run folder, if the run resumes from another one.
    /// Gives the names of those that are gone, with spaces between them.
    pub(crate) fn copy_pinned_checkpoints(&mut self) -> Result<Option<String>> {
        let Some(start) = &self.checkpointer.resume_from else { return Ok(None) };
        let out = self.checkpointer.main_folder()?;
        let missing = out.map(|out| checkpoint::copy_pinned(out, start)).transpose()?;
        let missing = self.peers.ranks.broadcast(missing.unwrap_or_default().join(" ").into())?;
        let missing = Some(String::from_utf8(missing)?).filter(|names| !names.is_empty());
        if let Some(names) = &missing {
            tracing::warn!("these checkpoints, which a hook had asked to keep, are gone: {names}");
        }
        Ok(missing)
    }

    /// Starts hooks and schedulers. If the run resumes, restores the checkpoint and gives its name.
    pub(crate) fn start_plugins(&mut self) -> Result<Option<String>> {
        let fields = self.data.source.as_ref().and_then(|source| source.fields());
        let length = RunLength::of_run(self.config, self.data.samples(), fields);
        self.hooks.start(self.log.trackers())?;
        self.schedulers.start(self.config, length)?;
        let checkpoint = self.checkpointer.resume_from.take();
        let name = checkpoint.map(|checkpoint| self.resume(&checkpoint)).transpose()?;
        if let Some(model) = self.engine.manual_optimization() {
            model.set_groups(self.schedulers.groups())?;
        }
        if let Some(watcher) = &mut self.log.watcher {
            watcher.start(self.progress.step, length.updates);
        }
        Ok(name)
    }

    fn resume(&mut self, checkpoint: &Checkpoint) -> Result<String> {
        let (Checkpoint { path, saved, .. }, step) = (checkpoint, checkpoint.step());
        let (ranks, state) = (&*self.peers.ranks, &saved.state);
        tracing::info!("resuming from {} at step {step}", path.display());
        ranks.note_place("resuming", step);
        self.engine.restore(checkpoint.engine_state(ranks))?;

        let changes = differences(&saved.settings, &self.config.comparable);
        for (key, old, new) in &changes {
            tracing::info!("changed since the checkpoint: {key} was {old} and is now {new}");
        }
        ModelChanges::since(&saved.model, &*self.engine)?.log();
        if saved.ranks.len() != ranks.count() {
            let (old, new) = (saved.ranks.len(), ranks.count());
            tracing::info!(
                "changed since the checkpoint: ranks were {old} and are now {new}, so rounding and dropout differ"
            );
        }
        let has_changed = |prefix: &str| changes.iter().any(|(key, ..)| key.starts_with(prefix));

        (self.progress, self.data.in_epoch, self.data.position) =
            (state.progress, state.in_epoch, state.position);
        self.data.splits.used = state.splits;
        // Without a hook that could unfreeze them, groups would stay frozen for no visible reason.
        if self.hooks.may_ask_for(Requests::FREEZE) {
            let names = self.schedulers.groups().iter().map(|group| group.name.clone());
            self.frozen.wanted = names.filter(|name| state.frozen_groups.contains(name)).collect();
        }
        self.results.non_finite_updates = state.non_finite_updates;
        self.evaluator.validated_after = state.validated_after;
        self.log.state = state.log.clone();
        self.checkpointer.pins = state.pins.clone();
        self.stop.restore(&state.stop, has_changed("hook.") || has_changed("trainer.max_"));
        let schedulers = (&state.schedule, &saved.schedulers.0);
        let have_changed = has_changed("scheduler.")
            || has_changed("trainer.max_") && self.schedulers.form_a_repeatable_chain();
        self.schedulers.restore(schedulers, have_changed, &self.progress)?;
        // A stream's state fits only the rank that saved it.
        if let (Some(source), true) = (&mut self.data.source, saved.ranks.len() == ranks.count()) {
            source.restore(&saved.ranks[ranks.rank()].data.0)?;
        }
        // A rank that is new takes the main rank's state.
        if let Some(own) = saved.ranks.get(ranks.rank()).or(saved.ranks.first()) {
            self.hooks.restore(&own.hooks.0, step)?;
        }
        // What the ranks had added counts once, however many there are now.
        for own in saved.ranks.iter().skip(ranks.rank()).step_by(ranks.count()) {
            self.hooks.restore_addends(&own.addends)?;
        }
        Ok(path.file_name().unwrap_or_default().to_string_lossy().into())
    }
}
