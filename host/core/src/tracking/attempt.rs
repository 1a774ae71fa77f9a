//! One attempt at a run as its trackers see it: the journal and the feeds, from opening to finish.

use std::cell::Cell;
use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::feeds::{Delivery, Feeds, saved_position};
use super::handle::{Sink, TrackerHandle};
use super::journal::Journal;
use super::reader::{Reader, journal_path};
use super::record::{Body, Mark};
use super::tracker::TrackerEntry;
use crate::run::{RunInfo, Status};
use crate::{folder, storage};

/// One rank's journal and trackers. Off the main rank there are none, unless a tracker has
/// `all_ranks`.
pub struct Tracking {
    handle: TrackerHandle,
    active: Option<(Arc<Journal>, Feeds)>,
    /// Where the run is, for a rank without a journal.
    position: Cell<Mark>,
}

impl Tracking {
    /// Starts this rank's journal and trackers; every rank calls it with all `entries`.
    ///
    /// A journal that is there is cut at `from`, this rank's mark in the checkpoint: the later
    /// records move to a side file, and a `rewind` record follows. [`Mark::default`] keeps the
    /// start record alone.
    pub fn open(
        out: &Path,
        run: &RunInfo,
        mut entries: Vec<TrackerEntry>,
        from: Mark,
    ) -> Result<Self> {
        let runs_here = |entry: &TrackerEntry| entry.runs_on(run.rank);
        let names = entries.iter().map(|entry| (entry.name.clone(), runs_here(entry))).collect();
        entries.retain(runs_here);
        let mut active = None;
        if run.rank == 0 || !entries.is_empty() {
            let positions = entries.iter().map(|entry| saved_position(out, &entry.name, run.rank));
            let seen = positions.map(|position| position.newest_seq()).max();
            let on_loss = |steps: &[_]| back_up_before_loss(out, run.rank, &entries, steps);
            let journal = Arc::new(Journal::open(out, run, from, seen.unwrap_or(0), on_loss)?);
            active = Some((journal, Feeds::start(out, run, entries)?));
        }
        let sink = active.as_ref().map(|(journal, _)| Arc::clone(journal) as Arc<dyn Sink>);
        let handle = TrackerHandle::new(run.clone(), names, sink);
        Ok(Self { handle, active, position: Cell::new(from.by_step()) })
    }

    /// Tracking that knows the trackers' `names` and writes nothing.
    pub fn detached(run: &RunInfo, names: Vec<String>) -> Self {
        let names = names.into_iter().map(|name| (name, false)).collect();
        let handle = TrackerHandle::new(run.clone(), names, None);
        Self { handle, active: None, position: Cell::new(Mark::default().by_step()) }
    }

    /// The handle through which records are logged.
    pub fn handle(&self) -> TrackerHandle {
        self.handle.clone()
    }

    /// Sets the step and epoch of the records that follow.
    pub fn set_position(&self, step: u64, epoch: u64) {
        match &self.active {
            Some((journal, _)) => journal.set_position(step, epoch),
            None => self.position.set(Mark { seq: 0, step, epoch }.by_step()),
        }
    }

    /// This rank's journal, if it has one. The feeds follow it even if it is cut and opened again.
    pub(super) fn journal(&mut self) -> Option<&mut Arc<Journal>> {
        self.active.as_mut().map(|(journal, _)| journal)
    }

    /// The end of this rank's journal, for a checkpoint.
    pub fn mark(&self) -> Mark {
        self.active.as_ref().map_or(self.position.get(), |(journal, _)| journal.mark())
    }

    /// A function that waits until the journal is on the disk, for the thread that saves checkpoints.
    pub fn syncer(&self) -> Box<dyn Fn() -> Result<()> + Send> {
        let journal = self.active.as_ref().map(|(journal, _)| Arc::clone(journal));
        Box::new(move || journal.as_ref().map_or(Ok(()), |journal| journal.sync()))
    }

    /// Appends the `finish` record and gives the trackers `wait` at most to take what is left.
    /// Warns of each that did not.
    pub fn finish(self, status: Status, wait: Duration) -> Result<Vec<Delivery>> {
        let Some((journal, feeds)) = self.active else { return Ok(Vec::new()) };
        // On a full disk, trackers still get what the journal has.
        let written = journal.append(Body::Finish { status }, None).and_then(|()| journal.sync());
        let deliveries = feeds.finish_within(wait);
        written.and(deliveries)
    }
}

/// Warns that the journal lacks records of these `steps`. Trackers that write their files anew from
/// the journal would drop them, so those files are copied first, as is the damaged journal.
fn back_up_before_loss(
    out: &Path,
    rank: usize,
    trackers: &[TrackerEntry],
    steps: &[RangeInclusive<u64>],
) -> Result<()> {
    let journal = journal_path(out, rank);
    let name = if rank == 0 { "history".into() } else { format!("history-rank-{rank}") };
    let copies = folder::earlier_path(out, &name)?;
    let copy = || {
        fs::create_dir(&copies)?;
        fs::copy(&journal, journal_path(&copies, rank))?;
        trackers.iter().try_for_each(|TrackerEntry { name, .. }| {
            let (original, copy) = (folder::plugin_folder(out, name, rank), copies.join(name));
            if original.is_dir() { storage::copy_folder(&original, &copy) } else { Ok(()) }
        })
    };
    copy().with_context(|| format!("cannot copy the trackers' files to {}", copies.display()))?;
    let first = steps.first().map_or(0, |steps| *steps.start());
    let last = steps.last().map_or(0, |steps| *steps.end());
    tracing::warn!(
        audience = "all",
        "{} is damaged or cut short: it lacks records between steps {first} and {last}. Training is \
         not affected. The journal and the trackers' files, as they were, are copied to {}",
        journal.display(),
        copies.display()
    );
    Ok(())
}

/// Ends the journal of a rank that died with a `failed` record, and delivers it to that rank's
/// trackers. Returns the mark at which the rank stopped.
pub fn finish_abandoned(
    out: &Path,
    run: &RunInfo,
    mut entries: Vec<TrackerEntry>,
    wait: Duration,
) -> Result<(Mark, Vec<Delivery>)> {
    let path = journal_path(out, run.rank);
    if !path.exists() {
        return Ok((Mark::default(), Vec::new()));
    }
    let journal = Journal::reopen(out, run.rank)?;
    let failed = Body::Finish { status: Status::Failed };
    if Reader::open(&path)?.last_record()?.is_none_or(|last| last.body != failed) {
        journal.append(failed, None)?;
        journal.sync()?;
    }
    entries.retain(|entry| entry.runs_on(run.rank));
    Ok((journal.mark(), Feeds::start(out, run, entries)?.finish_within(wait)?))
}
