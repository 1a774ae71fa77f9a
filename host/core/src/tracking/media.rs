//! The files of images and artifacts, stored once each under their hash.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::folder::FolderGuard;
use crate::storage;

const FOLDER: &str = "media";
/// Hexadecimal digits of the SHA-256 in a file's name.
const HASH_DIGITS: usize = 32;

/// The `media` folder of a run.
pub(super) struct Media {
    folder: PathBuf,
    guard: FolderGuard,
    /// Files that may not be on the disk yet. A checkpoint waits for them; a step does not.
    unsynced: Mutex<Vec<PathBuf>>,
}

impl Media {
    pub fn new(out: &Path) -> Self {
        Self { folder: out.join(FOLDER), guard: FolderGuard::new(out), unsynced: Mutex::default() }
    }

    /// Stores `content`; gives its path in the run folder, and its size.
    pub fn store(&self, file_name: &str, content: &mut dyn Read) -> Result<(String, u64)> {
        self.guard.check()?;
        let mut store = || -> io::Result<(String, u64)> {
            fs::create_dir_all(&self.folder)?;
            let mut temporary = storage::temporary_file(&self.folder)?;
            let size = io::copy(content, &mut temporary)?;
            let mut name = storage::sha256_of(temporary.reopen()?)?;
            name.truncate(HASH_DIGITS);
            if let Some(extension) = plain_extension(file_name) {
                name = format!("{name}.{extension}");
            }
            let path = self.folder.join(&name);
            if !fs::metadata(&path).is_ok_and(|old| old.len() == size) {
                temporary.persist(&path)?;
                self.unsynced.lock().unwrap_or_else(PoisonError::into_inner).push(path);
            }
            Ok((format!("{FOLDER}/{name}"), size))
        };
        store().with_context(|| format!("cannot store {file_name} in {}", self.folder.display()))
    }

    /// Waits until the files stored so far are on the disk.
    pub fn sync(&self) -> Result<()> {
        let paths =
            std::mem::take(&mut *self.unsynced.lock().unwrap_or_else(PoisonError::into_inner));
        // A user may have deleted some to make room.
        for (path, file) in paths.iter().filter_map(|path| Some((path, File::open(path).ok()?))) {
            file.sync_data().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

fn plain_extension(file_name: &str) -> Option<&str> {
    let extension = Path::new(file_name).extension()?.to_str()?;
    let plain = extension.bytes().all(|byte| byte.is_ascii_alphanumeric());
    (plain && (1..=16).contains(&extension.len())).then_some(extension)
}
