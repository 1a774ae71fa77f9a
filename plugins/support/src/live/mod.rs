//! Delivery to a service over HTTP, through retries, crashes and rewinds.
//!
//! A [`Service`] turns records into requests, and [`Live`] decides when they go. Records wait in the
//! saved state until a request is due or full. Files go in the background, so none holds back the
//! metrics or the status. A file in the tracker's folder says what the service has, so that records
//! which come again after a crash are not sent again.

mod outbox;
mod settings;
#[cfg(test)]
mod tests;
mod uploads;

use std::collections::BTreeSet;
use std::time::Duration;

pub use outbox::Outbox;
use roundpen_sdk::prelude::*;
pub use settings::{absolute, base_url, comma_list, interval};
pub use uploads::{Kind, Upload};
use uploads::{Queue, Wait};

const PROGRESS_FILE: &str = ".progress";
/// How often it looks at its uploads and timers while no record comes.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long heartbeats wait before they retry a server that was down.
const IDLE_RETRY_PAUSE: Duration = Duration::from_secs(5);

/// One service's protocol. Its fields are part of the saved state.
pub trait Service {
    /// Finds or makes the run at the service, once in each instance. `began` is the first record.
    fn connect(&mut self, began: At) -> Result;

    /// Turns a record into what is to be sent, and returns its files. It sends nothing.
    fn take(&mut self, record: &Record) -> Result<Vec<Upload>>;

    /// Forgets what `take` has queued, since the service has it already.
    fn discard(&mut self);

    /// Whether a whole request is waiting.
    fn is_full(&self) -> bool;

    /// Sends what is waiting. With `is_last`, no more records are to be waited for.
    fn flush(&mut self, is_last: bool) -> Result;

    /// Marks the run as running again from `at.step`, and returns whether the service has taken back
    /// the records after `kept_seq`.
    fn resume(&mut self, at: At, kept_seq: u64) -> Result<bool>;

    /// Tells the service how the run ended. It may be called more than once.
    fn finish(&mut self, at: At, status: Status) -> Result;

    /// The request that uploads a file, with its body.
    fn upload(&mut self, upload: &Upload) -> Result<http::Request>;

    /// Checks the response to an upload, with the service's rules of what to retry.
    fn check_upload(&mut self, response: http::Response) -> Result {
        response.require_success().map(drop)
    }

    /// Tells the service of a file that has been uploaded.
    fn register_upload(&mut self, _upload: &Upload) -> Result {
        Ok(())
    }

    /// Tells the service that the run is alive, and returns the time until the next such call.
    fn keep_alive(&mut self) -> Result<Duration> {
        Ok(Duration::MAX)
    }

    /// The least time between two flushes that are not forced.
    fn flush_interval(&self) -> Duration;

    /// The fields that describe what the server has. They are stored after each flush, so a crash
    /// does not roll them back.
    fn progress(&mut self) -> Option<&mut dyn State> {
        None
    }

    /// Whether it must take the journal again, now that the records after `kept_seq` are void.
    fn needs_replay(&self, _kept_seq: u64) -> bool {
        false
    }

    /// Forgets all records, since they are about to come again.
    fn reset(&mut self) {}
}

/// What the service has received. Unlike the saved state, it is stored after each flush.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Progress {
    destination: String,
    /// The last record that was flushed.
    sent_seq: u64,
    /// The latest time among the records up to it.
    sent_time: f64,
    /// The records whose files are not uploaded yet.
    waiting: BTreeSet<u64>,
    is_status_sent: bool,
    /// The highest step that the service shows.
    highest_step: u64,
    /// What [`Service::progress`] gave.
    service: Vec<u8>,
}

