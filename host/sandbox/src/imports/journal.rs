//! The `journal` interface.

use crate::bindings::journal;
use crate::host::{Answer, Host};

impl journal::Host for Host {
    fn read_attachment(&mut self, seq: u64, offset: u64, length: u64) -> Answer<Vec<u8>> {
        Ok(self.attachments.open(seq).and_then(|file| self.read_part(&file, offset, length)))
    }

    fn request_replay(&mut self) -> wasmtime::Result<Option<u64>> {
        Ok(self.replay.request())
    }
}
