//! One tracker following a journal on its own thread, and what happens when it fails.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::position::{Position, PositionFile};
use super::reader::{Reader, RecordBatch, journal_path, last_seq};
use super::record::Record;
use super::replay::ReplayRequest;
use super::status::{Mode, SharedStatus};
use super::tracker::{Tracker, TrackerEntry, TrackerError};
use crate::folder::{FolderGuard, plugin_folder};
use crate::run::RunInfo;

/// How often an idle feed polls for records. Polling means that the training thread wakes nobody.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The longest back-off while somebody waits for the last records.
const DRAINING_BACKOFF: Duration = Duration::from_secs(1);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MAX_RESTARTS: u32 = 3;
/// A tracker that has run this long without a failure has all its restarts again.
const RESTART_WINDOW: Duration = Duration::from_secs(600);

pub(super) struct Feed {
    entry: TrackerEntry,
    run: RunInfo,
    out: PathBuf,
    guard: FolderGuard,
    shared: Arc<SharedStatus>,
    file: PositionFile,
    position: Position,
    tracker: Option<Box<dyn Tracker>>,
    replay: ReplayRequest,
    lock: Option<File>,
    awaited_seq: Option<u64>,
    pending: Option<PendingBatch>,
    batch_size: usize,
    /// The step at which the latest batch begins, for messages.
    step: u64,
    warned_of_damage: bool,
    /// The next heartbeat is due one interval after this.
    last_heartbeat: Instant,
    /// Whether the latest instance wanted heartbeats, so that a new one must not wait for records.
    wants_heartbeats: bool,
}

/// Records that the tracker has not taken yet.
struct PendingBatch {
    records: Vec<Record>,
    /// The position after them.
    seq: u64,
    /// Whether the journal held more.
    is_full: bool,
    /// Whether the tracker has taken them before. A batch never mixes such records with new ones.
    is_repeat: bool,
}

enum Advance {
    /// Records were taken, and `more` may be waiting.
    Delivered {
        more: bool,
    },
    Opened,
    Idle,
    Closed,
}

impl Feed {
    pub fn new(
        entry: TrackerEntry,
        run: RunInfo,
        out: PathBuf,
        guard: FolderGuard,
        shared: Arc<SharedStatus>,
    ) -> Self {
        Self {
            file: PositionFile::new(&out, &entry.name, run.rank),
            position: Position::default(),
            tracker: None,
            replay: ReplayRequest::default(),
            lock: None,
            awaited_seq: None,
            pending: None,
            batch_size: 256,
            step: 0,
            warned_of_damage: false,
            last_heartbeat: Instant::now(),
            wants_heartbeats: false,
            entry,
            run,
            out,
            guard,
            shared,
        }
    }

    /// Feeds the tracker until it is closed or disabled, or it is told to quit.
    pub fn run(mut self) {
        let (mut retries, mut warned_of_retry) = (0, false);
        let (mut failures, mut last_failure) = (0, Instant::now());
        loop {
            let mode = self.shared.lock().mode;
            if mode == Mode::Quit {
                break;
            }
            if let Err(error) = self.guard.check() {
                let mut status = self.shared.lock();
                (status.last_error, status.disabled) = (Some(error.to_string()), true);
                break;
            }
            match self.guarded_advance(mode) {
                Ok(Advance::Closed) => break,
                Ok(Advance::Delivered { more }) => {
                    if std::mem::take(&mut retries) > 0 {
                        tracing::info!(
                            audience = "all",
                            "{} takes records again",
                            self.log_prefix()
                        );
                    }
                    // Without a pause, a fast run would be followed a few records at a time.
                    if !more {
                        self.idle();
                    }
                }
                Ok(Advance::Opened) => {}
                Ok(Advance::Idle) => self.idle(),
                Err(TrackerError::Retry { cause, after }) => {
                    if !std::mem::replace(&mut warned_of_retry, true) {
                        tracing::warn!(
                            audience = "all",
                            "{}: {cause}. Its records wait in the journal, and it will be tried again.",
                            self.log_prefix()
                        );
                    }
                    self.shared.lock().last_error = Some(cause);
                    self.back_off(retries, after);
                    retries += 1;
                }
                Err(TrackerError::Fatal(error)) => {
                    failures =
                        if last_failure.elapsed() < RESTART_WINDOW { failures + 1 } else { 1 };
                    last_failure = Instant::now();
                    if !self.restart_or_disable(failures, format!("{error:#}")) {
                        break;
                    }
                }
            }
        }
        let shared = Arc::clone(&self.shared);
        // Closing the file would not unlock it while a forked process, such as a data loader's
        // worker, has it open.
        let lock = self.lock.take();
        drop(self);
        drop(lock.map(|lock| lock.unlock()));
        shared.change(|status| status.ended = true);
    }

