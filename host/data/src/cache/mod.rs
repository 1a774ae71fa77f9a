//! Decodes data once, into files that every later reader maps.
//!
//! An entry is a folder named by a hash of all that its content depends on. It holds numbered
//! parts and a manifest with their checksums. It is written under a temporary name, then renamed.
//!
//! Two locks let any number of processes share the folder. A process that creates or removes an
//! entry holds its [`EntryLock`]. One that uses an entry holds a shared lock on its manifest, whose
//! modification time says when the entry was last opened.

mod eviction;
mod key;
mod lock;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
pub use eviction::SizeLimit;
pub use key::Key;
use key::MANIFEST;
use lock::{EntryLock, is_at};
use roundpen_core::storage;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;

/// The locked manifest of each entry that this process has opened. They stay until it ends, since a
/// launcher drops its datasets before its ranks open theirs, and may start the ranks again.
static IN_USE: Mutex<BTreeMap<String, File>> = Mutex::new(BTreeMap::new());

/// Each lock costs an open file, and a dataset has an entry for each compressed shard. Entries beyond
/// this number may be evicted while in use, which is safe because mappings outlive their files.
const MAX_LOCKED: usize = 256;

/// One file of an entry that is being made.
pub struct Part {
    file: BufWriter<File>,
    folder: PathBuf,
}

impl Part {
    fn explain(&self, error: io::Error) -> io::Error {
        let folder = self.folder.display();
        io::Error::other(format!(
            "cannot write the data cache in {folder}: {error}; make room, or set ROUNDPEN_CACHE"
        ))
    }
}

impl Write for Part {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).map_err(|error| self.explain(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush().map_err(|error| self.explain(error))
    }
}

#[derive(Serialize, Deserialize)]
struct Manifest<T> {
    /// The size and the CRC-32 of each part.
    parts: Vec<(usize, u32)>,
    about: T,
}

/// An open entry, which nobody removes while its `manifest` is open.
struct Entry<T, const N: usize> {
    about: T,
    parts: [Bytes; N],
    manifest: File,
}

/// Gives the entry of `key`: what `make` returned, and the parts that it wrote. Of the processes
/// that ask at once, one runs `make` and the others wait for it.
pub fn get<T: Serialize + DeserializeOwned, const N: usize>(
    key: &Key,
    make: impl FnOnce(&mut [Part; N]) -> Result<T>,
) -> Result<(T, [Bytes; N])> {
    let folder = folder();
    let Entry { about, parts, manifest } = get_in(folder.as_deref(), key, make)?;
    let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
    if folder.is_some() && in_use.len() < MAX_LOCKED {
        in_use.insert(key.0.clone(), manifest);
    }
    Ok((about, parts))
}

/// Evicts entries until the cache fits `limit`. Does nothing if this process has not used it.
pub fn trim(limit: SizeLimit) {
    let is_used = !IN_USE.lock().unwrap_or_else(PoisonError::into_inner).is_empty();
    if is_used && let Some(folder) = folder() {
        limit.enforce(&folder);
    }
}

/// A file without a name, for what is needed only while an entry is made.
pub fn scratch_file() -> io::Result<File> {
    // The system's temporary folder may live in memory, so it comes second.
    let beside_entries = folder().and_then(|folder| tempfile::tempfile_in(folder).ok());
    beside_entries.map_or_else(tempfile::tempfile, Ok)
}

/// The cache directory, unless it cannot be created.
fn folder() -> Option<PathBuf> {
    storage::cache_folder("data").filter(|folder| fs::create_dir_all(folder).is_ok())
}

