//! The ranks of a run: c10d's process group, and a watchdog that names a missing rank.

mod liveness;
mod rendezvous;
#[cfg(test)]
mod tests;
mod waiting;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use rendezvous::Connection;
use roundpen_core::array::DType;
use roundpen_core::ranks::{Ranks, Refusal, Rendezvous};
use tch::{Device, Kind, Tensor};
use watchdog::Watchdog;

use crate::arrays::{flat, from_bytes, to_array};
use crate::bridge::distributed::{ProcessGroup, Reducer};
use crate::bridge::transfer::Readback;
use crate::bridge::{List, ops, state};
use crate::errors::readable;
use crate::hardware::RankDevice;

/// A message's first packet: its length, then as much of it as fits. Most need no second.
const PACKET: usize = 1024;
const HEADER: usize = size_of::<u64>();
/// The most bytes that are copied for one broadcast.
const CHUNK: usize = 32 << 20;

/// This rank's connection to the others. Control messages go over Gloo, and tensors on a GPU over
/// NCCL or Gloo. A collective fails, naming the rank, once another has failed or gone missing.
pub struct Group {
    rank: usize,
    count: usize,
    timeout: Duration,
    uses_nccl: bool,
    watchdog: Watchdog,
    process_group: Arc<ProcessGroup>,
}

impl Group {
    /// Collective: meets the other ranks. `device` is what [`crate::Hardware::claim`] gave.
    pub fn connect(rendezvous: &Rendezvous, device: &RankDevice) -> Result<Arc<Self>> {
        silence_c10d(device.device);
        let (connection, process_group) =
            Connection::open(rendezvous, device, None).map_err(readable)?;
        let process_group = Arc::new(process_group);
        let watchdog = Watchdog::start(connection, Arc::downgrade(&process_group))?;
        Ok(Arc::new(Self {
            rank: rendezvous.rank,
            count: rendezvous.ranks,
            timeout: rendezvous.timeout,
            uses_nccl: device.nccl_gpu.is_some(),
            watchdog,
            process_group,
        }))
    }

    /// In place of [`Group::connect`], which then fails with `refusal` on the other ranks. It waits
    /// for them as long as that would.
    pub fn refuse(rendezvous: &Rendezvous, refusal: Refusal) {
        silence_c10d(Device::Cpu);
        if let Err(error) = Connection::open(rendezvous, &RankDevice::CPU, Some(refusal)) {
            tracing::debug!("the rendezvous has ended: {:#}", readable(error));
        }
    }

    /// Collective: the sum of all ranks' `values`, computed on `device`.
    pub fn sum(&self, values: &[f32], device: Device) -> Result<Vec<f32>> {
        let mut tensor = Tensor::f_from_slice(values)?.f_to_device(device)?;
        self.sum_in_place(&mut tensor)?;
        Ok(Vec::try_from(&tensor)?)
    }

    /// Collective: replaces `tensor` by the sum of all ranks', without waiting for a GPU.
    pub(crate) fn sum_in_place(&self, tensor: &mut Tensor) -> Result<()> {
        self.collective(|| self.process_group.sum(tensor))
    }

