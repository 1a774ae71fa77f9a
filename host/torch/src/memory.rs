//! How a rank takes memory from the system, and when it gives it back.

use std::{io, thread};

use memmap2::MmapMut;

use crate::bridge::state;

/// The largest block that glibc can be told to take from its heap, and not to map anew.
const LARGEST_BLOCK: i32 = 32 << 20;
const KEPT_FREE: i32 = 128 << 20;
const LARGEST_PAGE: usize = 64 << 10;
/// How many threads copy one block, at most. More would only queue for the kernel's locks.
const MAX_COPY_THREADS: usize = 4;
/// Variables through which the user has chosen already.
const USER_SETTINGS: [&str; 3] =
    ["GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"];

/// Keeps one step's activations for the next. By default they are unmapped and faulted in again,
/// which takes a quarter of a small CNN's step. Blocks too large to keep get huge pages.
pub fn avoid_page_faults() {
    if USER_SETTINGS.iter().any(|name| std::env::var_os(name).is_some()) {
        return;
    }
    // SAFETY: these only set thresholds, under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_BLOCK);
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_FREE);
    }
    state::use_huge_pages(LARGEST_BLOCK as usize);
}

/// Copies `bytes` into a mapping of their own, which goes back to the system when it is dropped.
///
/// Page faults would take five times as long as the copy, so several threads each ask for their pages
/// with one call.
pub fn copy_to_new_pages(bytes: &[u8]) -> io::Result<MmapMut> {
    let mut copy = MmapMut::map_anon(bytes.len())?;
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_COPY_THREADS);
    let part = (bytes.len() / threads + 1).next_multiple_of(LARGEST_PAGE);
    thread::scope(|scope| {
        copy.chunks_mut(part).zip(bytes.chunks(part)).try_for_each(|(to, from)| {
            thread::Builder::new().spawn_scoped(scope, || fill(to, from)).map(drop)
        })
    })?;
    Ok(copy)
}

/// `to` begins at a page.
fn fill(to: &mut [u8], from: &[u8]) {
    // SAFETY: the range is ours, and the advice changes none of its bytes. Linux before 5.14 refuses it.
    unsafe { libc::madvise(to.as_mut_ptr().cast(), to.len(), libc::MADV_POPULATE_WRITE) };
    to.copy_from_slice(from);
}
