//! Reads a journal, which another thread or process may be writing.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::record::{Body, Record};

/// The version of the journal's format that this build writes, and the newest that it reads.
pub const FORMAT: u32 = 1;

/// A batch ends once its lines reach this many bytes.
const BATCH_BYTES: u64 = 4 << 20;

/// No run comes near it, so a line with a higher `seq` is damaged.
const MAX_SEQ: u64 = 1 << 62;

/// The journal of one rank.
pub fn journal_path(out: &Path, rank: usize) -> PathBuf {
    match rank {
        0 => out.join("journal.jsonl"),
        _ => out.join(format!("journal.rank-{rank}.jsonl")),
    }
}

/// The fields that every record has, even one of an unknown kind.
#[derive(Debug, Deserialize)]
pub(super) struct Head {
    pub seq: u64,
    pub step: u64,
    pub epoch: u64,
    pub tracker: Option<String>,
}

impl Head {
    /// `None` for a damaged line.
    pub fn of(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok().filter(|head: &Self| head.seq <= MAX_SEQ)
    }
}

/// The next records of a journal.
#[derive(Default)]
pub(super) struct RecordBatch {
    pub records: Vec<Record>,
    /// The `seq` of the last line read, if there was one.
    pub last_seq: Option<u64>,
    /// How many lines were damaged or of an unknown kind.
    pub unreadable: u64,
    /// Whether it reached its size limit, so that the journal may hold more.
    pub full: bool,
}

/// A journal as it was when opened. A last line without its end is not part of it.
pub(super) struct Reader {
    file: BufReader<File>,
    length: u64,
    offset: u64,
    line: Vec<u8>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let file = File::open(path)?;
            let length = file.metadata()?.len();
            Ok(Self { file: BufReader::new(file), length, offset: 0, line: Vec::new() })
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Where the next line begins.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn seek(&mut self, offset: u64) -> io::Result<()> {
        self.offset = self.file.seek(SeekFrom::Start(offset))?;
        Ok(())
    }

    fn next_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        if self.offset >= self.length {
            return Ok(false);
        }
        self.file.read_until(b'\n', &mut self.line)?;
        let whole = self.line.ends_with(b"\n");
        if whole {
            self.offset += self.line.len() as u64;
        }
        Ok(whole)
    }

    /// The next line, damaged or not, with its line end.
    pub fn read_line(&mut self) -> io::Result<Option<&[u8]>> {
        Ok(self.next_line()?.then_some(&self.line))
    }

    /// The head of the next record; damaged lines are passed over.
    pub fn next_head(&mut self) -> io::Result<Option<Head>> {
        while self.next_line()? {
            if let Some(head) = Head::of(&self.line) {
                return Ok(Some(head));
            }
        }
        Ok(None)
    }

    /// Moves to the end of the last record that is `before`, and gives that record. Such records
    /// must all precede the others: this is a binary search.
    pub fn skip_while(&mut self, before: impl Fn(&Head) -> bool) -> io::Result<Option<Head>> {
        let (mut found, mut low, mut high) = (None, 0, self.length);
        // `low` is the end of `found`, and no later record that is `before` begins at `high` or after.
        while low < high {
            let middle = low + (high - low) / 2;
            self.seek(if middle == low { low } else { middle - 1 })?;
            let on_a_line = middle == low || self.next_line()?;
            match if on_a_line { self.next_head()? } else { None } {
                Some(head) if before(&head) => (found, low) = (Some(head), self.offset),
                _ => high = middle,
            }
        }
        self.seek(low)?;
        Ok(found)
    }

    /// Up to `most` records that follow `seq`.
    pub fn batch_after(&mut self, seq: u64, most: usize) -> io::Result<RecordBatch> {
        self.skip_while(|head| head.seq <= seq)?;
        let (mut batch, mut bytes) = (RecordBatch::default(), 0);
        while batch.records.len() < most && bytes < BATCH_BYTES && self.next_line()? {
            // A `seq` that went back would have a feed read the same lines for ever.
            let expected = batch.last_seq.unwrap_or(seq).saturating_add(1)..=MAX_SEQ;
            let record = serde_json::from_slice::<Record>(&self.line).ok();
            if let Some(record) = record.filter(|record| expected.contains(&record.seq)) {
                bytes += self.line.len() as u64;
                batch.last_seq = Some(record.seq);
                batch.records.push(record);
                continue;
            }
            if let Some(head) = Head::of(&self.line).filter(|head| expected.contains(&head.seq)) {
                batch.last_seq = Some(head.seq);
            } else if batch.last_seq.is_some() {
                // A writer that ran out of space may be replacing this line: look again next time.
                break;
            }
            batch.unreadable += 1;
        }
        batch.full = batch.records.len() >= most || bytes >= BATCH_BYTES;
        Ok(batch)
    }

    /// The last record, if it is of a known kind.
    pub fn last_record(&mut self) -> io::Result<Option<Record>> {
        let Some(last) = self.skip_while(|_| true)? else { return Ok(None) };
        Ok(self.batch_after(last.seq.saturating_sub(1), 1)?.records.pop())
    }
}

/// What a journal's first record says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The run's id.
    pub id: String,
    /// The run's name.
    pub name: String,
    pub(super) seq: u64,
}

/// The run that the journal at `path` belongs to; `None` where there is no journal.
pub fn identity(path: &Path) -> Result<Option<Identity>> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }

    if !path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
        return Ok(None);
    }
    let mut reader = Reader::open(path)?;
    reader.next_line().with_context(|| format!("cannot read {}", path.display()))?;
    if let Ok(Version { format }) = serde_json::from_slice(&reader.line) {
        ensure!(
            format <= FORMAT,
            "{} has format {format}; this roundpen reads up to {FORMAT}. Upgrade roundpen.",
            path.display()
        );
    }
    match serde_json::from_slice(&reader.line) {
        Ok(Record { seq: seq @ ..=MAX_SEQ, body: Body::Start { run_id, name, .. }, .. }) => {
            Ok(Some(Identity { id: run_id, name, seq }))
        }
        _ => bail!(
            "{}, line 1: this is not the start record of a journal; restore the file or move it away",
            path.display()
        ),
    }
}

/// The id of the run whose journal is in `out`.
pub fn run_id(out: &Path) -> Result<Option<String>> {
    Ok(identity(&journal_path(out, 0))?.map(|identity| identity.id))
}

/// The `seq` of the last record in the journal at `path`.
pub(super) fn last_seq(path: &Path) -> Result<u64> {
    Ok(Reader::open(path)?.skip_while(|_| true)?.map_or(0, |head| head.seq))
}

/// The record `seq` of the journal at `path`, if it is there.
pub fn find_record(path: &Path, seq: u64) -> Result<Option<Record>> {
    let record = Reader::open(path)?.batch_after(seq.saturating_sub(1), 1)?.records.pop();
    Ok(record.filter(|record| record.seq == seq))
}

/// Whether the journal at `path` ends with a `finish` record.
pub fn has_ended(path: &Path) -> Result<bool> {
    let last = Reader::open(path)?.last_record()?;
    Ok(matches!(last, Some(Record { body: Body::Finish { .. }, .. })))
}
