//! The sole right to change one name in the cache, among all processes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A lock on the file `NAME.lock`, which goes with it. A process that dies leaves the file unlocked.
pub struct Claim {
    path: PathBuf,
    _locked: File,
}

impl Claim {
    /// Waits for `name`. It gives `None` where the file system has no locks.
    pub fn wait(folder: &Path, name: &str) -> io::Result<Option<Self>> {
        Self::take(folder, name, |file| file.lock().is_ok())
    }

    /// Takes `name` if that is sure to be free.
    pub fn if_free(folder: &Path, name: &str) -> Option<Self> {
        Self::take(folder, name, |file| file.try_lock().is_ok()).ok()?
    }

    fn take(folder: &Path, name: &str, lock: fn(&File) -> bool) -> io::Result<Option<Self>> {
        let path = folder.join(format!("{name}.lock"));
        loop {
            let file = File::create(&path)?;
            if !lock(&file) {
                return Ok(None);
            }
            // The last holder has removed its file, and a lock on that one excludes nobody.
            if is_at(&file, &path) {
                return Ok(Some(Self { path, _locked: file }));
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Whether `path` still names the open `file`.
pub fn is_at(file: &File, path: &Path) -> bool {
    let identity = |found: io::Result<fs::Metadata>| found.ok().map(|own| (own.dev(), own.ino()));
    identity(fs::metadata(path)).is_some_and(|named| Some(named) == identity(file.metadata()))
}
