//! One tracker following a journal on its own thread, and what happens when it fails.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::position::{Position, PositionFile};
use super::reader::{Batch, Reader, journal_path, last_seq};
use super::replay::ReplayRequest;
use super::shared::{Order, Shared};
use super::{Record, Tracker, TrackerEntry, TrackerError};
use crate::run::RunInfo;

/// How often an idle feed looks for records. Looking spares the training thread from waking it.
const POLL: Duration = Duration::from_millis(250);
const FIRST_BACKOFF: Duration = Duration::from_millis(if cfg!(test) { 5 } else { 250 });
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// The longest back-off while somebody waits for the last records.
const HURRIED_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
const RESTARTS: u32 = 3;
/// A tracker that has run this long without a failure has all its restarts again.
const HEALTHY: Duration = Duration::from_secs(600);

pub(super) struct Feed {
    entry: TrackerEntry,
    run: RunInfo,
    out: PathBuf,
    shared: Arc<Shared>,
    file: PositionFile,
    position: Position,
    tracker: Option<Box<dyn Tracker>>,
    replay: ReplayRequest,
    lock: Option<File>,
    awaited_seq: Option<u64>,
    offer: Option<Offer>,
    batch_size: usize,
    /// The step of the first record that was last on offer.
    step: u64,
    warned_of_damage: bool,
}

/// Records that the tracker has not taken yet.
struct Offer {
    records: Vec<Record>,
    /// The position after them.
    seq: u64,
    /// Whether the journal held more.
    full: bool,
    /// Whether the tracker has taken them before. A batch never mixes such records with new ones.
    is_repeat: bool,
}

enum Turn {
    /// Records were taken, and `more` may be waiting.
    Delivered {
        more: bool,
    },
    Opened,
    Idle,
    Closed,
}

impl Feed {
    pub fn new(entry: TrackerEntry, run: RunInfo, out: PathBuf, shared: Arc<Shared>) -> Self {
        Self {
            file: PositionFile::new(&out, &entry.name, run.rank),
            position: Position::default(),
            tracker: None,
            replay: ReplayRequest::default(),
            lock: None,
            awaited_seq: None,
            offer: None,
            batch_size: 256,
            step: 0,
            warned_of_damage: false,
            entry,
            run,
            out,
            shared,
        }
    }

    /// Feeds the tracker until it is closed or disabled, or the order is to quit.
    pub fn run(mut self) {
        let (mut retries, mut warned_of_retry) = (0, false);
        let (mut failures, mut last_failure) = (0, Instant::now());
        loop {
            let order = self.shared.report().order;
            if order == Order::Quit {
                break;
            }
            match self.guarded_turn(order) {
                Ok(Turn::Closed) => break,
                Ok(Turn::Delivered { more }) => {
                    if std::mem::take(&mut retries) > 0 {
                        tracing::info!(audience = "all", "{} takes records again", self.who());
                    }
                    // Without a pause, a fast run would be followed a few records at a time.
                    if !more {
                        self.idle();
                    }
                }
                Ok(Turn::Opened) => {}
                Ok(Turn::Idle) => self.idle(),
                Err(TrackerError::Retry { cause, after }) => {
                    if !std::mem::replace(&mut warned_of_retry, true) {
                        tracing::warn!(
                            audience = "all",
                            "{}: {cause}. Its records wait in the journal, and it will be tried again.",
                            self.who()
                        );
                    }
                    self.shared.report().trouble = Some(cause);
                    self.back_off(retries, after);
                    retries += 1;
                }
                Err(TrackerError::Fatal(error)) => {
                    failures = if last_failure.elapsed() < HEALTHY { failures + 1 } else { 1 };
                    last_failure = Instant::now();
                    if !self.survives(failures, format!("{error:#}")) {
                        break;
                    }
                }
            }
        }
        let shared = Arc::clone(&self.shared);
        drop(self);
        shared.change(|report| report.ended = true);
    }

    fn who(&self) -> String {
        format!("tracker \"{}\", rank {}, step {}", self.entry.name, self.run.rank, self.step)
    }

    fn idle(&self) {
        self.shared.wait_for(POLL, |report| report.order != Order::Follow);
    }

    /// Drops the instance, and says whether another may start.
    fn survives(&mut self, failures: u32, cause: String) -> bool {
        (self.tracker, self.offer) = (None, None);
        // The batch may have been too much for its time or memory.
        self.batch_size = (self.batch_size / 4).max(1);
        self.shared.report().trouble = Some(cause.clone());
        if failures > RESTARTS {
            tracing::warn!(
                audience = "all",
                "{}: {cause}. It is disabled after {RESTARTS} restarts; `roundpen replay` can deliver its records later.",
                self.who()
            );
            self.shared.report().disabled = true;
            return false;
        }
        tracing::debug!("{}: {cause}. It restarts from its saved position.", self.who());
        self.shared.report().restarts += 1;
        self.back_off(failures - 1, None);
        true
    }

