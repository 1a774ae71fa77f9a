//! The files of the images and artifacts that a tracker is being given.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::Dir;

use super::plugin_dir::open_plain;

/// The files of the records in the current `write`, by `seq`.
#[derive(Default)]
pub struct Attachments {
    out: PathBuf,
    files: HashMap<u64, String>,
}

impl Attachments {
    pub fn new(out: &Path) -> Self {
        Self { out: out.to_owned(), files: HashMap::new() }
    }

    pub fn offer(&mut self, seq: u64, file: String) {
        self.files.insert(seq, file);
    }

    pub fn clear(&mut self) {
        self.files.clear();
    }

    /// The size of a record's file; 0 if it is missing, which reading it will report.
    pub fn size(&self, seq: u64) -> u64 {
        self.open(seq).ok().and_then(|file| file.metadata().ok()).map_or(0, |about| about.len())
    }

    pub fn open(&self, seq: u64) -> Result<File, String> {
        let file = self.files.get(&seq).ok_or_else(|| {
            format!("record {seq} is no image or artifact among those of the current write")
        })?;
        // A replayed journal may be a stranger's, so its paths stay inside the run folder.
        Dir::open_ambient_dir(&self.out, ambient_authority())
            .and_then(|out| open_plain(&out, Path::new(file)))
            .map_err(|error| format!("cannot read {file}, the file of record {seq}: {error}"))
    }
}
