//! c10d's store, process group and reducer: `store.cpp`, `group.cpp`, `nccl.cpp` and `reducer.cpp`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use tch::{Device, Tensor};
use torch_sys::C_tensor;

use super::{List, NewTensor, Outcome, RawList, Text, gpu, pointer};

type Handle = *mut c_void;
type Name = *const c_char;

unsafe extern "C" {
    fn rp_store_open(
        host: Name,
        port: u16,
        serves: bool,
        listener: c_int,
        timeout_ms: i64,
        out: &mut Handle,
    ) -> Outcome;
    fn rp_store_close(store: Handle) -> Outcome;
    fn rp_store_set(store: Handle, key: Name, value: Name) -> Outcome;
    fn rp_store_get(store: Handle, key: Name, out: &mut Text) -> Outcome;
    fn rp_store_claim(store: Handle, key: Name, value: Name, out: &mut Text) -> Outcome;
    fn rp_store_add(store: Handle, key: Name, amount: i64, out: &mut i64) -> Outcome;

    fn rp_group_open(
        store: Handle,
        prefix: Name,
        rank: c_int,
        ranks: c_int,
        interface_or_address: Name,
        is_interface: bool,
        timeout_ms: i64,
        gpu: c_int,
        use_nccl: bool,
        out: &mut Handle,
    ) -> Outcome;
    fn rp_group_shut_down(group: Handle) -> Outcome;
    safe fn rp_find_nccl() -> Outcome;
    fn rp_group_check(group: Handle) -> Outcome;
    fn rp_group_close(group: Handle) -> Outcome;
    fn rp_group_abandon(group: Handle) -> Outcome;
    fn rp_group_sum(group: Handle, tensor: *const C_tensor) -> Outcome;
    fn rp_group_broadcast(group: Handle, tensor: *const C_tensor, root: c_int) -> Outcome;
    fn rp_group_gather(group: Handle, local: *const C_tensor, all: *const C_tensor) -> Outcome;

    fn rp_reducer_open(
        group: Handle,
        parameters: RawList,
        bucket_of: *const usize,
        out: &mut Handle,
    ) -> Outcome;
    fn rp_reducer_close(reducer: Handle) -> Outcome;
    fn rp_reducer_begin(reducer: Handle, loss: *const C_tensor) -> Outcome;
    fn rp_reducer_finish(reducer: Handle, values: *const C_tensor, out: &mut NewTensor) -> Outcome;
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn milliseconds(duration: Duration) -> i64 {
    duration.as_millis().clamp(1, i32::MAX as u128) as i64
}

/// A connection to c10d's `TCPStore`, and perhaps its server. A call blocks for as long as the
/// server is frozen.
pub struct Store(Handle);

// SAFETY: `TCPStore` locks around each request.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

impl Store {
    /// Takes over `listener`, a listening socket, if it serves.
    pub fn open(
        (host, port): (&str, u16),
        serves: bool,
        listener: Option<i32>,
        timeout: Duration,
    ) -> Result<Self> {
        let (host, listener, mut out) = (c_string(host), listener.unwrap_or(-1), null_mut());
        // SAFETY: the string outlives the call.
        unsafe {
            rp_store_open(host.as_ptr(), port, serves, listener, milliseconds(timeout), &mut out)
        }
        .result()?;
        Ok(Self(out))
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        // SAFETY: the store is open, and the strings outlive the call.
        unsafe { rp_store_set(self.0, c_string(key).as_ptr(), c_string(value).as_ptr()) }.result()
    }

    pub fn get(&self, key: &str) -> Result<Option<String>> {
        let mut out = Text::NONE;
        // SAFETY: the store is open, and the string outlives the call.
        unsafe { rp_store_get(self.0, c_string(key).as_ptr(), &mut out) }.result()?;
        Ok(out.take())
    }

    /// Sets `key` unless it is set, and gives its value.
    pub fn claim(&self, key: &str, value: &str) -> Result<String> {
        let (key, value, mut out) = (c_string(key), c_string(value), Text::NONE);
        // SAFETY: the store is open, and the strings outlive the call.
        unsafe { rp_store_claim(self.0, key.as_ptr(), value.as_ptr(), &mut out) }.result()?;
        Ok(out.take().unwrap_or_default())
    }

    /// Adds to a counter, and gives its new value.
    pub fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let mut out = 0;
        // SAFETY: the store is open, and the string outlives the call.
        unsafe { rp_store_add(self.0, c_string(key).as_ptr(), amount, &mut out) }.result()?;
        Ok(out)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this.
        let _ = unsafe { rp_store_close(self.0) }.result();
    }
}

/// Where Gloo listens for other ranks.
pub enum Listen {
    Interface(String),
    Address(std::net::IpAddr),
}

