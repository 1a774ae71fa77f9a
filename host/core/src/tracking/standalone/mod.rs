//! Tracking for another program's training loop, behind `roundpen.track`. That loop chooses the step
//! of each record, its checkpoints hold no journal position, and we have no process group.

mod history;
mod resume;
mod run_folder;

use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use self::history::History;
use self::resume::{LogCall, Resume};
pub use self::run_folder::{RunFolder, finish_if_killed};
use super::attempt::Tracking;
use super::feeds::Feeds;
use super::handle::{At, Sink, TrackerHandle};
use super::journal::Journal;
use super::media::Media;
use super::reader::{has_ended, journal_path};
use super::record::{Body, Mark};
use super::tracker::TrackerEntry;
use crate::run::{RunInfo, Status};
use crate::tracking::summary::Summary;

/// One rank's attempt at a run, from its start to its finish.
pub struct Standalone {
    run: RunInfo,
    /// Each tracker's name, and whether it runs on this rank.
    names: Vec<(String, bool)>,
    /// A forked copy must not write: its records would repeat the `seq` of this process's.
    process: u32,
    media: Media,
    folder: Mutex<Option<RunFolder>>,
    /// `None` on a rank without a journal.
    writer: Option<Mutex<Writer>>,
}

struct Writer {
    run: RunInfo,
    path: PathBuf,
    stage: Stage,
    history: History,
    /// Present until it is known from which step the loop has resumed.
    resume: Option<Resume>,
    step: u64,
    epoch: u64,
    /// Whether the loop has named no step, so that they are counted for it.
    counts_steps: bool,
}

enum Stage {
    /// The journal is as the last attempt left it. Trackers wait, since its end may yet be cut off.
    Waiting(Vec<TrackerEntry>),
    Open(Tracking),
    Closed,
}

impl Standalone {
    /// Starts the run in a `folder` that this rank has claimed, or goes on with the one there.
    pub fn open(folder: RunFolder, run: RunInfo, trackers: Vec<TrackerEntry>) -> Result<Arc<Self>> {
        let runs_here = |entry: &TrackerEntry| entry.runs_on(run.rank);
        let names = trackers.iter().map(|entry| (entry.name.clone(), runs_here(entry))).collect();
        let here: Vec<_> = trackers.into_iter().filter(runs_here).collect();
        let writer = (run.rank == 0 || !here.is_empty()).then(|| Writer::new(&run, here));
        Ok(Arc::new(Self {
            writer: writer.transpose()?.map(Mutex::new),
            process: std::process::id(),
            media: Media::new(&run.folder),
            folder: Mutex::new(Some(folder)),
            names,
            run,
        }))
    }

    /// The handle through which records are logged.
    pub fn handle(self: &Arc<Self>) -> TrackerHandle {
        let sink = self.writer.as_ref().map(|_| Arc::clone(self) as Arc<dyn Sink>);
        TrackerHandle::new(self.run.clone(), self.names.clone(), sink)
    }

    /// Discards what was logged since the run first passed `step`.
    pub fn rewind(&self, step: u64) -> Result<()> {
        self.writer().map_or(Ok(()), |mut writer| writer.rewind(step))
    }

    /// Keeps all records of earlier attempts, whichever steps this one logs.
    pub fn keep_history(&self) {
        if let Some(resume) = self.writer().as_mut().and_then(|writer| writer.resume.as_mut()) {
            resume.keep_all();
        }
    }

    /// Waits until all that was logged is on the disk.
    pub fn sync(&self) -> Result<()> {
        let Some(writer) = self.writer() else { return Ok(()) };
        self.media.sync()?;
        match &writer.stage {
            Stage::Open(tracking) => tracking.syncer()(),
            _ => Ok(()),
        }
    }

    /// Ends the attempt, and gives the trackers `wait` at most to take what is left. Only the first
    /// call on a rank with a journal gives a summary.
    pub fn finish(&self, status: Status, wait: Duration) -> Result<Option<Summary>> {
        if self.is_forked() {
            return Ok(None);
        }
        let Some(folder) = locked(&self.folder).take() else { return Ok(None) };
        let finish = |mut writer: MutexGuard<'_, Writer>| {
            folder.check()?;
            let synced = self.media.sync();
            let summary = writer.finish(status, wait)?;
            synced.map(|()| summary)
        };
        let summary = self.writer().map(finish).transpose();
        // After an error too, so that the trackers' threads end.
        self.writer().into_iter().for_each(|mut writer| writer.stage = Stage::Closed);
        summary
    }

    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    fn writer(&self) -> Option<MutexGuard<'_, Writer>> {
        self.writer.as_ref().filter(|_| !self.is_forked()).map(locked)
    }
}

