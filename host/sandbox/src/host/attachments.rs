//! The files of a journal's images and artifacts, for its tracker to read.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::Dir;
use roundpen_core::tracking::{Artifact, Body, Image, find_record, journal_path};

use super::plugin_dir::open_plain;

/// At least the records of one batch.
const MAX_REMEMBERED: usize = 8192;

/// Opens the file of a record, by its `seq`.
#[derive(Default)]
pub struct Attachments {
    out: PathBuf,
    rank: usize,
    tracker: String,
    /// The files of the latest records given. Those of earlier ones are looked up in the journal.
    recent: BTreeMap<u64, String>,
}

impl Attachments {
    pub fn new(out: &Path, rank: usize, tracker: &str) -> Self {
        Self { out: out.to_owned(), rank, tracker: tracker.into(), recent: BTreeMap::new() }
    }

    pub fn offer(&mut self, seq: u64, file: String) {
        // A replay begins again with the oldest.
        self.recent.split_off(&seq);
        self.recent.insert(seq, file);
        if self.recent.len() > MAX_REMEMBERED {
            self.recent.pop_first();
        }
    }

    /// The size of a record's file; 0 if it is missing, which reading it will report.
    pub fn size(&self, seq: u64) -> u64 {
        self.open(seq)
            .ok()
            .and_then(|file| file.metadata().ok())
            .map_or(0, |metadata| metadata.len())
    }

    pub fn open(&self, seq: u64) -> Result<File, String> {
        let file = self.recent.get(&seq).cloned().or_else(|| self.look_up(seq));
        let file = file.ok_or_else(|| format!("the journal has no image or artifact {seq}"))?;
        // A replayed journal may be a stranger's, so its paths stay inside the run folder.
        Dir::open_ambient_dir(&self.out, ambient_authority())
            .and_then(|out| open_plain(&out, Path::new(&file)))
            .map_err(|error| format!("cannot read {file}, the file of record {seq}: {error}"))
    }

    fn look_up(&self, seq: u64) -> Option<String> {
        // A hook has no journal to read.
        if self.tracker.is_empty() {
            return None;
        }
        let record = find_record(&journal_path(&self.out, self.rank), seq).ok()??;
        if record.tracker.is_some_and(|only| only != self.tracker) {
            return None;
        }
        match record.body {
            Body::Image(Image { file, .. }) | Body::Artifact(Artifact { file, .. }) => Some(file),
            _ => None,
        }
    }
}
