//! When checkpoints are due, which ones stay, and the thread that writes them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use roundpen_core::engine::EngineState;
use roundpen_core::folder::{self, FINAL_WEIGHTS, FolderGuard};
use roundpen_core::storage;
use roundpen_core::tracking::Tracking;
use roundpen_core::weights::{self, TensorSource};

use crate::checkpoint::{self, Checkpoint, Saved};
use crate::config::CheckpointConfig;

/// How soon a run that writes nothing notices that its folder is gone.
const FOLDER_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// The checkpoints that each hook has pinned, by the hook's name. `checkpoint.keep` removes none of them.
pub(crate) type Pins = BTreeMap<String, Vec<String>>;

pub(crate) struct Checkpointer {
    /// This node's run folder. Without one, nothing is saved.
    out: Option<PathBuf>,
    pub guard: FolderGuard,
    /// When [`Self::check`] last looked at the folder.
    checked: Instant,
    is_main: bool,
    every_n_steps: Option<u64>,
    keep: usize,
    pub pins: Pins,
    /// Whether one is to be saved at the next boundary between steps.
    pub is_due: bool,
    /// Whether anything has happened since the last one.
    pub has_unsaved_work: bool,
    /// The one that the run is yet to resume from.
    pub resume_from: Option<Checkpoint>,
    writer: Option<JoinHandle<Result<()>>>,
}

impl Checkpointer {
    pub fn new(
        out: Option<PathBuf>,
        is_main: bool,
        config: &CheckpointConfig,
        resume_from: Option<Checkpoint>,
    ) -> Self {
        Self {
            guard: out.as_deref().map(FolderGuard::new).unwrap_or_default(),
            checked: Instant::now(),
            out,
            is_main,
            every_n_steps: config.every_n_steps,
            keep: usize::try_from(config.keep).unwrap_or(usize::MAX),
            pins: Pins::new(),
            is_due: false,
            has_unsaved_work: true,
            resume_from,
            writer: None,
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.out.is_some()
    }

    /// The run folder, on the rank that writes its checkpoints, weights and summary. It is an error if
    /// the folder is no longer this run's.
    pub fn main_folder(&self) -> Result<Option<&Path>> {
        self.guard.check()?;
        Ok(self.out.as_deref().filter(|_| self.is_main))
    }

    pub fn after_step(&mut self, step: u64) {
        self.is_due |= self.every_n_steps.is_some_and(|n| step.is_multiple_of(n));
    }

    pub fn after_epoch(&mut self) {
        self.has_unsaved_work = true;
        self.is_due |= self.every_n_steps.is_none();
    }

    pub fn pinned(&self) -> BTreeSet<String> {
        self.pins.values().flatten().cloned().collect()
    }

    /// Collective: saves a checkpoint. If the run `goes_on`, the tensors are copied and another thread
    /// writes them. Otherwise they go to the disk one by one, which takes no memory.
    pub fn save(
        &mut self,
        name: String,
        state: EngineState<'_>,
        mut saved: Saved,
        journal: &Tracking,
        goes_on: bool,
    ) -> Result<()> {
        let EngineState { weights, optimizer, extra } = state;
        let optimizer = optimizer.unwrap_or_else(|| Box::new(weights::InMemory::new()));
        let Some(out) = self.main_folder()?.map(Path::to_owned) else {
            // Sharded tensors reach the main rank only while the others read them too.
            return weights::write(&*optimizer, &mut std::io::sink());
        };
        // Waiting first keeps one copy of the weights in memory, not two.
        self.wait()?;
        if saved.engine.is_null() {
            saved.engine = extra;
        }
        let guard = self.guard.clone();
        let (sync_journal, keep, pinned) = (journal.syncer(), self.keep, self.pinned());
        let write = move |weights: &dyn TensorSource, optimizer: &dyn TensorSource| {
            // The journal must reach the disk before the checkpoint that points into it.
            sync_journal()?;
            checkpoint::write(&out, &name, weights, Some((optimizer, &saved)), &guard)?;
            // Delete only checkpoints that this one does not list as pinned. A resumed run assumes that
            // all listed ones exist.
            checkpoint::prune(&out, keep, &pinned)
        };
        if !goes_on {
            return write(&*weights, &*optimizer);
        }
        let (weights, optimizer) = (weights.read_all()?, optimizer.read_all()?);
        self.in_background(move || write(&weights, &optimizer))
    }

    /// Saves weights from the middle of a step, where there is nothing to resume from.
    pub fn save_weights(
        &mut self,
        name: String,
        weights: &dyn TensorSource,
        journal: &Tracking,
    ) -> Result<()> {
        let Some(out) = self.main_folder()?.map(Path::to_owned) else { return Ok(()) };
        self.wait()?;
        let (weights, sync_journal) = (weights.read_all()?, journal.syncer());
        let guard = self.guard.clone();
        self.in_background(move || {
            sync_journal().and_then(|()| checkpoint::write(&out, &name, &weights, None, &guard))
        })
    }

    /// Writes `model.safetensors`, and removes the checkpoints that are neither among the newest, nor
    /// pinned now, nor `pinned_by_last_checkpoint`.
    pub fn save_final(
        &mut self,
        weights: &dyn TensorSource,
        pinned_by_last_checkpoint: &BTreeSet<String>,
    ) -> Result<()> {
        self.wait()?;
        let Some(out) = self.main_folder()? else { return Ok(()) };
        checkpoint::prune(out, self.keep, &(&self.pinned() | pinned_by_last_checkpoint))?;
        let draft = out.join(format!("{}{FINAL_WEIGHTS}", storage::TEMPORARY_PREFIX));
        weights::save(weights, &draft)?;
        let target = out.join(FINAL_WEIGHTS);
        keep_if_different(out, &target, &draft)
            .and_then(|()| Ok(fs::rename(&draft, &target)?))
            .with_context(|| format!("cannot write {}", target.display()))
    }

    /// Reports a write that has failed, without waiting for one that runs, and a folder that is gone.
    pub fn check(&mut self) -> Result<()> {
        if self.checked.elapsed() >= FOLDER_CHECK_PERIOD {
            self.checked = Instant::now();
            self.guard.check()?;
        }
        if self.writer.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }

    /// Waits until all is on disk.
    pub fn wait(&mut self) -> Result<()> {
        let joined = self.writer.take().map_or(Ok(Ok(())), JoinHandle::join);
        joined.map_err(|_| anyhow!("the thread that writes checkpoints has crashed"))?
    }

    fn in_background(&mut self, write: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.writer = Some(std::thread::Builder::new().name("checkpoint".into()).spawn(write)?);
        Ok(())
    }
}

/// Moves the final weights of an earlier attempt out of the way, unless the `new` ones equal them.
fn keep_if_different(out: &Path, old: &Path, new: &Path) -> Result<()> {
    let hash = |path| File::open(path).and_then(storage::sha256_of).ok();
    if old.exists() && hash(old) != hash(new) {
        let kept = folder::earlier_path(out, FINAL_WEIGHTS)?;
        fs::rename(old, &kept)?;
        tracing::info!("the earlier {FINAL_WEIGHTS} is now {}", kept.display());
    }
    Ok(())
}