/// A live tracker's whole state.
#[derive(Default, Serialize, Deserialize)]
pub struct Live<S> {
    /// The protocol.
    #[serde(flatten)]
    pub service: S,
    #[serde(default)]
    delivery: Delivery,
    #[serde(skip)]
    session: Session,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Delivery {
    began: Option<At>,
    /// The last record that the [`Service`] took.
    taken_seq: u64,
    taken_time: f64,
    ended: Option<(At, Status)>,
    progress: Progress,
    uploads: Queue,
}

/// State that is not saved. Times are in seconds since 1970.
#[derive(Default)]
struct Session {
    is_connected: bool,
    next_flush: f64,
    next_keep_alive: f64,
    /// The progress file's content.
    stored: Vec<u8>,
}

impl<S: Service> Live<S> {
    /// Takes up where the last instance stopped. `destination` names the server and the run there.
    pub fn start(&mut self, destination: String) -> Result {
        let mut stored = Progress::default();
        if let Ok(bytes) = files::read(PROGRESS_FILE)
            && stored.restore(&bytes).is_ok()
            // Without a state, the tracker has crashed early, or is starting afresh elsewhere.
            && (self.delivery.began.is_some() || stored.destination == destination)
        {
            if let Some(progress) = self.service.progress() {
                progress.restore(&stored.service)?;
            }
            if stored.sent_seq >= self.delivery.taken_seq {
                self.service.discard();
            }
            (self.delivery.progress, self.session.stored) = (stored, bytes);
        }
        let Delivery { progress, uploads, .. } = &mut self.delivery;
        progress.destination = destination;
        uploads.retain(|upload| progress.waiting.contains(&upload.at.seq))?;
        set_heartbeat(HEARTBEAT);
        Ok(())
    }

    /// Takes a batch of records. One that is offered again goes on where it failed.
    pub fn write(&mut self, records: &[Record]) -> Result {
        for record in records {
            self.delivery.began.get_or_insert(record.at);
            if record.at.seq <= self.delivery.taken_seq {
                continue;
            }
            if self.service.is_full() {
                self.flush(false)?;
            }
            if let Body::Rewind { kept_seq } = record.body {
                self.rewind(record.at, kept_seq)?;
                if self.service.needs_replay(kept_seq) && request_replay().is_some() {
                    self.service.reset();
                    self.delivery.taken_seq = 0;
                    return Ok(());
                }
            }
            self.take(record)?;
            if matches!(record.body, Body::Finish(_)) {
                self.deliver(Wait::Briefly)?;
            }
        }
        self.deliver(Wait::Briefly)
    }

    /// Does what has become due.
    pub fn heartbeat(&mut self) -> Result {
        self.do_what_is_due().map_err(|error| {
            let Some(retry) = Retry::of(&error) else { return error };
            // The host delays only the next heartbeat, so new records must not cause a flush
            // either.
            let asked = retry.pause().unwrap_or_default();
            self.session.next_flush = system::now() + asked.as_secs_f64().min(3600.0);
            Retry::new(format!("{error:#}")).after(retry.pause().unwrap_or(IDLE_RETRY_PAUSE)).into()
        })
    }

    fn do_what_is_due(&mut self) -> Result {
        if self.is_behind() {
            return Ok(());
        }
        if self.delivery.ended.is_none() && system::now() >= self.session.next_keep_alive {
            self.connect()?;
            self.session.next_keep_alive = system::now() + self.service.keep_alive()?.as_secs_f64();
        }
        self.deliver(Wait::Briefly)
    }

    /// Sends all that is left, and waits for the files.
    pub fn close(&mut self) -> Result {
        self.deliver(Wait::ForAll)?;
        self.delivery.uploads.require_empty()
    }

    /// Whether it has taken no record yet, or is still going over records that were sent before.
    fn is_behind(&self) -> bool {
        let Delivery { taken_seq, progress, .. } = &self.delivery;
        *taken_seq < progress.sent_seq.max(1)
    }

    fn connect(&mut self) -> Result {
        if !self.session.is_connected {
            self.service.connect(self.delivery.began.unwrap_or_default())?;
            // Connecting may have marked the run as running.
            (self.session.is_connected, self.delivery.progress.is_status_sent) = (true, false);
            self.store_progress()?;
        }
        Ok(())
    }

    fn take(&mut self, record: &Record) -> Result {
        let Record { at, body } = record;
        let is_sent = at.seq <= self.delivery.progress.sent_seq;
        if !is_sent {
            self.connect()?;
        }
        let Delivery { taken_seq, taken_time, ended, progress, uploads, .. } = &mut self.delivery;
        for upload in self.service.take(record)? {
            if !is_sent || progress.waiting.contains(&at.seq) {
                progress.waiting.insert(at.seq);
                uploads.push(upload)?;
                self.session.next_flush = 0.0;
            }
        }
        (*taken_seq, *taken_time) = (at.seq, taken_time.max(at.time));
        *ended = if let Body::Finish(status) = body { Some((*at, *status)) } else { None };
        if is_sent {
            self.service.discard();
        } else if matches!(body, Body::Scalars(_)) {
            progress.highest_step = progress.highest_step.max(at.step);
        }
        progress.is_status_sent &= is_sent;
        Ok(())
    }

