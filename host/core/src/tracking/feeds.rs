//! All the feeds of one journal: starting them, the bounded wait for them, and what they delivered.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::feed::Feed;
use super::position::{Position, PositionFile};
use super::reader::{Reader, journal_path, last_seq};
use super::status::{Mode, SharedStatus};
use super::tracker::TrackerEntry;
use crate::folder::FolderGuard;
use crate::run::RunInfo;

/// What became of one tracker's records.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Delivery {
    /// The tracker's name.
    pub name: String,
    /// How many records it took from this process, not counting those of a replay.
    pub delivered: u64,
    /// How many records it has not taken.
    pub undelivered: u64,
    /// The step of the first of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undelivered_from_step: Option<u64>,
    /// Why it did not take them all and close.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// How often it failed and was started again.
    pub restarts: u32,
    /// Whether it failed too often.
    pub disabled: bool,
    /// The time that its thread worked.
    pub seconds: f64,
}

impl Delivery {
    /// Whether the tracker took every record and closed.
    pub fn is_complete(&self) -> bool {
        self.cause.is_none()
    }
}

/// Trackers that follow one rank's journal, each on its own thread, until this is dropped.
pub struct Feeds {
    out: PathBuf,
    rank: usize,
    feeds: Vec<(String, Arc<SharedStatus>)>,
}

impl Feeds {
    /// Starts feeding `entries` from the journal of `run.rank`, each from its saved position.
    pub fn start(out: &Path, run: &RunInfo, entries: Vec<TrackerEntry>) -> Result<Self> {
        let mut feeds = Self { out: out.into(), rank: run.rank, feeds: Vec::new() };
        for entry in entries {
            let (name, shared) = (entry.name.clone(), Arc::<SharedStatus>::default());
            shared.lock().seq = saved_position(out, &name, run.rank).seq;
            feeds.feeds.push((name.clone(), Arc::clone(&shared)));
            let (run, out, guard) = (run.clone(), out.to_owned(), FolderGuard::new(out));
            let log = tracing::dispatcher::get_default(Clone::clone);
            // Never joined, so that a tracker that does not return cannot hold up the exit.
            thread::Builder::new()
                .name("tracker".into())
                .stack_size(8 << 20)
                .spawn(move || {
                    let feed = Feed::new(entry, run, out, guard, shared);
                    tracing::dispatcher::with_default(&log, || feed.run());
                })
                .with_context(|| format!("cannot start a thread for tracker \"{name}\""))?;
        }
        Ok(feeds)
    }

    /// Whether every tracker is disabled, so that following is of no more use.
    pub fn have_ended(&self) -> bool {
        self.feeds.iter().all(|(_, shared)| shared.lock().ended)
    }

    /// Delivers the records there are and closes the trackers, waiting `wait` at most.
    pub fn finish_within(self, wait: Duration) -> Result<Vec<Delivery>> {
        self.set_mode(Mode::Drain);
        let began = Instant::now();
        for (_, shared) in &self.feeds {
            shared.wait_for(wait.saturating_sub(began.elapsed()), |status| status.ended);
        }
        self.deliveries(wait)
    }

    /// Like [`Feeds::finish_within`], with no limit on the total time. It gives up on a failing
    /// tracker once that has taken nothing for `patience`. A call under way has its own deadline.
    pub fn finish_patiently(self, patience: Duration) -> Result<Vec<Delivery>> {
        self.set_mode(Mode::Drain);
        let mut progress: Vec<_> = self.feeds.iter().map(|_| (0, Instant::now())).collect();
        for ((_, shared), (seq, since)) in self.feeds.iter().zip(&mut progress) {
            while !shared.wait_for(Duration::from_millis(50), |status| status.ended) {
                let status = shared.lock();
                if status.seq != *seq || status.last_error.is_none() {
                    (*seq, *since) = (status.seq, Instant::now());
                } else if since.elapsed() >= patience && status.call_began.is_none() {
                    break;
                }
            }
        }
        self.deliveries(patience)
    }

    fn set_mode(&self, mode: Mode) {
        for (_, shared) in &self.feeds {
            shared.change(|status| status.mode = mode);
        }
    }

    fn deliveries(self, waited: Duration) -> Result<Vec<Delivery>> {
        let statuses: Vec<_> = self.feeds.iter().map(|(_, feed)| feed.lock().clone()).collect();
        self.set_mode(Mode::Quit);
        let mut deliveries = Vec::new();
        for ((name, _), status) in self.feeds.iter().zip(statuses) {
            let in_call = status.call_began.map_or(Duration::ZERO, |began| began.elapsed());
            let mut delivery = Delivery {
                name: name.clone(),
                delivered: status.delivered,
                restarts: status.restarts,
                disabled: status.disabled,
                seconds: (status.busy + in_call).as_secs_f64(),
                ..Delivery::default()
            };
            if status.disabled || !status.ended {
                let waited = humantime::format_duration(waited);
                let late = || format!("it had not finished after a wait of {waited}");
                delivery.cause = Some(status.last_error.unwrap_or_else(late));
                self.count_undelivered(&mut delivery, status.seq)?;
            }
            // A disabled tracker has had its warning.
            if let (Some(cause), false) = (&delivery.cause, status.disabled) {
                let step = delivery.undelivered_from_step.map(|step| format!(", step {step}"));
                tracing::warn!(
                    audience = "all",
                    "tracker \"{name}\", rank {}{}: {} records were not delivered: {cause}. \
                     To deliver them: roundpen replay {}",
                    self.rank,
                    step.unwrap_or_default(),
                    delivery.undelivered,
                    self.out.display()
                );
            }
            deliveries.push(delivery);
        }
        Ok(deliveries)
    }

    fn count_undelivered(&self, delivery: &mut Delivery, seq: u64) -> Result<()> {
        let mut reader = Reader::open(&journal_path(&self.out, self.rank))?;
        reader.skip_while(|head| head.seq <= seq)?;
        while let Some(head) = reader.next_head()? {
            if head.tracker.is_none_or(|only| only == delivery.name) {
                delivery.undelivered += 1;
                delivery.undelivered_from_step.get_or_insert(head.step);
            }
        }
        Ok(())
    }
}

impl Drop for Feeds {
    fn drop(&mut self) {
        self.set_mode(Mode::Quit);
    }
}

/// Whether a tracker has taken all of one rank's journal, and was closed after it.
pub fn is_delivered(out: &Path, name: &str, rank: usize) -> bool {
    match (PositionFile::new(out, name, rank).read(), last_seq(&journal_path(out, rank))) {
        (Ok(position), Ok(last)) => position.closed && position.seq >= last,
        _ => false,
    }
}

/// A tracker's saved position. One that cannot be read is reported later, by its feed.
pub(super) fn saved_position(out: &Path, name: &str, rank: usize) -> Position {
    PositionFile::new(out, name, rank).read().unwrap_or_default()
}
