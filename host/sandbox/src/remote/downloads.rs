//! Fetched plugins on disk, by their SHA-256. None is ever removed, so that runs work offline.
//!
//! A file is hashed at each reading. So, unlike compiled code, it may come from a folder that other
//! users fill.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};
use roundpen_core::storage;

use crate::cache;

pub struct Downloads {
    /// The user's cache. It may be read-only.
    wanted: Option<PathBuf>,
}

impl Downloads {
    pub fn new() -> Self {
        Self { wanted: storage::cache_folder("downloads") }
    }

    /// The file with this hash, unless it is missing or damaged.
    pub fn read(&self, sha256: &str) -> Option<Vec<u8>> {
        let files =
            self.folders().filter_map(|folder| fs::read(folder.join(file_name(sha256))).ok());
        files.into_iter().find(|file| storage::sha256(file) == sha256)
    }

    /// Whether `source` has given the file with this hash.
    pub fn came_from(&self, sha256: &str, source: &str) -> bool {
        self.folders().any(|folder| folder.join(receipt_name(sha256, source)).exists())
    }

    /// Waits until no other process fetches this file. Without locks, each fetches for itself.
    pub fn lock(&self, sha256: &str) -> Option<File> {
        let lock = File::create(self.writable()?.join(format!("{sha256}.lock"))).ok()?;
        lock.lock().ok().map(|()| lock)
    }

    pub fn keep(&self, sha256: &str, source: &str, file: &[u8]) -> Result<()> {
        let folder = self.writable().context("no cache folder can be written")?;
        storage::replace(&folder.join(file_name(sha256)), file)?;
        storage::replace(&folder.join(receipt_name(sha256, source)), &[])
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.wanted.clone().into_iter().chain([cache::fallback_folder()])
    }

    fn writable(&self) -> Option<PathBuf> {
        let is_writable = |folder: &PathBuf| {
            fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).is_ok()
        };
        self.wanted.clone().filter(is_writable).or_else(|| cache::private_folder(None))
    }
}

fn file_name(sha256: &str) -> String {
    format!("{sha256}.wasm")
}

/// The source is hashed, since it may hold a token.
fn receipt_name(sha256: &str, source: &str) -> String {
    format!("{sha256}.from-{:.16}", storage::sha256(source.as_bytes()))
}
