//! Writes checkpoints off the training thread, one at a time.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};

use super::{Saved, format, shelf};
use crate::array::NamedArrays;

/// A copy of what is to be saved.
pub(crate) struct Job {
    pub name: String,
    pub weights: NamedArrays,
    /// The optimizer's tensors and all else; without them the folder holds the weights alone.
    pub rest: Option<(NamedArrays, Saved)>,
    /// Flushes the journal, which must reach the disk before the checkpoint that points into it.
    pub sync_journal: Box<dyn Fn() -> Result<()> + Send>,
}

pub(crate) struct Writer {
    out: PathBuf,
    keep: usize,
    running: Option<JoinHandle<Result<()>>>,
}

impl Writer {
    /// A negative `keep` keeps all.
    pub fn new(out: PathBuf, keep: i64) -> Self {
        Self { out, keep: usize::try_from(keep).unwrap_or(usize::MAX), running: None }
    }

    /// Starts writing, once the job before is done.
    pub fn start(&mut self, job: Job) -> Result<()> {
        self.wait()?;
        let (out, keep) = (self.out.clone(), self.keep);
        let write = move || {
            (job.sync_journal)()?;
            shelf::place(&out, &job.name, |draft| {
                format::write(draft, &job.weights, job.rest.as_ref())
            })?;
            // Only what this checkpoint no longer needs may go: a resume believes its list.
            job.rest.map_or(Ok(()), |(_, saved)| shelf::prune(&out, keep, &saved.state.spared()))
        };
        self.running = Some(std::thread::Builder::new().name("checkpoint".into()).spawn(write)?);
        Ok(())
    }

    /// Reports a write that has failed, without waiting for one that runs.
    pub fn check(&mut self) -> Result<()> {
        if self.running.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()
        } else {
            Ok(())
        }
    }

    /// Waits until all is on disk.
    pub fn wait(&mut self) -> Result<()> {
        let joined = self.running.take().map_or(Ok(Ok(())), JoinHandle::join);
        joined.map_err(|_| anyhow!("the thread that writes checkpoints has crashed"))?
    }

    /// Removes what is neither among the newest nor `spared`.
    pub fn prune(&mut self, spared: &BTreeSet<String>) -> Result<()> {
        self.wait()?;
        shelf::prune(&self.out, self.keep, spared)
    }
}
