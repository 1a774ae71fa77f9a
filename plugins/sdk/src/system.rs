//! Time, randomness and granted environment variables. On `wasm32-unknown-unknown`, `std::time`
//! and `std::env` do not work; use these instead.

use std::time::Duration;

use crate::{Error, Result, host};

/// Seconds since 1970. For a scheduler it is always 0.
pub fn now() -> f64 {
    host::system::now()
}

/// Waits. The time counts against the call's deadline.
pub fn sleep(time: Duration) {
    host::system::sleep(time.as_secs_f64());
}

/// A number from 0 up to 1. A scheduler's are the same on every rank, and after a resume.
pub fn random() -> f64 {
    (random_bits() >> 11) as f64 / (1_u64 << 53) as f64
}

/// 64 random bits. A scheduler's are the same on every rank, and after a resume.
pub fn random_bits() -> u64 {
    host::system::random_bits()
}

/// An environment variable, if it is set. Without a grant, the error names the grant to add.
pub fn env(name: &str) -> Result<Option<String>> {
    host::system::variable(name).map_err(Error::msg)
}

/// An environment variable, if it is granted, set and not empty.
pub fn env_if_granted(name: &str) -> Option<String> {
    // Asking for a variable that is set but not granted would bring a warning.
    host::system::check_grant("env", name).ok()?;
    env(name).ok().flatten().filter(|value| !value.is_empty())
}

/// Fails, naming the grant to add, unless the origin of `url` is granted. In `configure`, this
/// turns a missing grant into an error before the run starts.
pub fn require_http(url: &str) -> Result {
    host::system::check_grant("http", url).map_err(Error::msg)
}

/// Like [`require_http`], for a hook's `grant = { tensors = true }`.
pub fn require_tensors() -> Result {
    host::system::check_grant("tensors", "").map_err(Error::msg)
}

/// Like [`require_http`], for a hook's `grant = { checkpoints = true }`.
pub fn require_checkpoints() -> Result {
    host::system::check_grant("checkpoints", "").map_err(Error::msg)
}
