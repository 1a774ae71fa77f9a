//! The event files of a run: one for each attempt.

use crc::{CRC_32_ISCSI, Crc, Table};
use roundpen_sdk::prelude::*;
use roundpen_support::FileReader;
use roundpen_support::proto::Message;

use crate::summary;

static CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);

const PREFIX: &str = "events.out.tfevents.";

/// Each event begins with its record's `seq` in a field that TensorBoard does not know and passes
/// over. A rewind finds its place by that.
const SEQ_FIELD: u32 = 2047;
/// A frame's length and the checksum of that.
const FRAME_HEAD: usize = 8 + 4;
/// Those, and the key of that field.
const BEFORE_SEQ: usize = FRAME_HEAD + 2;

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
    /// Whether the files hold all that this state has written.
    pub fn is_intact(&self) -> Result<bool> {
        let sizes = self.names.iter().map(|name| files::size(name)).collect::<Result<Vec<_>>>()?;
        Ok(!sizes.contains(&None) && sizes.last().is_none_or(|&last| last >= Some(self.length)))
    }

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
        self.add_summary(at, |summary| summary.each(1, values));
    }

    /// Like [`EventFiles::add`], without an allocation: nearly all records are scalars.
    pub fn add_scalars(&mut self, at: At, values: &[(String, f64)]) {
        self.add_summary(at, |all| {
            values.iter().fold(all, |all, (name, value)| {
                all.nested(1, |one| summary::scalar(one, name, *value))
            })
        });
    }

    fn add_summary(&mut self, at: At, fill: impl FnOnce(Message) -> Message) {
        if self.names.is_empty() {
            self.begin_file(at, at.step);
        }
        self.add_event(at, at.step, |event| event.nested(5, fill));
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

    pub fn write_if_large(&mut self) -> Result {
        if self.pending.len() < 1 << 20 { Ok(()) } else { self.flush() }
    }

    pub fn flush(&mut self) -> Result {
        if let Some(last) = self.names.last().filter(|_| !self.pending.is_empty()) {
            files::append(last, &self.pending)?;
            self.length += self.pending.len() as u64;
            self.pending.clear();
        }
        Ok(())
    }

    fn begin_file(&mut self, at: At, first_step: u64) {
        // The name must sort last, even if this attempt's clock is behind.
        self.began = self.began.max(at.time as u64);
        self.names.push(format!("{PREFIX}{:010}.roundpen.{:012}", self.began, at.seq));
        self.length = 0;
        self.add_event(at, 0, |event| event.bytes(3, "brain.Event:2"));
        // A session's START drops the points from its step on. One reader ignores a run's first.
        self.add_event(at, first_step, |event| event.nested(7, |log| log.integer(1, 1)));
    }

    /// Frames an event, to which `fill` adds its content.
    fn add_event(&mut self, at: At, step: u64, fill: impl FnOnce(Message) -> Message) {
        let head = self.pending.len();
        let start = head + FRAME_HEAD;
        self.pending.resize(start, 0);
        let event = Message::after(std::mem::take(&mut self.pending));
        let event = event.fixed64(SEQ_FIELD, at.seq).double(1, at.time).integer(2, step);
        self.pending = fill(event).into();

        let length = ((self.pending.len() - start) as u64).to_le_bytes();
        self.pending[head..head + 8].copy_from_slice(&length);
        self.pending[head + 8..start].copy_from_slice(&checksum(&length));
        self.pending.extend(checksum(&self.pending[start..]));
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    CRC.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// How many bytes of a file hold the records up to `seq`.
fn length_up_to(name: &str, seq: u64) -> Result<u64> {
    if files::size(name)?.is_none() {
        return Ok(0);
    }
    let mut reader = FileReader::new(name);
    loop {
        let start = reader.offset();
        let Some(head) = reader.take(BEFORE_SEQ + 8)? else { return Ok(start) };
        let length = u64::from_le_bytes(head[..8].try_into()?);
        if u64::from_le_bytes(head[BEFORE_SEQ..].try_into()?) > seq {
            return Ok(start);
        }
        // The rest of the event, and its checksum.
        reader.skip(length.saturating_sub(2 + 8).saturating_add(4));
    }
}
