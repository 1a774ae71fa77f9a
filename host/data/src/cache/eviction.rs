//! Keeps the cache within a size, by removing the entries that were opened longest ago.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use roundpen_core::config::Size;

use super::key::{Key, MANIFEST};
use super::lock::EntryLock;

const VARIABLE: &str = "ROUNDPEN_DATA_CACHE_SIZE";
const DEFAULT_BYTES: u64 = 20 << 30;

/// The most bytes that the cache may take on disk, unless entries in use take more.
#[derive(Clone, Copy)]
pub struct SizeLimit(pub(super) u64);

impl SizeLimit {
    /// The limit that the environment sets.
    pub fn from_environment() -> Result<Self> {
        let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) else {
            return Ok(Self(DEFAULT_BYTES));
        };
        let Size(bytes) =
            serde_json::from_value(text.to_string_lossy().into()).context(VARIABLE)?;
        Ok(Self(bytes))
    }

    /// Removes from `folder` what killed processes left, and then entries until the rest fit. It
    /// never waits for a lock, and skips what it cannot remove.
    pub(super) fn enforce(self, folder: &Path) {
        // Two processes that evict at once would together remove too much.
        let Some(_eviction_lock) = EntryLock::try_acquire(folder, "bound") else { return };
        let mut entries = Vec::new();
        for found in fs::read_dir(folder).into_iter().flatten().flatten() {
            let (name, path) = (found.file_name(), found.path());
            let Some(Key(key)) = name.to_str().and_then(Key::of) else { continue };
            if name == *key {
                let opened =
                    fs::metadata(path.join(MANIFEST)).and_then(|metadata| metadata.modified());
                entries.push((opened.ok(), size_on_disk(&path), key));
            } else if let Some(_lock) = EntryLock::try_acquire(folder, &key) {
                // This removes a temporary folder. Dropping the lock removes a stale lock file.
                let _ = fs::remove_dir_all(path);
            }
        }
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, size, _)| size).sum();
        for (_, size, key) in entries {
            if total > self.0
                && let Some(_lock) = EntryLock::try_acquire(folder, &key)
                && remove_unless_in_use(&folder.join(key)).is_ok()
            {
                total -= size;
            }
        }
    }
}

/// Whole blocks count, or the entries of many small files would seem to take no room.
fn size_on_disk(entry: &Path) -> u64 {
    let files = fs::read_dir(entry).into_iter().flatten().flatten();
    let found = files.map(|file| file.metadata()).chain([fs::metadata(entry)]).flatten();
    found.map(|metadata| metadata.len().max(metadata.blocks() * 512)).sum()
}

fn remove_unless_in_use(entry: &Path) -> io::Result<()> {
    let path = entry.join(MANIFEST);
    // NFS gives an exclusive lock only on a file that is open for writing.
    match File::options().write(true).open(&path) {
        Ok(manifest) => {
            manifest.try_lock()?;
            // Without its manifest, readers treat the entry as missing.
            fs::remove_file(path)?;
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    fs::remove_dir_all(entry)
}
