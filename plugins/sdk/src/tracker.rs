//! Trackers.

use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::record::{Artifact, At, Body, Histogram, Image, Record, Settings, Status, Table, Text};
use crate::{About, Result, Run, State};

/// Asks for the journal again, without the records that a rewind made void, so that the tracker can
/// write its output anew. The rest of the current batch comes first; the replay then begins with
/// [`Tracker::journal_start`].
///
/// Returns the `seq` at which the replay will have caught up. During a replay, and in `configure` and
/// `close`, it does nothing and returns `None`. So it is safe to call at every [`Tracker::rewind`].
pub fn request_replay() -> Option<u64> {
    crate::host::journal::request_replay()
}

/// Has [`Tracker::heartbeat`] called this often, whether or not records come. It holds for this
/// instance, so [`Tracker::start`] is the place for it; zero ends it.
pub fn set_heartbeat(interval: Duration) {
    crate::host::journal::set_heartbeat(interval.as_secs_f64());
}

/// Follows a run's journal on a thread of its own. Every method has a default; the
/// [first page](crate) has an example.
///
/// Each record arrives at least once. After a [`Retry`](crate::Retry), this instance gets the whole
/// batch again. After any other error or a panic, a new instance starts from the last saved state.
#[allow(unused_variables)]
pub trait Tracker: DeserializeOwned + 'static {
    /// Adds to what `roundpen plugin inspect` shows. The settings are there already.
    fn describe(about: About) -> About {
        about
    }

    /// Checks the settings just read. An error here ends the command before any rank starts.
    /// Files and HTTP work from `start` on.
    fn configure(&mut self) -> Result {
        Ok(())
    }

    /// What to keep: `Some(&mut self.state)`. It is saved between batches, with the position in the
    /// journal, and restored before `start`.
    fn state(&mut self) -> Option<&mut dyn State> {
        None
    }

    /// Opens files or connections. Records that came after the saved state will come again, so
    /// this is the place to cut files back to what that state describes.
    fn start(&mut self, run: &Run) -> Result {
        Ok(())
    }

    /// Takes a batch of records: by default, each through [`Tracker::record`], then a flush.
    fn write(&mut self, records: &[Record]) -> Result {
        records.iter().try_for_each(|record| self.record(record))?;
        self.flush()
    }

    /// Takes one record: by default, through the method of its kind.
    fn record(&mut self, record: &Record) -> Result {
        let at = record.at;
        match &record.body {
            Body::Start => self.journal_start(at),
            Body::Config(values) => self.config(at, values),
            Body::Scalars(values) => self.scalars(at, values),
            Body::Text(text) => self.text(at, text),
            Body::Image(image) => self.image(at, image),
            Body::Histogram(histogram) => self.histogram(at, histogram),
            Body::Table(table) => self.table(at, table),
            Body::Artifact(artifact) => self.artifact(at, artifact),
            Body::Rewind { kept_seq } => self.rewind(at, *kept_seq),
            Body::Finish(status) => self.finish(at, *status),
            Body::Other { .. } => Ok(()),
        }
    }

    /// Takes the journal's first record. It comes again after [`request_replay`], so this is the
    /// place to empty the output.
    fn journal_start(&mut self, at: At) -> Result {
        Ok(())
    }

    /// Takes the run's settings; later ones add to earlier ones.
    fn config(&mut self, at: At, values: &Settings) -> Result {
        Ok(())
    }

    /// Takes numbers, which may be NaN or infinite.
    fn scalars(&mut self, at: At, values: &[(String, f64)]) -> Result {
        Ok(())
    }

    /// Takes a text.
    fn text(&mut self, at: At, text: &Text) -> Result {
        Ok(())
    }

    /// Takes a picture.
    fn image(&mut self, at: At, image: &Image) -> Result {
        Ok(())
    }

    /// Takes a histogram.
    fn histogram(&mut self, at: At, histogram: &Histogram) -> Result {
        Ok(())
    }

    /// Takes a table.
    fn table(&mut self, at: At, table: &Table) -> Result {
        Ok(())
    }

    /// Takes a file.
    fn artifact(&mut self, at: At, artifact: &Artifact) -> Result {
        Ok(())
    }

    /// The run resumed from `at.step`: the records after `kept_seq` are void.
    fn rewind(&mut self, at: At, kept_seq: u64) -> Result {
        Ok(())
    }

    /// This attempt at the run ended. A rewind may follow.
    fn finish(&mut self, at: At, status: Status) -> Result {
        Ok(())
    }

    /// Ends each batch: write or send here what the other methods have gathered.
    fn flush(&mut self) -> Result {
        Ok(())
    }

    /// Comes between batches, as often as [`set_heartbeat`] asks. After a [`Retry`](crate::Retry) it
    /// is not repeated, and holds back no record.
    fn heartbeat(&mut self) -> Result {
        Ok(())
    }

    /// No more records will come to this instance. It is not called after a crash.
    fn close(&mut self) -> Result {
        Ok(())
    }
}
