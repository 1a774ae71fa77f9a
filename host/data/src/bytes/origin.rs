//! Reads a user's mapped file safely, although another program may truncate it at any time.

use std::fs::{self, Metadata};
use std::io::{self, IoSlice};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Result, ensure};

/// A file as it was when it was mapped.
#[derive(Debug)]
pub struct Origin {
    path: PathBuf,
    metadata: Metadata,
    warned: Once,
}

impl Origin {
    pub fn new(path: &Path, metadata: Metadata) -> Self {
        Self { path: path.to_owned(), metadata, warned: Once::new() }
    }

    /// Appends `slices`, which lie in the file's mapping, to `out`.
    pub fn copy(&self, slices: &[&[u8]], out: &mut Vec<u8>) -> Result<()> {
        let is_whole =
            slices.chunks(libc::UIO_MAXIOV as usize).all(|some| copy_in_kernel(some, out));
        // The rest of the page in which the file now ends reads as zeros, so its size counts too.
        // A file that was deleted or replaced lives on in the mapping.
        let then = &self.metadata;
        let now = fs::metadata(&self.path)
            .ok()
            .filter(|now| (now.dev(), now.ino()) == (then.dev(), then.ino()));
        let path = self.path.display();
        ensure!(
            is_whole && now.as_ref().is_none_or(|now| now.len() >= then.len()),
            "{path} was truncated or became unreadable during the run; restore it, and resume"
        );
        // Only a warning: people touch files to save them from a cluster's clean-up.
        if now.is_some_and(|now| now.modified().ok() != then.modified().ok()) {
            self.warned.call_once(|| {
                tracing::warn!("{path} was modified during the run, which reads what it holds now");
            });
        }
        Ok(())
    }
}

/// Whether all of `slices` could be appended. The kernel reports a page that is gone as an error,
/// where this process would get SIGBUS. Unlike `pread`, this needs no open file and only one call.
fn copy_in_kernel(slices: &[&[u8]], out: &mut Vec<u8>) -> bool {
    let mut sources: Vec<IoSlice> = slices.iter().map(|slice| IoSlice::new(slice)).collect();
    let mut sources = &mut sources[..];
    let end = out.len() + slices.iter().map(|slice| slice.len()).sum::<usize>();
    out.reserve(end - out.len());
    while out.len() < end {
        let iov_len = end - out.len();
        let target =
            libc::iovec { iov_base: out.spare_capacity_mut().as_mut_ptr().cast(), iov_len };
        // SAFETY: `IoSlice` has the layout of `iovec`, and the target is capacity reserved above.
        let copied = unsafe {
            let count = sources.len() as libc::c_ulong;
            libc::process_vm_readv(libc::getpid(), &target, 1, sources.as_ptr().cast(), count, 0)
        };
        match usize::try_from(copied) {
            Ok(0) => return false,
            Ok(copied) => {
                // SAFETY: the kernel has written that many bytes of the reserved capacity.
                unsafe { out.set_len(out.len() + copied) };
                IoSlice::advance_slices(&mut sources, copied);
            }
            Err(_) if io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT) => {
                return false;
            }
            // Some containers forbid the call.
            Err(_) => sources.iter().for_each(|source| out.extend_from_slice(source)),
        }
    }
    true
}