    fn back_off(&self, attempts: u32, asked: Option<Duration>) {
        if let Some(asked) = asked {
            let pause = asked.clamp(FIRST_BACKOFF, LONGEST_RETRY_AFTER);
            self.shared.wait_for(pause, |report| report.order == Order::Quit);
            return;
        }
        let order = self.shared.report().order;
        let longest = if order == Order::Follow { LONGEST_BACKOFF } else { HURRIED_BACKOFF };
        let pause = (FIRST_BACKOFF * (1 << attempts.min(16))).min(longest);
        self.shared.wait_for(pause, |report| report.order != order || order == Order::Quit);
    }

    /// One turn, timed, with a native tracker's panic as one more failure.
    fn guarded_turn(&mut self, order: Order) -> Result<Turn, TrackerError> {
        let began = Instant::now();
        self.shared.report().called = Some(began);
        let turn = catch_unwind(AssertUnwindSafe(|| self.turn(order)))
            .unwrap_or_else(|_| Err(anyhow!("it panicked").into()));
        let mut report = self.shared.report();
        (report.called, report.busy) = (None, report.busy + began.elapsed());
        if let Ok(turn) = &turn {
            report.seq = self.position.seq;
            report.trouble.take_if(|_| !matches!(turn, Turn::Opened));
        }
        turn
    }

    fn turn(&mut self, order: Order) -> Result<Turn, TrackerError> {
        if self.lock.is_none() {
            let Some(lock) = self.file.lock()? else { return self.watch_other_feed(order) };
            self.position = self.file.read()?;
            self.lock = Some(lock);
        }
        if self.offer.is_none() {
            self.offer = self.read()?;
        }
        if self.offer.is_none() {
            if order == Order::Follow {
                return Ok(Turn::Idle);
            } else if self.position.closed {
                return Ok(Turn::Closed);
            }
        }
        let Some(tracker) = &mut self.tracker else { return self.open() };
        let Some(Offer { records, seq, full, is_repeat }) = &self.offer else {
            tracker.close()?;
            let mut position = self.position.clone();
            position.closed = true;
            self.store(position)?;
            return Ok(Turn::Closed);
        };
        let (began, full) = (Instant::now(), *full);
        if let Some(last) = records.last() {
            // Only new records can lead to a replay, so even a tracker that always asks advances.
            self.replay
                .allow_during((!is_repeat).then_some(last.seq), || tracker.write(records))?;
        }
        let replay = self.replay.take();
        let position = self.position.after(*seq, &tracker.save()?, replay);
        let count = if *is_repeat { 0 } else { records.len() as u64 };
        self.store(position)?;
        self.shared.report().delivered += count;
        self.offer = None;
        self.batch_size = next_batch_size(self.batch_size, full, began.elapsed());
        Ok(Turn::Delivered { more: full || replay })
    }

    /// Starts an instance from the saved state.
    fn open(&mut self) -> Result<Turn, TrackerError> {
        let state = self.position.state()?;
        self.replay = ReplayRequest::default();
        let mut tracker = self.replay.allow_during(Some(self.position.newest_seq()), || {
            self.entry.factory.open(&self.run, &self.out, state.as_deref(), &self.replay)
        })?;
        if self.replay.take() && self.position.seq > 0 {
            self.store(self.position.after(0, &tracker.save()?, true))?;
            self.offer = None;
        }
        self.tracker = Some(tracker);
        Ok(Turn::Opened)
    }

    /// While another process feeds the tracker, this feed is done once that one has delivered the
    /// records that there were.
    fn watch_other_feed(&mut self, order: Order) -> Result<Turn, TrackerError> {
        self.position = self.file.read()?;
        self.shared.report().seq = self.position.seq;
        if order == Order::Drain {
            let last = last_seq(&journal_path(&self.out, self.run.rank))?;
            if self.position.seq >= *self.awaited_seq.get_or_insert(last) {
                return Ok(Turn::Closed);
            }
        }
        Err(TrackerError::Retry { cause: "another process is feeding it".into(), after: None })
    }

    fn store(&mut self, position: Position) -> anyhow::Result<()> {
        self.file.write(&position)?;
        self.position = position;
        Ok(())
    }

    fn read(&mut self) -> anyhow::Result<Option<Offer>> {
        // Opened anew each time: a resume in another process replaces the file.
        let path = journal_path(&self.out, self.run.rank);
        let mut batch = Reader::open(&path)?.batch_after(self.position.seq, self.batch_size)?;
        if batch.unreadable > 0 && !std::mem::replace(&mut self.warned_of_damage, true) {
            tracing::warn!(
                audience = "all",
                "{}: {} has lines that are damaged or from a newer roundpen; they are left out",
                self.who(),
                path.display()
            );
        }
        let name = &self.entry.name;
        batch.records.retain(|record| record.tracker.as_ref().is_none_or(|only| only == name));
        self.step = batch.records.first().map_or(self.step, |record| record.step);
        let Batch { mut records, mut last_seq, mut full, .. } = batch;
        let repeats = records.partition_point(|record| record.seq <= self.position.newest_seq());
        if (1..records.len()).contains(&repeats) {
            records.truncate(repeats);
            (last_seq, full) = (Some(records[repeats - 1].seq), true);
        }
        Ok(last_seq.map(|seq| Offer { records, seq, full, is_repeat: repeats > 0 }))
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