    fn rewind(&mut self, at: At, kept_seq: u64) -> Result {
        let void = kept_seq + 1..at.seq;
        self.delivery.uploads.retain(|upload| !void.contains(&upload.at.seq))?;
        // A power cut can take records from the journal that were sent, and their `seq` is then reused.
        let Progress { sent_seq, sent_time, .. } = self.delivery.progress;
        if at.seq > sent_seq || at.time > sent_time {
            self.flush(false)?;
            let is_taken_back = self.service.resume(at, kept_seq)?;
            let progress = &mut self.delivery.progress;
            if is_taken_back {
                progress.highest_step = at.step;
            }
            progress.waiting.retain(|seq| !void.contains(seq));
            (progress.sent_seq, progress.sent_time) = (at.seq, sent_time.max(at.time));
            self.store_progress()?;
        }
        Ok(())
    }

    fn flush(&mut self, is_last: bool) -> Result {
        self.connect()?;
        self.service.flush(is_last)?;
        let Delivery { taken_seq, taken_time, progress, .. } = &mut self.delivery;
        progress.sent_time = progress.sent_time.max(*taken_time);
        progress.sent_seq = progress.sent_seq.max(*taken_seq);
        self.session.next_flush = system::now() + self.service.flush_interval().as_secs_f64();
        self.store_progress()
    }

    /// Sends the records if they are due, then files, then the status of a run that has ended.
    fn deliver(&mut self, wait: Wait) -> Result {
        let Delivery { ended, progress, uploads, .. } = &self.delivery;
        let is_done = ended.is_some() && progress.is_status_sent && uploads.is_empty();
        if is_done || self.is_behind() {
            return Ok(());
        }
        let is_last = ended.is_some() || wait == Wait::ForAll;
        if is_last || self.service.is_full() || system::now() >= self.session.next_flush {
            self.flush(is_last)?;
        }
        if !self.delivery.uploads.is_empty() {
            self.connect()?;
            let Delivery { progress, uploads, .. } = &mut self.delivery;
            let advanced = uploads.advance(&mut self.service, wait);
            progress.waiting = uploads.seqs();
            // The status is sent again after the last file, whose upload may mark the run as
            // running.
            progress.is_status_sent &= !uploads.is_empty();
            advanced.and(self.store_progress())?;
        }
        match self.delivery.ended {
            Some((at, status)) if !self.delivery.progress.is_status_sent => self.finish(at, status),
            _ => Ok(()),
        }
    }

    fn finish(&mut self, at: At, status: Status) -> Result {
        self.service.finish(at, status)?;
        let progress = &mut self.delivery.progress;
        if progress.highest_step > at.step && matches!(status, Status::Finished | Status::Stopped) {
            log::WARN.once(format!(
                "the run ended at step {}, but the service has values up to step {}. Those of an \
                 attempt that a resume made void stay there, and may show as the latest",
                at.step, progress.highest_step
            ));
        }
        progress.is_status_sent = true;
        self.store_progress()
    }

    fn store_progress(&mut self) -> Result {
        if let Some(progress) = self.service.progress() {
            self.delivery.progress.service = progress.save()?;
        }
        let bytes = self.delivery.progress.save()?;
        if bytes != self.session.stored {
            files::replace(PROGRESS_FILE, &bytes)?;
            self.session.stored = bytes;
        }
        Ok(())
    }
}

/// Implements the methods of a [`Tracker`] by delegating to the [`Live`] in one of its fields.
#[macro_export]
macro_rules! live_tracker {
    ($field:ident) => {
        fn state(&mut self) -> Option<&mut dyn State> {
            Some(&mut self.$field)
        }

        fn write(&mut self, records: &[Record]) -> Result {
            self.$field.write(records)
        }

        fn heartbeat(&mut self) -> Result {
            self.$field.heartbeat()
        }

        fn close(&mut self) -> Result {
            self.$field.close()
        }
    };
}
