//! Reads a file of any size from its start, in bounded memory.

use roundpen_sdk::prelude::*;

const CHUNK: u64 = 1 << 20;

/// A reader of one file in the plugin's folder.
pub struct FileReader<'a> {
    path: &'a str,
    buffer: Vec<u8>,
    used: usize,
    offset: u64,
}

impl<'a> FileReader<'a> {
    /// A reader at the start of `path`.
    pub fn new(path: &'a str) -> Self {
        Self { path, buffer: Vec::new(), used: 0, offset: 0 }
    }

    /// How many bytes have been taken or skipped.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The next `count` bytes, or `None` if the file has fewer.
    pub fn take(&mut self, count: usize) -> Result<Option<&[u8]>> {
        while self.buffer.len() - self.used < count {
            self.buffer.drain(..std::mem::take(&mut self.used));
            let more = files::read_at(self.path, self.offset + self.buffer.len() as u64, CHUNK)?;
            if more.is_empty() {
                return Ok(None);
            }
            self.buffer.extend_from_slice(&more);
        }
        self.used += count;
        self.offset += count as u64;
        Ok(Some(&self.buffer[self.used - count..self.used]))
    }

    /// Passes over `count` bytes.
    pub fn skip(&mut self, count: u64) {
        self.used += count.min((self.buffer.len() - self.used) as u64) as usize;
        self.offset = self.offset.saturating_add(count);
    }
}