    fn log_prefix(&self) -> String {
        format!("tracker \"{}\", rank {}, step {}", self.entry.name, self.run.rank, self.step)
    }

    fn idle(&self) {
        self.shared.wait_for(POLL_INTERVAL, |status| status.mode != Mode::Follow);
    }

    /// Drops the failed instance. Returns `false` if the tracker is now disabled.
    fn restart_or_disable(&mut self, failures: u32, cause: String) -> bool {
        (self.tracker, self.pending) = (None, None);
        // The batch may have been too much for its time or memory.
        self.batch_size = (self.batch_size / 4).max(1);
        self.shared.lock().last_error = Some(cause.clone());
        if failures > MAX_RESTARTS {
            tracing::warn!(
                audience = "all",
                "{}: {cause}. It is disabled after {MAX_RESTARTS} restarts; `roundpen replay` can deliver its records later.",
                self.log_prefix()
            );
            self.shared.lock().disabled = true;
            return false;
        }
        tracing::debug!("{}: {cause}. It restarts from its saved position.", self.log_prefix());
        self.shared.lock().restarts += 1;
        self.back_off(failures - 1, None);
        true
    }

    fn back_off(&self, attempts: u32, asked: Option<Duration>) {
        if let Some(asked) = asked {
            let pause = asked.clamp(FIRST_BACKOFF, MAX_RETRY_AFTER);
            self.shared.wait_for(pause, |status| status.mode == Mode::Quit);
            return;
        }
        let mode = self.shared.lock().mode;
        let longest = if mode == Mode::Follow { MAX_BACKOFF } else { DRAINING_BACKOFF };
        let pause = (FIRST_BACKOFF * (1 << attempts.min(16))).min(longest);
        self.shared.wait_for(pause, |status| status.mode != mode || mode == Mode::Quit);
    }

    /// Times [`Feed::advance`], and treats a native tracker's panic as a failure.
    fn guarded_advance(&mut self, mode: Mode) -> Result<Advance, TrackerError> {
        let began = Instant::now();
        self.shared.lock().call_began = Some(began);
        let progress = catch_unwind(AssertUnwindSafe(|| self.advance(mode)))
            .unwrap_or_else(|_| Err(anyhow!("it panicked").into()));
        let mut status = self.shared.lock();
        (status.call_began, status.busy) = (None, status.busy + began.elapsed());
        if let Ok(progress) = &progress {
            status.seq = self.position.seq;
            status.last_error.take_if(|_| !matches!(progress, Advance::Opened));
        }
        progress
    }

    /// Does the next thing that is due: starts the tracker, writes one batch, or closes it.
    fn advance(&mut self, mode: Mode) -> Result<Advance, TrackerError> {
        if self.lock.is_none() {
            let Some(lock) = self.file.lock()? else { return self.watch_other_feed(mode) };
            self.position = self.file.read()?;
            self.lock = Some(lock);
            if self.position.has_folder
                && self.entry.factory.writes_only_files()
                && !self.has_folder()
            {
                tracing::info!("tracker \"{}\" writes its deleted files anew", self.entry.name);
                self.position = Position::default();
            }
        }
        if self.pending.is_none() {
            self.heartbeat_if_due()?;
            self.pending = self.read()?;
        }
        if self.pending.is_none() {
            if mode == Mode::Follow {
                let must_restart = self.wants_heartbeats && self.tracker.is_none();
                return if must_restart { self.open() } else { Ok(Advance::Idle) };
            } else if self.position.closed {
                return Ok(Advance::Closed);
            }
        }
        let Some(tracker) = &mut self.tracker else { return self.open() };
        let Some(PendingBatch { records, seq, is_full, is_repeat }) = &self.pending else {
            tracker.close()?;
            let mut position = self.position.clone();
            position.closed = true;
            self.store(position)?;
            return Ok(Advance::Closed);
        };
        let (began, is_full) = (Instant::now(), *is_full);
        if let Some(last) = records.last() {
            // Only new records can lead to a replay, so even a tracker that always asks advances.
            self.replay
                .allow_during((!is_repeat).then_some(last.seq), || tracker.write(records))?;
        }
        let replay = self.replay.take();
        let position = self.position.after(*seq, &tracker.save()?, replay);
        let count = if *is_repeat { 0 } else { records.len() as u64 };
        self.store(position)?;
        self.shared.lock().delivered += count;
        self.pending = None;
        self.batch_size = next_batch_size(self.batch_size, is_full, began.elapsed());
        Ok(Advance::Delivered { more: is_full || replay })
    }

