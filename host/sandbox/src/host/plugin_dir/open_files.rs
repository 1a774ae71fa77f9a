//! The files that an instance has open, which count against its limits even once they are removed.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use super::error::FileError;
use crate::budget::{ENTRY_COST, MAX_OPEN_FILES};
use crate::profile::lock;

/// An open file or folder. It is closed when its last descriptor or stream is dropped.
pub struct OpenFile {
    pub file: File,
    /// Follows renames, so that the right file is made durable.
    pub(super) path: Mutex<PathBuf>,
}

impl OpenFile {
    pub fn path(&self) -> String {
        lock(&self.path).to_string_lossy().into_owned()
    }
}

#[derive(Default)]
pub(super) struct OpenFiles(Vec<Weak<OpenFile>>);

impl OpenFiles {
    /// What removed files still take of the disk, as the limit counts it.
    pub(super) fn unlinked_bytes(&self) -> u64 {
        let open = self.0.iter().filter_map(|open| open.upgrade()?.file.metadata().ok());
        open.filter(|metadata| metadata.nlink() == 0)
            .map(|metadata| metadata.len() + ENTRY_COST)
            .sum()
    }

    pub(super) fn follow_rename(&self, source: &Path, target: &Path) {
        for open in self.0.iter().filter_map(Weak::upgrade) {
            let mut path = lock(&open.path);
            *path = renamed(&path, source, target);
        }
    }

    pub(super) fn add(&mut self, file: File, path: PathBuf) -> Result<Arc<OpenFile>, FileError> {
        self.0.retain(|open| open.strong_count() > 0);
        if self.0.len() >= MAX_OPEN_FILES {
            return Err(FileError::TooManyOpen);
        }
        let open = Arc::new(OpenFile { file, path: Mutex::new(path) });
        self.0.push(Arc::downgrade(&open));
        Ok(open)
    }
}

pub(super) fn renamed(path: &Path, source: &Path, target: &Path) -> PathBuf {
    match path.strip_prefix(source) {
        Ok(rest) => target.components().chain(rest.components()).collect(),
        Err(_) => path.to_owned(),
    }
}
