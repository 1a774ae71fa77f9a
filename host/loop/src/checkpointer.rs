//! When checkpoints are due, which ones stay, and the thread that writes them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use roundpen_core::engine::EngineState;
use roundpen_core::folder::FolderGuard;
use roundpen_core::ranks::Ranks;
use roundpen_core::storage;
use roundpen_core::tracking::Tracking;
use roundpen_core::weights::{self, InMemory, TensorSource};

use crate::checkpoint::{self, Checkpoint, Saved};
use crate::config::CheckpointConfig;
use crate::final_weights;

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
    ranks: Arc<dyn Ranks>,
    /// Whether each rank writes its own shards.
    is_sharded: bool,
    pub config: CheckpointConfig,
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
        (ranks, is_sharded): (Arc<dyn Ranks>, bool),
        config: &CheckpointConfig,
        resume_from: Option<Checkpoint>,
    ) -> Self {
        Self {
            guard: out.as_deref().map(FolderGuard::new).unwrap_or_default(),
            checked: Instant::now(),
            out,
            ranks,
            is_sharded,
            config: config.clone(),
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
        Ok(self.out.as_deref().filter(|_| self.ranks.rank() == 0))
    }

    pub fn after_step(&mut self, step: u64) {
        self.is_due |= self.config.every_n_steps.is_some_and(|n| step.is_multiple_of(n));
    }

    pub fn after_epoch(&mut self) {
        self.has_unsaved_work = true;
        self.is_due |= self.config.every_n_steps.is_none();
    }

    pub fn pinned(&self) -> BTreeSet<String> {
        self.pins.values().flatten().cloned().collect()
    }

    fn keep(&self) -> usize {
        usize::try_from(self.config.keep).unwrap_or(usize::MAX)
    }

    /// Collective: refuses ranks that could not write their shards into the main rank's folder.
    pub fn check_shared_folder(&self, run_id: &str) -> Result<()> {
        if !(self.is_sharded && self.is_enabled()) {
            return Ok(());
        }
        let name = format!("{}{run_id}", storage::TEMPORARY_PREFIX);
        let own = self.main_folder()?.map(|out| out.join(name));
        own.iter().try_for_each(|probe| storage::replace(probe, b""))?;
        let probe = checkpoint::main_ranks_path(own.as_deref(), &*self.ranks)?;
        let seen = self.ranks.all_gather(&[probe.exists().into()])?;
        own.iter().try_for_each(fs::remove_file)?;
        let without_access = seen.iter().position(|flag| flag[..] == [0]);
        ensure!(
            without_access.is_none(),
            "with trainer.strategy = \"fsdp\" each rank writes into rank 0's run folder, which rank {} \
             cannot see; put it on a file system that all nodes share",
            without_access.unwrap_or_default()
        );
        Ok(())
    }

    /// Collective: saves a checkpoint; without `saved`, only weights from the middle of a step. If
    /// `run_continues` and it is not sharded, the tensors are copied and another thread writes them.
    /// Otherwise they go to the disk one by one, which takes no memory.
    pub fn save(
        &mut self,
        name: String,
        state: EngineState<'_>,
        saved: Option<Saved>,
        journal: &Tracking,
        run_continues: bool,
    ) -> Result<()> {
        // Waiting first keeps one copy of the weights in memory, not two.
        self.wait()?;
        let (out, guard) = (self.main_folder()?.map(Path::to_owned), self.guard.clone());
        // The journal must reach the disk before the checkpoint that points into it.
        let sync_journal = journal.syncer();
        // Delete only checkpoints that this one does not list as pinned. A resumed run assumes that all
        // listed ones exist.
        let kept = saved.as_ref().map(|_| (self.keep(), self.pinned()));
        let prune = move |out: &Path| {
            kept.map_or(Ok(()), |(keep, pinned)| checkpoint::prune(out, keep, &pinned))
        };
        if self.is_sharded && self.is_enabled() {
            sync_journal()?;
            let (location, ranks) = ((out.as_deref(), name.as_str()), &*self.ranks);
            checkpoint::write_sharded(location, &state, saved.as_ref(), (&guard, ranks))?;
            return out.as_deref().map_or(Ok(()), prune);
        }
        let Some(out) = out else {
            // Reading sharded optimizer state is a collective, so the other ranks must read it too.
            let read = |own: &dyn TensorSource| weights::write(own, &mut std::io::sink());
            return state.optimizer.as_deref().map_or(Ok(()), read);
        };
        let write = move |state: &EngineState<'_>| {
            sync_journal()?;
            checkpoint::write((&out, &name), state, saved.as_ref(), &guard)?;
            prune(&out)
        };
        if !run_continues {
            return write(&state);
        }
        let copy =
            |set: Option<Box<dyn TensorSource + '_>>| set.map(|own| own.read_all()).transpose();
        let (weights, averaged) = (state.weights.read_all()?, copy(state.averaged)?);
        let optimizer = copy(state.optimizer)?;
        self.in_background(move || {
            let boxed = |set: InMemory| Box::new(set) as Box<dyn TensorSource>;
            let (averaged, optimizer) = (averaged.map(boxed), optimizer.map(boxed));
            write(&EngineState { averaged, optimizer, ..EngineState::of_weights(boxed(weights)) })
        })
    }

    /// Removes the checkpoints that are neither among the newest, nor pinned now, nor
    /// `pinned_by_last_checkpoint`.
    pub fn prune_at_end(&mut self, pinned_by_last_checkpoint: &BTreeSet<String>) -> Result<()> {
        self.wait()?;
        let pinned = &self.pinned() | pinned_by_last_checkpoint;
        self.main_folder()?.map_or(Ok(()), |out| checkpoint::prune(out, self.keep(), &pinned))
    }

    /// Collective: writes `STEM.safetensors`, or several files for a large sharded model. On the main
    /// rank it gives their names.
    pub fn save_final(&self, stem: &str, weights: &dyn TensorSource) -> Result<Vec<String>> {
        let out = self.main_folder()?;
        if self.is_sharded && self.is_enabled() {
            let largest = self.config.max_shard_size.map_or(5_000_000_000, |size| size.0);
            return final_weights::save_sharded(out, stem, weights, largest, &*self.ranks);
        }
        out.map_or(Ok(Vec::new()), |out| final_weights::save(out, stem, weights, u64::MAX))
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
