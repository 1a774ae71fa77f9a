//! Keeps two runs from writing to the same run folder.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::layout::LOCK;

/// An exclusive lock on a run folder. It lasts until every process that holds it has ended.
#[derive(Debug)]
pub struct FolderLock {
    file: File,
    guard: FolderGuard,
}

impl FolderLock {
    /// Takes the lock of a folder that has one, and changes nothing.
    pub fn take_existing(out: &Path) -> Result<Option<Self>> {
        if out.join(LOCK).exists() { Self::take(out).map(Some) } else { Ok(None) }
    }

    /// Makes the folder if it is missing, and takes its lock.
    pub fn take(out: &Path) -> Result<Self> {
        let open = || File::options().create(true).append(true).open(out.join(LOCK));
        let file = fs::create_dir_all(out).and_then(|()| open()).with_context(|| {
            format!("cannot write to the run folder {}; choose another with --out", out.display())
        })?;
        let guard = FolderGuard::new(out);
        // A run that was killed a moment ago may not have released the lock yet.
        let deadline = Instant::now() + Duration::from_secs(2);
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { file, guard }),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(TryLockError::WouldBlock) => bail!(
                    "{} is in use by another run; wait for it to end, or choose another folder with --out",
                    out.display()
                ),
                Err(TryLockError::Error(error)) => {
                    tracing::warn!(
                        "cannot lock {} ({error}); start no second run there",
                        out.display()
                    );
                    return Ok(Self { file, guard });
                }
            }
        }
    }

    /// Takes the lock only if the folder has one that is certainly free.
    pub(crate) fn take_if_free(out: &Path) -> Option<Self> {
        let file = File::options().append(true).open(out.join(LOCK)).ok()?;
        file.try_lock().ok().map(|()| Self { file, guard: FolderGuard::new(out) })
    }

    /// The inode of its file, which a copy of the folder does not share.
    pub(crate) fn inode(&self) -> Result<u64> {
        Ok(self.file.metadata()?.ino())
    }

    /// Unlocks now. Dropping would not, while a forked process still has the file open.
    pub(crate) fn release(self) {
        self.file.unlock().ok();
    }

    /// See [`FolderGuard::check`].
    pub fn check(&self) -> Result<()> {
        self.guard.check()
    }
}

impl AsRawFd for FolderLock {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

/// Notices that a run folder has been removed or moved, after which its path may be another run's.
/// Call [`FolderGuard::check`] before writing to the folder by its path.
#[derive(Clone, Debug, Default)]
pub struct FolderGuard(Option<Arc<(PathBuf, File)>>);

impl FolderGuard {
    /// Remembers the folder by its lock file, which stays open so that no other file gets its inode.
    /// A folder without one belongs to no run, and passes every check.
    pub fn new(out: &Path) -> Self {
        Self(File::open(out.join(LOCK)).ok().map(|lock| Arc::new((out.into(), lock))))
    }

    /// Fails if the path no longer leads to the same folder.
    pub fn check(&self) -> Result<()> {
        let Some((out, lock)) = self.0.as_deref() else { return Ok(()) };
        let is_gone = match (fs::metadata(out.join(LOCK)), lock.metadata()) {
            (Ok(named), Ok(held)) => (named.dev(), named.ino()) != (held.dev(), held.ino()),
            (Ok(_), Err(error)) => error.kind() == ErrorKind::StaleNetworkFileHandle,
            // Any other error may be transient. If it is not, the write itself reports it.
            (Err(error), _) => error.kind() == ErrorKind::NotFound,
        };
        ensure!(
            !is_gone,
            "the run folder {}, or its {LOCK}, was removed or moved during the run. Another run may \
             have that path now, so nothing more is written there",
            out.display()
        );
        Ok(())
    }
}
