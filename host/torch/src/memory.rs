//! How a rank takes memory from the system, and when it gives it back.

use crate::bridge::state;

/// The largest block that glibc can be told to take from its heap, and not to map anew.
const LARGEST_BLOCK: i32 = 32 << 20;
const KEPT_FREE: i32 = 128 << 20;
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

/// Gives all free pages back now.
pub fn release() {
    // SAFETY: it touches no block that is in use.
    unsafe { libc::malloc_trim(0) };
}
