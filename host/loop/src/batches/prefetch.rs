//! Reads batches ahead of the loop, on a thread of their own.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use roundpen_core::data::Staged;

/// How many chunks of batches are read ahead of the loop.
const CHUNKS_AHEAD: usize = 3;
// Taking a chunk wakes the thread, which costs a small step 2%. So batches share one, until it has
// this many bytes or has taken this long to read.
const CHUNK_BYTES: usize = 1 << 20;
const CHUNK_TIME: Duration = Duration::from_millis(1);

/// A batch, with the number of samples that are used up after it.
type Fetched = (Result<Staged>, usize);

/// The order of the fields matters: dropping the receiver ends the thread, which is then joined.
pub(super) struct Prefetch {
    chunk: std::vec::IntoIter<Fetched>,
    chunks: Receiver<Vec<Fetched>>,
    _thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // The dataset may be reloaded next, so nothing must be reading it.
        self.0.take().map(JoinHandle::join);
    }
}

impl Prefetch {
    /// Calls `batches` on the new thread, and reads what it gives.
    pub fn start<I: Iterator<Item = Fetched>>(
        batches: impl FnOnce() -> I + Send + 'static,
    ) -> Result<Self> {
        let (sender, chunks) = sync_channel(CHUNKS_AHEAD);
        let thread = std::thread::Builder::new().name("data".into()).spawn(move || {
            let mut batches = batches().fuse();
            while let Some(chunk) = read_chunk(&mut batches)
                && sender.send(chunk).is_ok()
            {}
        })?;
        Ok(Self { chunk: Vec::new().into_iter(), chunks, _thread: JoinOnDrop(Some(thread)) })
    }

    pub fn next(&mut self) -> Result<Fetched> {
        loop {
            if let Some(fetched) = self.chunk.next() {
                return Ok(fetched);
            }
            let chunk = self.chunks.recv().context("the thread that reads data has ended")?;
            self.chunk = chunk.into_iter();
        }
    }
}

/// The next few batches, laid out so that the engine need not copy them.
fn read_chunk(batches: impl Iterator<Item = Fetched>) -> Option<Vec<Fetched>> {
    let (mut chunk, mut bytes, began) = (Vec::new(), 0, Instant::now());
    for (mut batch, used) in batches {
        for (_, array) in batch.iter_mut().flat_map(|staged| &mut staged.batch.tensors) {
            array.align();
            bytes += array.bytes().len();
        }
        chunk.push((batch, used));
        if bytes >= CHUNK_BYTES || began.elapsed() >= CHUNK_TIME {
            break;
        }
    }
    (!chunk.is_empty()).then_some(chunk)
}
