//! Files that hold each record exactly once, through any crash and any rewind.
//!
//! After either, the tracker asks for the journal again and writes its files anew, so no
//! [`Writer`] needs a way to undo anything. The old files stay until the replay has caught up.

use roundpen_sdk::prelude::*;

use crate::{OutputDir, log_unsupported};

/// Holds the last `seq` of a batch, and is written before the batch touches any other file. If the
/// saved state has another `seq`, the files are ahead of it.
const MARKER: &str = ".last-seq";

/// Turns records into a service's files.
pub trait Writer {
    /// Whether the service has no place for this kind of record.
    fn drops(&self, body: &Body) -> bool {
        matches!(body, Body::Other { .. })
    }

    /// Whether the files are as the saved state describes them.
    fn is_intact(&self) -> Result<bool>;

    /// Forgets all records, since they are about to come again.
    fn reset(&mut self) -> Result;

    /// Takes the next record.
    fn take(&mut self, record: &Record, dir: &mut OutputDir) -> Result;

    /// Brings the files up to date. It is not called until a replay has caught up.
    fn flush(&mut self, dir: &mut OutputDir) -> Result;

    /// The files that it writes through [`OutputDir`], and the folders, with `/` at their end.
    /// After a replay, whatever in them was not written again is deleted.
    fn outputs(&self) -> Vec<String>;
}

/// A tracker's whole state. One saved by release 0.1.0 has none of these fields, and so leads to
/// a replay.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExactlyOnce<W: Default> {
    /// What writes the files.
    pub writer: W,
    /// The last record that the writer took.
    seq: u64,
    /// The newest record that it ever took, so that a replay does not log unsupported kinds again.
    newest_seq: u64,
    /// Whether the files show all records up to `seq`; not so during a replay.
    is_current: bool,
    /// The record at which the replay has caught up.
    #[serde(skip)]
    replay_end: u64,
    #[serde(skip)]
    dir: OutputDir,
}

impl<W: Writer + Default> ExactlyOnce<W> {
    /// Asks for a replay unless the files match the saved state.
    pub fn start(&mut self) -> Result {
        let is_ahead = files::read_text(MARKER).ok() != Some(self.seq.to_string());
        if self.is_current && !is_ahead && self.writer.is_intact()? {
            Ok(())
        } else {
            self.replay()
        }
    }

    /// Takes a batch of records.
    pub fn write(&mut self, records: &[Record]) -> Result {
        let Some(last) = records.last() else { return Ok(()) };
        files::replace(MARKER, last.at.seq.to_string())?;
        for record in records {
            if matches!(record.body, Body::Rewind { kept_seq } if kept_seq < self.seq) {
                return self.replay();
            }
            if !self.writer.drops(&record.body) {
                self.writer.take(record, &mut self.dir)?;
            } else if record.at.seq > self.newest_seq {
                log_unsupported(&record.body);
            }
            self.seq = record.at.seq;
            self.newest_seq = self.newest_seq.max(self.seq);
        }
        if self.seq < self.replay_end { Ok(()) } else { self.flush() }
    }

    /// Ends a replay whose last record never came, as when it was meant for another tracker.
    pub fn close(&mut self) -> Result {
        if self.is_current || self.seq == 0 { Ok(()) } else { self.flush() }
    }

    fn replay(&mut self) -> Result {
        self.replay_end = request_replay().context("the journal still holds void records")?;
        (self.seq, self.is_current, self.dir) = (0, false, OutputDir::staged()?);
        self.writer.reset()
    }

    fn flush(&mut self) -> Result {
        self.writer.flush(&mut self.dir)?;
        if !std::mem::replace(&mut self.is_current, true) {
            self.dir.publish(&self.writer.outputs())?;
            // Release 0.1.0 kept a copy of the records here.
            files::remove(".ledger")?;
        }
        Ok(())
    }
}