fn get_in<T: Serialize + DeserializeOwned, const N: usize>(
    folder: Option<&Path>,
    Key(name): &Key,
    make: impl FnOnce(&mut [Part; N]) -> Result<T>,
) -> Result<Entry<T, N>> {
    if let Some(found) = folder.and_then(|folder| read(&folder.join(name)).ok()) {
        return Ok(found);
    }
    let Some((folder, lock)) =
        folder.and_then(|folder| Some((folder, EntryLock::wait(folder, name).ok()?)))
    else {
        // Without a cache each process decodes for itself. Mappings outlive their files.
        let temporary = tempfile::tempdir().context("cannot make a folder; set ROUNDPEN_CACHE")?;
        write(temporary.path(), false, make)?;
        return read(temporary.path());
    };

    let entry = folder.join(name);
    if let Ok(found) = read(&entry) {
        return Ok(found);
    }
    if entry.join(MANIFEST).exists() {
        tracing::warn!("the cache entry {} is damaged, and is made again", entry.display());
    }
    let prefix = format!("{name}.draft");
    // Some network file systems have no locks. Work may then be repeated, but no reader sees a
    // partial entry.
    if lock.is_some() {
        remove_leftovers(folder, &entry, &prefix);
    }
    let temporary =
        tempfile::Builder::new().prefix(&prefix).tempdir_in(folder).with_context(|| {
            format!("cannot write the data cache in {}; set ROUNDPEN_CACHE", folder.display())
        })?;
    write(temporary.path(), true, make)?;
    let made = read(temporary.path())?;
    // This fails if another process was first. Its entry is the same, and ours is removed on drop.
    let _ = fs::rename(temporary.path(), &entry);
    Ok(made)
}

/// Removes a damaged entry, and the temporary folders of killed processes.
fn remove_leftovers(folder: &Path, entry: &Path, temporary_prefix: &str) {
    let _ = fs::remove_dir_all(entry);
    for other in fs::read_dir(folder).into_iter().flatten().flatten() {
        if other.file_name().to_string_lossy().starts_with(temporary_prefix) {
            let _ = fs::remove_dir_all(other.path());
        }
    }
}

fn write<T: Serialize, const N: usize>(
    temporary: &Path,
    durable: bool,
    make: impl FnOnce(&mut [Part; N]) -> Result<T>,
) -> Result<()> {
    let mut parts = Vec::new();
    for number in 0..N {
        let file =
            BufWriter::with_capacity(1 << 16, File::create(temporary.join(number.to_string()))?);
        parts.push(Part { file, folder: temporary.parent().unwrap_or(temporary).to_owned() });
    }
    let about = make(parts.first_chunk_mut().context("a part is missing")?)?;
    let mut written = Vec::new();
    for (number, part) in parts.iter_mut().enumerate() {
        part.flush()?;
        if durable {
            part.file.get_ref().sync_all().map_err(|error| part.explain(error))?;
        }
        written.push(checksum(&map_part(temporary, number)?));
    }
    Ok(fs::write(
        temporary.join(MANIFEST),
        serde_json::to_vec(&Manifest { parts: written, about })?,
    )?)
}

fn map_part(entry: &Path, number: usize) -> Result<Bytes> {
    Bytes::map(&File::open(entry.join(number.to_string()))?)
}

/// A crash or a failing disk can leave a part at its full size, but with zeros in it.
fn checksum(part: &[u8]) -> (usize, u32) {
    (part.len(), crc32fast::hash(part))
}

fn read<T: DeserializeOwned, const N: usize>(entry: &Path) -> Result<Entry<T, N>> {
    let path = entry.join(MANIFEST);
    let manifest = File::open(&path)?;
    // Both may fail harmlessly: without locks nothing is evicted, and a cache may be read-only.
    let _ = manifest.lock_shared();
    let _ = manifest.set_modified(SystemTime::now());
    ensure!(is_at(&manifest, &path), "{} was removed", entry.display());
    let Manifest { parts: written, about } = serde_json::from_str(&io::read_to_string(&manifest)?)?;
    let mut parts = Vec::new();
    for (number, expected) in written.into_iter().enumerate() {
        let part = map_part(entry, number)?;
        ensure!(checksum(&part) == expected, "a part of {} is damaged", entry.display());
        parts.push(part);
    }
    Ok(Entry { about, parts: parts.try_into().ok().context("a part is missing")?, manifest })
}
