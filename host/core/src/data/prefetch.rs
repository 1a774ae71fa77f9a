//! Reads batches ahead of the loop, on a thread of their own.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Staged;

/// Parcels that wait for the loop.
const AHEAD: usize = 3;
// Taking a parcel wakes the thread, which costs a small step 2%. So batches share one, until it has
// this many bytes or has taken this long to read.
const PARCEL_BYTES: usize = 1 << 20;
const PARCEL_TIME: Duration = Duration::from_millis(1);

/// A batch, with the number of rows that are used up after it.
type Fetched = (Result<Staged>, usize);

/// Fields drop in order: with nobody to take its batches the thread ends, and is then waited for.
pub(super) struct Prefetch {
    parcel: std::vec::IntoIter<Fetched>,
    parcels: Receiver<Vec<Fetched>>,
    _thread: Joining,
}

struct Joining(Option<JoinHandle<()>>);

impl Drop for Joining {
    fn drop(&mut self) {
        // The set may be reloaded next, so nothing must be reading it.
        self.0.take().map(JoinHandle::join);
    }
}

impl Prefetch {
    /// Calls `batches` on the new thread, and reads what it gives.
    pub fn start<I: Iterator<Item = Fetched>>(
        batches: impl FnOnce() -> I + Send + 'static,
    ) -> Result<Self> {
        let (sender, parcels) = sync_channel(AHEAD);
        let thread = std::thread::Builder::new().name("data".into()).spawn(move || {
            let mut batches = batches().fuse();
            while let Some(parcel) = pack(&mut batches)
                && sender.send(parcel).is_ok()
            {}
        })?;
        Ok(Self { parcel: Vec::new().into_iter(), parcels, _thread: Joining(Some(thread)) })
    }

    pub fn next(&mut self) -> Result<Fetched> {
        loop {
            if let Some(fetched) = self.parcel.next() {
                return Ok(fetched);
            }
            let parcel = self.parcels.recv().context("the thread that reads data has ended")?;
            self.parcel = parcel.into_iter();
        }
    }
}

/// The next few batches, laid out so that the engine need not copy them.
fn pack(batches: impl Iterator<Item = Fetched>) -> Option<Vec<Fetched>> {
    let (mut parcel, mut bytes, began) = (Vec::new(), 0, Instant::now());
    for (mut batch, used) in batches {
        for (_, array) in batch.iter_mut().flat_map(|staged| &mut staged.batch.tensors) {
            array.align();
            bytes += array.bytes().len();
        }
        parcel.push((batch, used));
        if bytes >= PARCEL_BYTES || began.elapsed() >= PARCEL_TIME {
            break;
        }
    }
    (!parcel.is_empty()).then_some(parcel)
}