    /// Collective: overwrites `tensors`, which are on one device, with those of rank `root`.
    pub(crate) fn broadcast_tensors<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        root: usize,
    ) -> Result<()> {
        let (mut small, mut size) = (Vec::new(), 0);
        for tensor in tensors.into_iter().filter(|tensor| tensor.numel() > 0) {
            let mut bytes = flat(tensor)?.f_view_dtype(Kind::Uint8)?;
            if bytes.numel() >= CHUNK / 8 {
                self.collective(|| self.process_group.broadcast(&mut bytes, root))?;
                continue;
            }
            size += bytes.numel();
            small.push(bytes);
            if size >= CHUNK {
                self.broadcast_joined(&std::mem::take(&mut small), root)?;
                size = 0;
            }
        }
        if small.is_empty() { Ok(()) } else { self.broadcast_joined(&small, root) }
    }

    fn broadcast_joined(&self, parts: &[Tensor], root: usize) -> Result<()> {
        let mut joined = Tensor::f_cat(parts, 0)?;
        self.collective(|| self.process_group.broadcast(&mut joined, root))?;
        if self.rank != root {
            let sizes: Vec<i64> = parts.iter().map(|part| part.numel() as i64).collect();
            let received = joined.f_split_with_sizes(&sizes, 0)?;
            ops::copy_each(&parts.iter().collect(), &received.iter().collect())?;
        }
        Ok(())
    }

    /// Waits for numbers that a collective produces on the device.
    pub(crate) fn wait_for(&self, readback: &Readback) -> Result<Vec<f64>> {
        let values = readback.wait(self.timeout).map_err(|error| self.explain(error))?;
        self.check_collectives().map(|()| values)
    }

    /// Fails if a collective on the GPU was aborted, which lets the GPU go on with whatever was in
    /// its buffers. Gloo's collectives fail by themselves.
    pub(crate) fn check_collectives(&self) -> Result<()> {
        if self.uses_nccl { self.check() } else { Ok(()) }
    }

    pub(crate) fn reducer(&self, parameters: &List, bucket_of: &[usize]) -> Result<Reducer> {
        Reducer::open(&self.process_group, parameters, bucket_of)
    }

    /// Runs one collective; if it fails, finds out which rank caused that.
    pub(crate) fn collective<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<T> {
        self.watchdog.enter_collective();
        run().map_err(|error| self.explain(error))
    }

    /// How many collectives this rank has entered; a reduction of gradients counts as one.
    #[cfg(test)]
    pub(crate) fn collectives(&self) -> u64 {
        self.watchdog.collectives()
    }

    fn explain(&self, error: Error) -> Error {
        let error = readable(error);
        tracing::debug!("a collective failed: {error:#}");
        anyhow!(self.watchdog.explain(&format!("{error:#}")))
    }

    /// Concatenates all ranks' `bytes`, which must be equally long.
    fn gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let own = from_bytes(DType::U8, &[bytes.len()], bytes)?;
        let shape = [self.count as i64, bytes.len() as i64];
        let mut all = Tensor::f_empty(shape, (Kind::Uint8, Device::Cpu))?;
        self.collective(|| self.process_group.gather(&own, &mut all))?;
        Ok(to_array(&all)?.into_bytes())
    }

    /// Overwrites `bytes` with the main rank's.
    fn broadcast_in_place(&self, bytes: &mut [u8]) -> Result<()> {
        let mut tensor = from_bytes(DType::U8, &[bytes.len()], bytes)?;
        self.collective(|| self.process_group.broadcast(&mut tensor, 0))?;
        Ok(tensor.f_copy_data_u8(bytes, bytes.len())?)
    }
}

/// Stops c10d from logging each lost connection with a backtrace. NCCL's errors are useful, and stay.
fn silence_c10d(device: Device) {
    if std::env::var_os("TORCH_CPP_LOG_LEVEL").is_none() {
        state::silence_log(device.is_cuda());
    }
}

/// The first packet of `message`, and the rest of it.
fn pack(message: &[u8]) -> (Vec<u8>, &[u8]) {
    let (first, rest) = message.split_at(message.len().min(PACKET - HEADER));
    let mut packet = [&(message.len() as u64).to_le_bytes(), first].concat();
    packet.resize(PACKET, 0);
    (packet, rest)
}

/// The start of a message, and how many bytes are still to come.
fn unpack(packet: &[u8]) -> (Vec<u8>, usize) {
    let length = packet.first_chunk().map_or(0, |header| u64::from_le_bytes(*header) as usize);
    let here = length.min(PACKET - HEADER);
    (packet[HEADER..][..here].to_vec(), length - here)
}

impl Ranks for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.count
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (packet, rest) = pack(message);
        let (mut messages, missing): (Vec<_>, Vec<_>) =
            self.gather(&packet)?.chunks(PACKET).map(unpack).unzip();
        let longest = missing.iter().copied().max().unwrap_or(0);
        if longest > 0 {
            let mut padded = rest.to_vec();
            padded.resize(longest, 0);
            for (rank, rest) in self.gather(&padded)?.chunks(longest).enumerate() {
                messages[rank].extend(&rest[..missing[rank]]);
            }
        }
        Ok(messages)
    }

    fn broadcast(&self, mut message: Vec<u8>) -> Result<Vec<u8>> {
        let (mut packet, _) = pack(&message);
        self.broadcast_in_place(&mut packet)?;
        let (start, missing) = unpack(&packet);
        let here = start.len();
        if self.rank != 0 {
            message = start;
            message.resize(here + missing, 0);
        }
        message[here..].chunks_mut(CHUNK).try_for_each(|chunk| self.broadcast_in_place(chunk))?;
        Ok(message)
    }

    fn note_place(&self, activity: &'static str, step: u64) {
        self.watchdog.note_place(activity, step);
    }

    fn check(&self) -> Result<()> {
        self.watchdog.root_cause().map_or(Ok(()), |root_cause| Err(anyhow!(root_cause)))?;
        self.process_group.check().map_err(|error| self.explain(error))
    }

    fn fail(&self, cause: &str) -> Option<String> {
        // A collective in the model's own code lost a peer or timed out. The watchdog can find out
        // which rank caused that.
        if cause.contains("gloo/transport") {
            self.watchdog.enter_collective();
            return Some(self.watchdog.explain(cause));
        }
        self.watchdog.fail(cause)
    }
}
