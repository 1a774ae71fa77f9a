//! The `journal` interface.

use std::time::Duration;

use crate::bindings::journal;
use crate::host::{Answer, Host};

impl journal::Host for Host {
    fn read_attachment(&mut self, seq: u64, offset: u64, length: u64) -> Answer<Vec<u8>> {
        Ok(self.attachments.open(seq).and_then(|file| self.read_part(&file, offset, length)))
    }

    fn request_replay(&mut self) -> wasmtime::Result<Option<u64>> {
        Ok(self.replay.request())
    }

    fn set_heartbeat(&mut self, seconds: f64) -> wasmtime::Result<()> {
        self.heartbeat = Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero());
        Ok(())
    }
}