    /// A heartbeat that asks for a retry is dropped, so that it delays no records.
    fn heartbeat_if_due(&mut self) -> Result<(), TrackerError> {
        let Some(tracker) = &mut self.tracker else { return Ok(()) };
        let interval = tracker.heartbeat_interval();
        self.wants_heartbeats = interval.is_some();
        if interval
            .is_none_or(|interval| self.last_heartbeat.elapsed() < interval.max(POLL_INTERVAL))
        {
            return Ok(());
        }
        let outcome = tracker.heartbeat();
        self.last_heartbeat = Instant::now();
        match outcome {
            Ok(()) => {
                let position = self.position.after(self.position.seq, &tracker.save()?, false);
                if position != self.position {
                    self.store(position)?;
                }
                Ok(())
            }
            Err(TrackerError::Retry { cause, after }) => {
                tracing::debug!("{}: a heartbeat failed: {cause}", self.log_prefix());
                self.last_heartbeat += after.unwrap_or_default().min(MAX_RETRY_AFTER);
                Ok(())
            }
            fatal => fatal,
        }
    }

    /// Starts an instance from the saved state.
    fn open(&mut self) -> Result<Advance, TrackerError> {
        let state = self.position.state()?;
        self.replay = ReplayRequest::default();
        let mut tracker = self.replay.allow_during(Some(self.position.newest_seq()), || {
            self.entry.factory.open(&self.run, &self.out, state.as_deref(), &self.replay)
        })?;
        if self.replay.take() && self.position.seq > 0 {
            self.store(self.position.after(0, &tracker.save()?, true))?;
            self.pending = None;
        }
        (self.tracker, self.last_heartbeat) = (Some(tracker), Instant::now());
        Ok(Advance::Opened)
    }

    /// Called while another process holds the tracker's lock. When draining, this feed is done once
    /// that process has delivered the records that the journal had when draining began.
    fn watch_other_feed(&mut self, mode: Mode) -> Result<Advance, TrackerError> {
        self.position = self.file.read()?;
        self.shared.lock().seq = self.position.seq;
        if mode == Mode::Drain {
            let last = last_seq(&journal_path(&self.out, self.run.rank))?;
            if self.position.seq >= *self.awaited_seq.get_or_insert(last) {
                return Ok(Advance::Closed);
            }
        }
        Err(TrackerError::Retry { cause: "another process is feeding it".into(), after: None })
    }

    fn has_folder(&self) -> bool {
        plugin_folder(&self.out, &self.entry.name, self.run.rank).try_exists().unwrap_or(true)
    }

    fn store(&mut self, mut position: Position) -> anyhow::Result<()> {
        self.guard.check()?;
        position.has_folder = position.has_folder || self.has_folder();
        self.file.write(&position)?;
        self.position = position;
        Ok(())
    }

    fn read(&mut self) -> anyhow::Result<Option<PendingBatch>> {
        // Opened anew each time: a resume in another process replaces the file.
        let path = journal_path(&self.out, self.run.rank);
        let mut batch = Reader::open(&path)?.batch_after(self.position.seq, self.batch_size)?;
        if batch.unreadable > 0 && !std::mem::replace(&mut self.warned_of_damage, true) {
            tracing::warn!(
                audience = "all",
                "{}: {} has lines that are damaged or from a newer roundpen; they are left out",
                self.log_prefix(),
                path.display()
            );
        }
        let name = &self.entry.name;
        batch.records.retain(|record| record.tracker.as_ref().is_none_or(|only| only == name));
        self.step = batch.records.first().map_or(self.step, |record| record.step);
        let RecordBatch { mut records, mut last_seq, full: mut is_full, .. } = batch;
        let repeats = records.partition_point(|record| record.seq <= self.position.newest_seq());
        if (1..records.len()).contains(&repeats) {
            records.truncate(repeats);
            (last_seq, is_full) = (Some(records[repeats - 1].seq), true);
        }
        Ok(last_seq.map(|seq| PendingBatch { records, seq, is_full, is_repeat: repeats > 0 }))
    }
}

/// Grows batches while calls are quick, and shrinks them long before a call's deadline is near.
fn next_batch_size(size: usize, was_full: bool, took: Duration) -> usize {
    match took.as_secs() {
        0..3 if was_full => (size * 2).min(4096),
        10.. => (size / 2).max(1),
        _ => size,
    }
}
