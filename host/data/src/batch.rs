//! What the datasets share in building a batch.

use anyhow::{Context, Result, ensure};

/// The label that PyTorch's losses ignore.
pub const IGNORE_INDEX: i64 = -100;

/// Fails unless each of `indices` is within a dataset of `length` samples.
pub fn check_indices(indices: &[usize], length: usize) -> Result<()> {
    ensure!(indices.iter().all(|&index| index < length), "a row is beyond the set's end");
    Ok(())
}

/// An empty buffer with room for `size` bytes. The size comes from the user's data, so running out
/// of memory is an error and does not abort the process.
pub fn buffer(size: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let reserved = bytes.try_reserve_exact(size).ok();
    reserved.with_context(|| {
        format!(
            "there is no memory for a batch of {} MiB; lower batch_size, or use smaller samples",
            size >> 20
        )
    })?;
    Ok(bytes)
}

/// As [`buffer`], filled with zeros.
pub fn zeroed_buffer(size: usize) -> Result<Vec<u8>> {
    let mut bytes = buffer(size)?;
    bytes.resize(size, 0);
    Ok(bytes)
}
