//! Streams over open files. They read and write at once, so a plugin never waits for one.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use wasmtime_wasi::async_trait;
use wasmtime_wasi::p2::{InputStream, OutputStream, Pollable, StreamError, StreamResult};

use crate::host::plugin_dir::SharedDir;
use crate::host::plugin_dir::open_files::OpenFile;

/// The most that one read gives, and that one write should carry.
pub const CHUNK: usize = 1 << 16;

pub fn read_at(open: &OpenFile, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length.min(CHUNK as u64) as usize];
    let count = open.file.read_at(&mut bytes, offset)?;
    bytes.truncate(count);
    Ok(bytes)
}

fn failed(error: io::Error) -> StreamError {
    StreamError::LastOperationFailed(error.into())
}

pub struct FileReader {
    pub open: Arc<OpenFile>,
    pub offset: u64,
}

#[async_trait]
impl Pollable for FileReader {
    async fn ready(&mut self) {}
}

impl InputStream for FileReader {
    fn read(&mut self, length: usize) -> StreamResult<Bytes> {
        let bytes = read_at(&self.open, self.offset, length as u64).map_err(failed)?;
        self.offset += bytes.len() as u64;
        if bytes.is_empty() && length > 0 { Err(StreamError::Closed) } else { Ok(bytes.into()) }
    }
}

pub struct FileWriter {
    pub dir: SharedDir,
    pub open: Arc<OpenFile>,
    /// `None` appends.
    pub offset: Option<u64>,
}

#[async_trait]
impl Pollable for FileWriter {
    async fn ready(&mut self) {}
}

impl OutputStream for FileWriter {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let Self { dir, open, offset } = self;
        dir.with(&open.path(), |dir| dir.write_at(open, &bytes, *offset))
            .map_err(|fault| StreamError::Trap(fault.into()))?
            .map_err(|error| failed(error.into()))?;
        *offset = offset.map(|offset| offset + bytes.len() as u64);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(CHUNK)
    }
}
