//! Writes a journal: starting it, and appending to it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};

use super::cut::cut;
use super::handle::Sink;
use super::media::Media;
use super::reader::{FORMAT, Reader, identity, journal_path};
use super::record::{Body, Mark};
use super::writing::{write_atomically, write_line};
use crate::run::RunInfo;

/// An open journal. Appending is one `write`: it survives SIGKILL, and waits for no disk or thread.
pub(super) struct Journal {
    path: PathBuf,
    file: File,
    end: Mutex<End>,
    step: AtomicU64,
    epoch: AtomicU64,
    media: Media,
}

struct End {
    seq: u64,
    /// The bytes in whole lines.
    length: u64,
    /// Whether a partly written line may follow them.
    torn: bool,
    line: Vec<u8>,
}

impl Journal {
    /// Starts this rank's journal, or cuts the one there at `from`. New records get a `seq` above
    /// `seen_seq`: after a power cut, a tracker may have taken records that the file lost.
    ///
    /// If the file lacks records from before `from`, `on_loss` is told their steps before it changes.
    pub fn open(
        out: &Path,
        run: &RunInfo,
        from: Mark,
        seen_seq: u64,
        on_loss: impl FnOnce(&[RangeInclusive<u64>]) -> Result<()>,
    ) -> Result<Self> {
        let path = journal_path(out, run.rank);
        let seen_seq = if from.seq == u64::MAX { seen_seq } else { seen_seq.max(from.seq) };
        let mut start_seq = identity(&path)?.map(|start| start.seq);
        if start_seq.is_none() {
            fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
            let (run_id, name) = (run.id.clone(), run.name.clone());
            let start = Body::Start { format: FORMAT, run_id, name };
            // A deleted journal is treated as one that has lost all its records.
            let was_there = seen_seq > 0;
            let at = Mark { seq: 1, ..if was_there { Mark::default() } else { from } };
            write_atomically(&path, &path, |file| write_line(file, at, start, None))?;
            start_seq = was_there.then_some(at.seq);
        }
        if let Some(start_seq) = start_seq {
            cut(&path, start_seq, from, seen_seq, on_loss)?;
        }
        File::open(out).and_then(|folder| folder.sync_all()).ok();
        Self::reopen(out, run.rank)
    }

    /// Opens an existing journal, to append after its last complete record.
    pub fn reopen(out: &Path, rank: usize) -> Result<Self> {
        let path = journal_path(out, rank);
        let mut reader = Reader::open(&path)?;
        let last = reader.skip_while(|_| true)?;
        let last = last.with_context(|| format!("{} holds no record", path.display()))?;
        let file = File::options().append(true).open(&path);
        Ok(Self {
            file: file.with_context(|| format!("cannot write {}", path.display()))?,
            end: Mutex::new(End {
                seq: last.seq,
                length: reader.offset(),
                torn: true,
                line: Vec::new(),
            }),
            step: last.step.into(),
            epoch: last.epoch.into(),
            media: Media::new(out),
            path,
        })
    }

    pub fn set_position(&self, step: u64, epoch: u64) {
        self.step.store(step, Relaxed);
        self.epoch.store(epoch, Relaxed);
    }

    pub fn mark(&self) -> Mark {
        self.at(self.end().seq)
    }

    /// Waits until the records so far, and the files they name, are on the disk.
    pub fn sync(&self) -> Result<()> {
        self.media.sync()?;
        self.file.sync_data().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn at(&self, seq: u64) -> Mark {
        Mark { seq, step: self.step.load(Relaxed), epoch: self.epoch.load(Relaxed) }
    }

    fn end(&self) -> MutexGuard<'_, End> {
        self.end.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes `end.line` whole, or leaves the file as it was.
    fn push(&self, end: &mut End) -> io::Result<()> {
        if end.torn {
            self.file.set_len(end.length)?;
            end.torn = false;
        }
        if let Err(error) = (&self.file).write_all(&end.line) {
            end.torn = self.file.set_len(end.length).is_err();
            return Err(error);
        }
        end.length += end.line.len() as u64;
        end.seq += 1;
        Ok(())
    }
}

impl Sink for Journal {
    fn append(&self, body: Body, tracker: Option<&str>) -> Result<()> {
        let mut end = self.end();
        let at = self.at(end.seq + 1);
        end.line.clear();
        write_line(&mut end.line, at, body, tracker)?;
        self.push(&mut end).with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn store(&self, file_name: &str, content: &mut dyn Read) -> Result<(String, u64)> {
        self.media.store(file_name, content)
    }
}