/// Fails unless the libraries that are loaded have an NCCL backend.
pub fn find_nccl() -> Result<()> {
    rp_find_nccl().result()
}

/// c10d's process group.
pub struct ProcessGroup {
    handle: Handle,
    abandoned: AtomicBool,
    shut_down: Once,
}

// SAFETY: c10d's backends and the bridge's `Waiter` lock their own state.
unsafe impl Send for ProcessGroup {}
// SAFETY: as above.
unsafe impl Sync for ProcessGroup {}

impl ProcessGroup {
    /// Collective: connects the ranks, with keys under `prefix`.
    pub fn open(
        store: &Store,
        prefix: &str,
        (rank, ranks): (usize, usize),
        listen: &Listen,
        timeout: Duration,
        device: Device,
        use_nccl: bool,
    ) -> Result<Self> {
        let (interface_or_address, is_interface) = match listen {
            Listen::Interface(name) => (c_string(name), true),
            Listen::Address(address) => (c_string(&address.to_string()), false),
        };
        let mut handle = null_mut();
        // SAFETY: the store is open and C++ keeps its own reference; the strings outlive the call.
        let outcome = unsafe {
            rp_group_open(
                store.0,
                c_string(prefix).as_ptr(),
                rank.try_into()?,
                ranks.try_into()?,
                interface_or_address.as_ptr(),
                is_interface,
                milliseconds(timeout),
                gpu(device),
                use_nccl,
                &mut handle,
            )
        };
        outcome.result()?;
        Ok(Self { handle, abandoned: AtomicBool::new(false), shut_down: Once::new() })
    }

    /// Ends every wait for a collective with an error, now and later.
    pub fn abandon(&self) {
        if !self.abandoned.swap(true, Ordering::SeqCst) {
            // SAFETY: the group is open.
            let _ = unsafe { rp_group_abandon(self.handle) }.result();
        }
    }

    /// Fails once NCCL has given up on a collective.
    pub fn check(&self) -> Result<()> {
        // SAFETY: the group is open.
        unsafe { rp_group_check(self.handle) }.result()
    }

    /// Stops the threads that use a GPU, which must not outlive CUDA.
    pub fn shut_down(&self) {
        if !self.abandoned.load(Ordering::SeqCst) {
            // SAFETY: the group is open.
            self.shut_down.call_once(|| drop(unsafe { rp_group_shut_down(self.handle) }.result()));
        }
    }

    pub fn sum(&self, tensor: &mut Tensor) -> Result<()> {
        // SAFETY: the group is open, and an unfinished collective keeps its own reference.
        unsafe { rp_group_sum(self.handle, tensor.as_ptr()) }.result()
    }

    pub fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        // SAFETY: as in `sum`.
        unsafe { rp_group_broadcast(self.handle, tensor.as_ptr(), root.try_into()?) }.result()
    }

    /// Fills `all`, which has one row for each rank, with each rank's `local`.
    pub fn gather(&self, local: &Tensor, all: &mut Tensor) -> Result<()> {
        // SAFETY: as in `sum`.
        unsafe { rp_group_gather(self.handle, local.as_ptr(), all.as_ptr()) }.result()
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.shut_down();
        // Closing waits for unfinished collectives, so an abandoned group is left open.
        if !*self.abandoned.get_mut() {
            // SAFETY: nothing uses the handle after this; reducers keep their own references.
            let _ = unsafe { rp_group_close(self.handle) }.result();
        }
    }
}

/// c10d's Reducer.
pub struct Reducer(Handle);

impl Reducer {
    /// The last of `parameters` is the tail, and is in the last bucket.
    pub fn open(group: &ProcessGroup, parameters: &List, bucket_of: &[usize]) -> Result<Self> {
        ensure!(!bucket_of.is_empty() && bucket_of.len() == parameters.0.len());
        let mut out = null_mut();
        // SAFETY: there is a bucket for each parameter, and C++ keeps its own references.
        unsafe { rp_reducer_open(group.handle, parameters.raw(), bucket_of.as_ptr(), &mut out) }
            .result()?;
        Ok(Self(out))
    }

    /// Starts a reduction, which the backward pass of `loss`, if there is one, carries on.
    pub fn begin(&mut self, loss: Option<&Tensor>) -> Result<()> {
        // SAFETY: the reducer is open, and the tensor is borrowed for the call.
        unsafe { rp_reducer_begin(self.0, pointer(loss)) }.result()
    }

    /// Ends the reduction, and gives the sum of all ranks' `values`, valid until the next one.
    pub fn finish(&mut self, values: &Tensor) -> Result<Tensor> {
        // SAFETY: as in `begin`.
        NewTensor::from(|out| unsafe { rp_reducer_finish(self.0, values.as_ptr(), out) })
    }
}

impl Drop for Reducer {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this.
        let _ = unsafe { rp_reducer_close(self.0) }.result();
    }
}
