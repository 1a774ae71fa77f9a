//! libtorch's global state: `state.cpp`, `version.cpp` and `allocator.cpp`.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use roundpen_core::config::TrainerConfig;
use tch::Device;

use super::{Outcome, gpu};

/// `Switches` in `state.cpp`.
#[repr(C)]
struct Switches {
    deterministic: bool,
    matmul_tf32: bool,
    cudnn_tf32: bool,
    cudnn_benchmark: bool,
    warn_on_sync: bool,
}

type Warn = unsafe extern "C" fn(file: *const c_char, line: u32, message: *const c_char);

unsafe extern "C" {
    safe fn rp_torch_version() -> *const c_char;
    safe fn rp_configure(gpu: c_int, switches: Switches, warn: Warn) -> Outcome;
    safe fn rp_use_huge_pages(min_bytes: usize);
    safe fn rp_set_log_level(level: c_int);
    safe fn rp_seed(gpu: c_int, seed: u64) -> Outcome;
    safe fn rp_autocast(gpu: c_int, enabled: bool, bfloat16: bool) -> Outcome;
}

/// The version of the libtorch headers that the bridge was compiled with.
pub fn torch_version() -> String {
    // SAFETY: it is a string literal.
    unsafe { CStr::from_ptr(rp_torch_version()) }.to_string_lossy().into_owned()
}

/// Sets libtorch's global switches, makes `device` this thread's, and logs this thread's warnings.
pub fn configure(device: Device, config: &TrainerConfig) -> Result<()> {
    rp_configure(gpu(device), Switches::of(config), log_warning).result()
}

impl Switches {
    fn of(config: &TrainerConfig) -> Self {
        Self {
            deterministic: config.deterministic,
            matmul_tf32: config.tf32.unwrap_or(false),
            cudnn_tf32: config.tf32.unwrap_or(true),
            cudnn_benchmark: config.cudnn_benchmark,
            warn_on_sync: config.warn_on_sync,
        }
    }
}

/// Logs each of libtorch's warnings once, as Python does. Those of `warn_on_sync` are there to be
/// counted, and so are logged every time.
unsafe extern "C" fn log_warning(file: *const c_char, line: u32, message: *const c_char) {
    static LOGGED: Mutex<BTreeSet<(CString, u32)>> = Mutex::new(BTreeSet::new());
    // SAFETY: the bridge lends two strings that end in NUL.
    let (file, message) = unsafe { (CStr::from_ptr(file), CStr::from_ptr(message)) };
    let is_new = LOGGED.lock().unwrap_or_else(PoisonError::into_inner).insert((file.into(), line));
    let message = message.to_string_lossy();
    if is_new || message.contains("called a synchronizing CUDA operation") {
        tracing::warn!("libtorch: {}", message.trim_end());
    }
}

/// Keeps libtorch from writing warnings to stderr, and errors too unless `keep_errors`.
pub fn silence_log(keep_errors: bool) {
    rp_set_log_level(if keep_errors { 2 } else { 3 });
}

/// Seeds the random operators of the CPU and of `device`.
pub fn seed(device: Device, seed: u64) -> Result<()> {
    rp_seed(gpu(device), seed).result()
}

/// Keeps autocast on in this thread until it is dropped.
pub struct Autocast(Device);

impl Autocast {
    pub fn enter(device: Device, bfloat16: bool) -> Result<Self> {
        rp_autocast(gpu(device), true, bfloat16).result().map(|()| Self(device))
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        // Turning it off cannot fail where turning it on did not.
        let _ = rp_autocast(gpu(self.0), false, false).result();
    }
}

/// From now on, asks for huge pages under each new CPU tensor of `min_bytes` or more.
pub fn use_huge_pages(min_bytes: usize) {
    rp_use_huge_pages(min_bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tf32_is_as_in_pytorch_unless_it_is_set() {
        for (tf32, expected) in
            [(None, (false, true)), (Some(false), (false, false)), (Some(true), (true, true))]
        {
            let switches = Switches::of(&TrainerConfig { tf32, ..TrainerConfig::default() });
            assert_eq!((switches.matmul_tf32, switches.cudnn_tf32), expected);
        }
    }
}
