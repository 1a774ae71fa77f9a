//! Decodes data once, into files that every later reader maps.
//!
//! An entry is a folder named by a hash of all that its content depends on. It holds numbered
//! parts and a manifest, and gets its name only when it is whole.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use roundpen_core::storage;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::bytes::Bytes;

/// Raise this whenever the same input would give another entry.
const VERSION: u32 = 2;
const MANIFEST: &str = "manifest.json";

/// The name of an entry.
pub struct Key(String);

impl Key {
    /// The key of what is made from `contents` under `settings`.
    pub fn new(kind: &str, contents: &[&[u8]], settings: &impl Serialize) -> Result<Self> {
        let mut digest = Sha256::new_with_prefix(serde_json::to_vec(settings)?);
        for content in contents {
            digest.update((content.len() as u64).to_le_bytes());
            digest.update(content);
        }
        Ok(Self(format!("{kind}-v{VERSION}-{:.40x}", digest.finalize())))
    }
}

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
    sizes: Vec<u64>,
    about: T,
}

/// Gives the entry of `key`: what `make` returned, and the parts that it wrote. Of the processes
/// that ask at once, one runs `make` and the others wait for it.
pub fn get<T: Serialize + DeserializeOwned, const N: usize>(
    key: &Key,
    make: impl FnOnce(&mut [Part; N]) -> Result<T>,
) -> Result<(T, [Bytes; N])> {
    get_in(folder().as_deref(), key, make)
}

/// A file without a name, for what is needed only while an entry is made.
pub fn scratch_file() -> io::Result<File> {
    // The system's temporary folder may live in memory, so it comes second.
    let beside_entries = folder().and_then(|folder| tempfile::tempfile_in(folder).ok());
    beside_entries.map_or_else(tempfile::tempfile, Ok)
}

fn folder() -> Option<PathBuf> {
    // Unit tests make thousands of entries, which must not pile up in the user's cache.
    storage::cache_folder("data").filter(|_| !cfg!(test))
}

fn get_in<T: Serialize + DeserializeOwned, const N: usize>(
    folder: Option<&Path>,
    Key(name): &Key,
    make: impl FnOnce(&mut [Part; N]) -> Result<T>,
) -> Result<(T, [Bytes; N])> {
    if let Some(found) = folder.and_then(|folder| read(&folder.join(name)).ok()) {
        return Ok(found);
    }
    let lock_in = |folder: &Path| {
        fs::create_dir_all(folder).and_then(|()| File::create(folder.join(format!("{name}.lock"))))
    };
    let Some((folder, lock)) = folder.and_then(|folder| Some((folder, lock_in(folder).ok()?)))
    else {
        // Without a cache each process decodes for itself. Mappings outlive their files.
        let draft = tempfile::tempdir().context("cannot make a folder; set ROUNDPEN_CACHE")?;
        write(draft.path(), false, make)?;
        return read(draft.path());
    };

    // Some network file systems have no locks. Work is then repeated, but still never half seen.
    let alone = lock.lock().is_ok();
    let entry = folder.join(name);
    if let Ok(found) = read(&entry) {
        return Ok(found);
    }
    let prefix = format!("{name}.draft");
    if alone {
        remove_remains(folder, &entry, &prefix);
    }
    let draft = tempfile::Builder::new().prefix(&prefix).tempdir_in(folder).with_context(|| {
        format!("cannot write the data cache in {}; set ROUNDPEN_CACHE", folder.display())
    })?;
    write(draft.path(), true, make)?;
    let made = read(draft.path())?;
    // Where another process was first, its entry is as good, and this one is removed on drop.
    let _ = fs::rename(draft.path(), &entry);
    Ok(made)
}

/// Removes a damaged entry, and the drafts of processes that were killed.
fn remove_remains(folder: &Path, entry: &Path, draft_prefix: &str) {
    let _ = fs::remove_dir_all(entry);
    for other in fs::read_dir(folder).into_iter().flatten().flatten() {
        if other.file_name().to_string_lossy().starts_with(draft_prefix) {
            let _ = fs::remove_dir_all(other.path());
        }
    }
}

fn write<T: Serialize, const N: usize>(
    draft: &Path,
    durable: bool,
    make: impl FnOnce(&mut [Part; N]) -> Result<T>,
) -> Result<()> {
    let mut parts = Vec::new();
    for number in 0..N {
        let file = BufWriter::with_capacity(1 << 16, File::create(draft.join(number.to_string()))?);
        parts.push(Part { file, folder: draft.parent().unwrap_or(draft).to_owned() });
    }
    let about = make(parts.first_chunk_mut().context("a part is missing")?)?;
    let mut sizes = Vec::new();
    for part in &mut parts {
        part.flush()?;
        if durable {
            part.file.get_ref().sync_all().map_err(|error| part.explain(error))?;
        }
        sizes.push(part.file.get_ref().metadata()?.len());
    }
    Ok(fs::write(draft.join(MANIFEST), serde_json::to_vec(&Manifest { sizes, about })?)?)
}

fn read<T: DeserializeOwned, const N: usize>(entry: &Path) -> Result<(T, [Bytes; N])> {
    let Manifest { sizes, about } = serde_json::from_slice(&fs::read(entry.join(MANIFEST))?)?;
    let mut parts = Vec::new();
    for (number, size) in sizes.into_iter().enumerate() {
        let part = Bytes::map(&File::open(entry.join(number.to_string()))?)?;
        ensure!(part.len() as u64 == size, "a part of {} is truncated", entry.display());
        parts.push(part);
    }
    Ok((about, parts.try_into().ok().context("a part is missing")?))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    fn ask(folder: &Path, content: &[u8], made: &AtomicUsize) -> Vec<u8> {
        let key = Key::new("test", &[content], &()).unwrap();
        let ((), [part]) = get_in(Some(folder), &key, |[part]| {
            made.fetch_add(1, Ordering::Relaxed);
            Ok(part.write_all(content)?)
        })
        .unwrap();
        part.to_vec()
    }

    #[test]
    fn those_who_ask_together_share_one_entry() {
        let (folder, made) = (tempfile::tempdir().unwrap(), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(ask(folder.path(), b"rows", &made), b"rows"));
            }
        });
        assert_eq!(ask(folder.path(), b"other", &made), b"other");
        assert_eq!(made.into_inner(), 2);
    }

    #[test]
    fn a_truncated_entry_is_made_again_and_old_drafts_go() {
        let (folder, made) = (tempfile::tempdir().unwrap(), AtomicUsize::new(0));
        ask(folder.path(), b"rows", &made);
        let Key(name) = Key::new("test", &[b"rows"], &()).unwrap();
        fs::write(folder.path().join(&name).join("0"), b"ro").unwrap();
        let draft = folder.path().join(format!("{name}.draft1"));
        fs::create_dir(&draft).unwrap();
        for _ in 0..2 {
            assert_eq!(ask(folder.path(), b"rows", &made), b"rows");
        }
        assert_eq!(made.into_inner(), 2);
        assert!(!draft.exists());
    }

    #[test]
    fn a_folder_that_cannot_be_made_only_costs_time() {
        let (file, made) = (tempfile::NamedTempFile::new().unwrap(), AtomicUsize::new(0));
        assert_eq!(ask(&file.path().join("cache"), b"rows", &made), b"rows");
    }
}