impl Drop for Standalone {
    fn drop(&mut self) {
        // The folder's lock and the trackers' threads are the parent's.
        if self.is_forked() {
            std::mem::forget((self.writer.take(), std::mem::take(&mut self.folder)));
        }
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sink for Standalone {
    fn append(&self, body: Body, tracker: Option<&str>) -> Result<()> {
        self.append_at(At::default(), body, tracker)
    }

    fn append_at(&self, at: At, body: Body, tracker: Option<&str>) -> Result<()> {
        let entry = LogCall { at, body, tracker: tracker.map(str::to_owned) };
        self.writer().map_or(Ok(()), |mut writer| writer.log(entry))
    }

    fn store(&self, file_name: &str, content: &mut dyn Read) -> Result<(String, u64)> {
        if self.is_forked() { Ok(Default::default()) } else { self.media.store(file_name, content) }
    }
}

impl Writer {
    fn new(run: &RunInfo, trackers: Vec<TrackerEntry>) -> Result<Self> {
        let mut writer = Self {
            run: run.clone(),
            path: journal_path(&run.folder, run.rank),
            stage: Stage::Waiting(trackers),
            history: History::default(),
            resume: None,
            step: 0,
            epoch: 0,
            counts_steps: true,
        };
        if writer.path.exists() {
            writer.history = History::read(&writer.path, u64::MAX)?;
            writer.resume = Some(Resume::new(writer.history.clone()));
        } else {
            writer.open_at(Mark::default())?;
        }
        Ok(writer)
    }

    fn log(&mut self, entry: LogCall) -> Result<()> {
        let Some(resume) = &mut self.resume else { return self.write(entry) };
        if let Some(kept_seq) = resume.observe(&self.path, entry.clone())? {
            return self.cut_after(kept_seq, None);
        }
        let is_decided = resume.is_past_the_end();
        match (&self.stage, &entry.body) {
            (Stage::Waiting(_), Body::Config { .. }) => {}
            (Stage::Waiting(_), _) => self.open_at_end()?,
            _ => self.write(entry)?,
        }
        if is_decided && !matches!(self.stage, Stage::Waiting(_)) {
            self.resume = None;
        }
        Ok(())
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        if self.history.end.step > step {
            return self.cut_after(resume::last_seq_within(&self.path, step)?, Some(step));
        }
        if let Stage::Waiting(_) = self.stage {
            self.open_at_end()?;
        }
        (self.resume, self.step) = (None, step);
        Ok(())
    }

    /// Opens the journal at its end, and writes the records that have waited.
    fn open_at_end(&mut self) -> Result<()> {
        self.open_at(self.history.end)?;
        let waited = self.resume.as_ref().map(|resume| resume.logged.clone());
        waited.into_iter().flatten().try_for_each(|entry| self.write(entry))
    }

    /// Cuts the journal after `kept_seq`, and then writes again what this attempt has logged so far.
    /// `step` is the target of an explicit rewind; records beyond it are not written again.
    fn cut_after(&mut self, kept_seq: u64, step: Option<u64>) -> Result<()> {
        let reached = self.history.end.step;
        self.history = History::read(&self.path, kept_seq)?;
        let from = Mark { step: step.unwrap_or(self.history.end.step), ..self.history.end };
        self.open_at(from)?;
        tracing::info!(
            "the trackers go back from step {reached} to step {}; what they drop stays in {}",
            from.step,
            self.path.with_extension("cut-*.jsonl").display()
        );
        let logged = self.resume.take().into_iter().flat_map(|resume| resume.logged);
        let mut kept = logged.filter(|entry| step.is_none() || entry.at.step <= step);
        kept.try_for_each(|entry| self.write(entry))
    }

    fn open_at(&mut self, from: Mark) -> Result<()> {
        let (run, out) = (&self.run, &self.run.folder);
        let tracking = match std::mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Waiting(trackers) => {
                if run.rank == 0 {
                    Summary::remove(out)?;
                }
                Tracking::open(out, run, trackers, from)?
            }
            Stage::Open(mut tracking) => {
                if let Some(journal) = tracking.journal() {
                    *journal = Arc::new(Journal::open(out, run, from, 0, |_| Ok(()))?);
                }
                tracking
            }
            Stage::Closed => return self.closed(),
        };
        (self.stage, self.step, self.epoch) = (Stage::Open(tracking), from.step, from.epoch);
        Ok(())
    }

    fn write(&mut self, LogCall { at, mut body, tracker }: LogCall) -> Result<()> {
        let Stage::Open(tracking) = &mut self.stage else { return self.closed() };
        self.counts_steps &= at.step.is_none();
        match &mut body {
            Body::Config { values } if tracker.is_none() => {
                values.retain(|key, value| self.history.config.get(key) != Some(value));
                if values.is_empty() {
                    return Ok(());
                }
            }
            // Trackers keep one value a step, so a second one must not land on the first.
            Body::Scalars { values } if self.counts_steps => {
                let is_taken = values.keys().any(|name| self.history.ends_at(name, self.step));
                self.step += u64::from(is_taken);
            }
            _ => {}
        }
        self.step = at.step.unwrap_or(self.step);
        self.epoch = at.epoch.unwrap_or(self.epoch);
        self.history.add(&body, tracker.is_none(), self.step, self.epoch);
        tracking.set_position(self.step, self.epoch);
        tracking.journal().context("no journal")?.append(body, tracker.as_deref())
    }

    fn finish(&mut self, status: Status, wait: Duration) -> Result<Summary> {
        // An attempt that failed before it logged anything leaves the last one's ending as it is.
        if matches!(self.stage, Stage::Waiting(_))
            && (status == Status::Finished || !has_ended(&self.path)?)
        {
            self.open_at_end()?;
        }
        let mut summary = self.history.summary(status, &self.run.id);
        match std::mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Open(tracking) => {
                tracking.set_position(summary.step, summary.epoch);
                summary.trackers = tracking.finish(status, wait)?;
                if self.run.rank == 0 {
                    summary.write(&self.run.folder)?;
                }
            }
            Stage::Waiting(trackers) => {
                let feeds = Feeds::start(&self.run.folder, &self.run, trackers)?;
                summary.trackers = feeds.finish_within(wait)?;
            }
            Stage::Closed => self.closed()?,
        }
        Ok(summary)
    }

    fn closed(&self) -> Result<()> {
        bail!("{} is closed, by the run's finish or by an earlier error", self.path.display())
    }
}
