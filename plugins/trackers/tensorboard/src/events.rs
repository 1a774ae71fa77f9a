//! The event files of a run: one for each attempt.

use crc::{CRC_32_ISCSI, Crc, Table};
use roundpen_sdk::prelude::*;
use roundpen_support::Scan;
use roundpen_support::proto::Message;

static CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);

const PREFIX: &str = "events.out.tfevents.";

/// Each event begins with its record's `seq` in a field that TensorBoard does not know and passes
/// over. A rewind finds its place by that.
const SEQ_FIELD: u32 = 2047;
/// A frame's length and checksum, and the key of that field.
const BEFORE_SEQ: usize = 8 + 4 + 2;

#[derive(Default, Serialize, Deserialize)]
pub struct EventFiles {
    /// In the order in which readers take them; the last one grows.
    names: Vec<String>,
    /// The seconds in the last name.
    began: u64,
    /// The bytes in the last file.
    length: u64,
    #[serde(skip)]
    pending: Vec<u8>,
}

impl EventFiles {
    /// Cuts the files back to this state. The same records then give the same bytes, so a running
    /// TensorBoard notices nothing.
    pub fn drop_unsaved(&mut self) -> Result {
        let is_ours = |name: &String| name.starts_with(PREFIX) && name.contains(".roundpen.");
        for name in files::list("")?.iter().filter(|name| is_ours(name)) {
            if !self.names.contains(name) {
                files::remove(name)?;
            }
        }
        self.names.last().map_or(Ok(()), |last| files::truncate(last, self.length))
    }

    /// Adds an event with these summary values.
    pub fn add(&mut self, at: At, values: impl IntoIterator<Item = Message>) {
        if self.names.is_empty() {
            self.begin_file(at, at.step);
        }
        self.frame(event(at, at.step).bytes(5, Message::new().each(1, values)));
    }

    /// Removes the void events, and begins a file that tells a running TensorBoard to forget them.
    pub fn rewind(&mut self, at: At, kept_seq: u64) -> Result {
        self.flush()?;
        for name in self.names.iter().rev() {
            let kept = length_up_to(name, kept_seq)?;
            // An empty file stays, since a reader may be watching it.
            files::truncate(name, kept)?;
            if kept > 0 {
                break;
            }
        }
        self.begin_file(at, at.step + 1);
        Ok(())
    }

    pub fn spill(&mut self) -> Result {
        if self.pending.len() < 1 << 20 { Ok(()) } else { self.flush() }
    }

    pub fn flush(&mut self) -> Result {
        let bytes = std::mem::take(&mut self.pending);
        self.length += bytes.len() as u64;
        self.names.last().map_or(Ok(()), |last| files::append(last, bytes))
    }

    fn begin_file(&mut self, at: At, first_step: u64) {
        // The name must sort last, even if this attempt's clock is behind.
        self.began = self.began.max(at.time as u64);
        self.names.push(format!("{PREFIX}{:010}.roundpen.{:012}", self.began, at.seq));
        self.length = 0;
        self.frame(event(at, 0).bytes(3, "brain.Event:2"));
        // A session's START drops the points from its step on. One reader ignores a run's first.
        self.frame(event(at, first_step).bytes(7, Message::new().integer(1, 1)));
    }

    fn frame(&mut self, event: Message) {
        let length = (event.as_ref().len() as u64).to_le_bytes();
        for part in [&length, event.as_ref()] {
            let checksum = CRC.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8);
            self.pending.extend_from_slice(part);
            self.pending.extend(checksum.to_le_bytes());
        }
    }
}

fn event(at: At, step: u64) -> Message {
    Message::new().fixed64(SEQ_FIELD, at.seq).double(1, at.time).integer(2, step)
}

/// How many bytes of a file hold the records up to `seq`.
fn length_up_to(name: &str, seq: u64) -> Result<u64> {
    if files::size(name)?.is_none() {
        return Ok(0);
    }
    let mut scan = Scan::new(name);
    loop {
        let start = scan.offset();
        let Some(head) = scan.take(BEFORE_SEQ + 8)? else { return Ok(start) };
        let length = u64::from_le_bytes(head[..8].try_into()?);
        if u64::from_le_bytes(head[BEFORE_SEQ..].try_into()?) > seq {
            return Ok(start);
        }
        // The rest of the event, and its checksum.
        scan.skip(length.saturating_sub(2 + 8).saturating_add(4));
    }
}
