//! Takes a journal back to a checkpoint, and marks the records that the file has lost.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;

use super::reader::{Head, Reader};
use super::record::{Body, Mark, Record};
use super::writing::{write_atomically, write_line};

/// Moves the records after `from` to a side file, and puts a `rewind` record in their place. A `gap`
/// record takes the place of earlier ones that are damaged or missing, and `on_loss` gets their steps.
///
/// The journal is replaced, not truncated, so that a crash leaves the old one or the new one, and
/// either holds the highest `seq` ever used.
pub(super) fn cut(
    path: &Path,
    start_seq: u64,
    from: Mark,
    seen_seq: u64,
    on_loss: impl FnOnce(&[RangeInclusive<u64>]) -> Result<()>,
) -> Result<()> {
    let mut reader = Reader::open(path)?;
    let last_seq = reader.skip_while(|_| true)?.map_or(0, |head| head.seq);
    let whole = reader.offset();
    let kept = reader.skip_while(|head| {
        head.seq <= start_seq || (head.seq <= from.seq && head.step <= from.step)
    })?;
    let kept_seq = kept.map_or(start_seq, |head| head.seq).max(start_seq);
    let kept_bytes = reader.offset();
    let seq = last_seq.max(seen_seq).max(kept_seq).saturating_add(1);
    // If an intact record follows, the file has lost nothing, even if it lacks `from.seq`. The
    // checkpoint is then from an attempt that an earlier resume has already cut off.
    let is_intact = |line| Head::of(line).is_some() && body(line) != Some(Body::Gap);
    let ends_early = from.seq != u64::MAX && !reader.read_line()?.is_some_and(is_intact);

    if kept_bytes < whole {
        let mut old = File::open(path)?;
        old.seek(SeekFrom::Start(kept_bytes))?;
        write_atomically(path, &path.with_extension(format!("cut-{seq:08}.jsonl")), |side| {
            io::copy(&mut old.take(whole - kept_bytes), side)?;
            Ok(())
        })?;
    }
    write_atomically(path, path, |file| {
        let mut new =
            NewJournal { file: BufWriter::new(file), last: Mark::default(), lost: vec![] };
        reader.seek(0)?;
        new.copy(&mut reader, kept_bytes, start_seq..=kept_seq)?;
        if ends_early {
            new.mark_gap(from)?;
        }
        let rewind = Body::Rewind { kept_seq: new.last.seq };
        write_line(&mut new.file, Mark { seq, ..from }, rewind, None)?;
        new.file.flush()?;
        if new.lost.is_empty() { Ok(()) } else { on_loss(&new.lost) }
    })
}

fn body(line: &[u8]) -> Option<Body> {
    serde_json::from_slice(line).ok().map(|record: Record| record.body)
}

struct NewJournal<'a> {
    file: BufWriter<&'a mut File>,
    last: Mark,
    /// The steps of each gap.
    lost: Vec<RangeInclusive<u64>>,
}

impl NewJournal<'_> {
    /// Copies the intact lines up to the byte `end`, whose `seq` must rise within `seqs`.
    fn copy(&mut self, old: &mut Reader, end: u64, seqs: RangeInclusive<u64>) -> Result<()> {
        let (mut follows_damage, mut least_seq) = (false, *seqs.start());
        while old.offset() < end
            && let Some(line) = old.read_line()?
        {
            let head = Head::of(line).filter(|head| (least_seq..=*seqs.end()).contains(&head.seq));
            let Some(Head { seq, step, epoch, .. }) = head else {
                follows_damage = true;
                continue;
            };
            if std::mem::take(&mut follows_damage) {
                let before = match body(line) {
                    Some(Body::Rewind { kept_seq }) => kept_seq,
                    _ => u64::MAX,
                };
                self.mark_gap(Mark { seq: before.min(seq.saturating_sub(1)), step, epoch })?;
            }
            self.file.write_all(line)?;
            (self.last, least_seq) = (Mark { seq, step, epoch }, seq + 1);
        }
        Ok(())
    }

    /// Writes a `gap` for the records up to `end`, if any are missing.
    fn mark_gap(&mut self, end: Mark) -> Result<()> {
        if self.last.seq < end.seq {
            self.lost.push(self.last.step..=end.step);
            write_line(&mut self.file, end, Body::Gap, None)?;
            self.last = end;
        }
        Ok(())
    }
}
