//! An exclusive lock between processes, for creating or removing one cache entry.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A lock on the file `NAME.lock`, which is removed on drop. A killed process leaves it unlocked.
pub struct EntryLock {
    path: PathBuf,
    _locked: File,
}

impl EntryLock {
    /// Waits for the lock on `name`. Returns `None` where the file system has no locks.
    pub fn wait(folder: &Path, name: &str) -> io::Result<Option<Self>> {
        Self::take(folder, name, |file| file.lock().is_ok())
    }

    /// Locks `name` without waiting. Returns `None` if it is held or cannot be locked.
    pub fn try_acquire(folder: &Path, name: &str) -> Option<Self> {
        Self::take(folder, name, |file| file.try_lock().is_ok()).ok()?
    }

    fn take(folder: &Path, name: &str, lock: fn(&File) -> bool) -> io::Result<Option<Self>> {
        let path = folder.join(format!("{name}.lock"));
        loop {
            let file = File::create(&path)?;
            if !lock(&file) {
                return Ok(None);
            }
            // Try again if the previous holder removed the file while we waited for its lock.
            if is_at(&file, &path) {
                return Ok(Some(Self { path, _locked: file }));
            }
        }
    }
}

impl Drop for EntryLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Whether `path` still names the open `file`.
pub fn is_at(file: &File, path: &Path) -> bool {
    let identity = |found: io::Result<fs::Metadata>| {
        found.ok().map(|metadata| (metadata.dev(), metadata.ino()))
    };
    identity(fs::metadata(path)).is_some_and(|named| Some(named) == identity(file.metadata()))
}
