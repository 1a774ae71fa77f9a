//! One pass over a dataset: the order of its samples, this rank's share, and the position.

mod prefetch;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use prefetch::Prefetch;
use roundpen_core::config::Amount;
use roundpen_core::data::{Batch, BatchStream, Contents, Dataset, RngKey, Staged, Uploader};
use roundpen_core::profile::Profiler;
use roundpen_core::random::Random;
use roundpen_core::ranks::Ranks;

/// How far a pass has come. Rows count over all ranks, so that it holds for another rank count or
/// batch size; a stream can only count its own batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(crate) enum Position {
    #[default]
    Start,
    RowsV1 {
        rows: usize,
    },
    StreamV1 {
        batches: u64,
        ranks: usize,
    },
}

/// How a dataset is cut into batches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batching {
    pub batch_size: usize,
    pub shuffle: bool,
    pub drop_last: bool,
    pub limit: Amount,
}

impl Batching {
    /// The batches of a whole pass over that many rows.
    pub fn batches(&self, rows: usize) -> u64 {
        let all =
            if self.drop_last { rows / self.batch_size } else { rows.div_ceil(self.batch_size) };
        self.limit.of(all as u64).min(all as u64)
    }
}

/// Warns of the first batch without samples that a run's streams give.
#[derive(Default)]
pub(crate) struct EmptyBatchWarning {
    was_given: bool,
}

impl EmptyBatchWarning {
    pub fn check(&mut self, batches: &BatchIterator) {
        if batches.skipped_empty_batch() && !std::mem::replace(&mut self.was_given, true) {
            tracing::warn!(
                audience = "all",
                "skipping a batch without rows, and any more without a word"
            );
        }
    }
}

/// This rank's share of one batch.
pub(crate) struct IndexedBatch {
    pub data: Staged,
    /// From 0, within the pass.
    pub index: u64,
    pub is_last: bool,
}

pub(crate) struct BatchIterator {
    reader: Reader,
    pub next_index: u64,
    /// The batches of the whole pass, where that is known.
    pub length: Option<u64>,
    pub position: Position,
}

enum Reader {
    Rows(Prefetch),
    Stream(StreamReader),
}

impl BatchIterator {
    /// Starts at `position`. Collective where the contents are a stream.
    pub fn new(
        contents: Contents,
        batching: Batching,
        rng_key: RngKey,
        position: Position,
        ranks: &dyn Ranks,
        uploader: Option<Uploader>,
    ) -> Result<Self> {
        let (reader, next_index, length) = match (contents, position) {
            (Contents::Rows(set), Position::Start) => {
                read_rows(set, batching, rng_key, 0, ranks, uploader)?
            }
            (Contents::Rows(set), Position::RowsV1 { rows }) => {
                read_rows(set, batching, rng_key, rows, ranks, uploader)?
            }
            (Contents::Stream(stream), Position::Start) => read_stream(stream, batching, 0, ranks)?,
            (Contents::Stream(stream), Position::StreamV1 { batches, ranks: before }) => {
                ensure!(
                    before == ranks.count(),
                    "the checkpoint is in the middle of a stream that {before} ranks read; resume on \
                     {before} ranks, or from a checkpoint at the end of an epoch"
                );
                read_stream(stream, batching, batches, ranks)?
            }
            _ => bail!("the checkpoint is in the middle of another kind of training set"),
        };
        Ok(Self { reader, next_index, length, position })
    }

    /// Whether no rank has another batch.
    pub fn is_over(&self) -> bool {
        match &self.reader {
            Reader::Rows(_) => self.length.is_some_and(|length| self.next_index >= length),
            Reader::Stream(reader) => !reader.any_rank_has_more,
        }
    }

    /// Whether a stream gave a batch without samples, which was passed over.
    fn skipped_empty_batch(&self) -> bool {
        matches!(&self.reader, Reader::Stream(reader) if reader.skipped_empty)
    }

    /// The next batch. Collective where the contents are a stream.
    pub fn next(&mut self, ranks: &dyn Ranks, profiler: &Profiler) -> Result<Option<IndexedBatch>> {
        ranks.check()?;
        let _span = profiler.span("data");
        if self.is_over() {
            return Ok(None);
        }
        let index = self.next_index;
        self.next_index += 1;
        let data = match &mut self.reader {
            Reader::Rows(prefetch) => {
                let (batch, rows) = prefetch.next()?;
                self.position = Position::RowsV1 { rows };
                batch?
            }
            Reader::Stream(reader) => {
                let batch = reader.ahead.take().unwrap_or_default();
                reader.look_ahead(self.next_index, ranks)?;
                self.position =
                    Position::StreamV1 { batches: self.next_index, ranks: ranks.count() };
                batch.into()
            }
        };
        Ok(Some(IndexedBatch { data, index, is_last: self.is_over() }))
    }
}

type Started = (Reader, u64, Option<u64>);

fn read_rows(
    set: Arc<dyn Dataset>,
    batching: Batching,
    rng_key: RngKey,
    used: usize,
    ranks: &dyn Ranks,
    uploader: Option<Uploader>,
) -> Result<Started> {
    let end =
        set.rows().min((batching.batches(set.rows()) as usize).saturating_mul(batching.batch_size));
    let first = used.div_ceil(batching.batch_size) as u64;
    let length = first + end.saturating_sub(used).div_ceil(batching.batch_size) as u64;
    let (rank, count) = (ranks.rank(), ranks.count());
    let prefetch = Prefetch::start(move || {
        let mut order: Vec<usize> = (0..set.rows()).collect();
        if batching.shuffle {
            Random::new("order", &[rng_key.seed, rng_key.epoch]).shuffle(&mut order);
        }
        (used..end).step_by(batching.batch_size).map(move |start| {
            let rows = &order[start..end.min(start.saturating_add(batching.batch_size))];
            let own = &rows[share(rows.len(), rank, count)];
            let stage = |batch: Batch| {
                let uploaded = uploader.as_ref().map(|upload| upload(&batch)).transpose()?;
                Ok(Staged { batch, uploaded })
            };
            let staged = match own {
                [] => Ok(Staged::default()),
                _ => set.fetch(own, rng_key).and_then(stage),
            };
            (staged, start + rows.len())
        })
    })?;
    Ok((Reader::Rows(prefetch), first, Some(length)))
}

/// A rank's rows of a batch. The first ranks take the odd ones, and no row is added.
fn share(rows: usize, rank: usize, ranks: usize) -> Range<usize> {
    let start = |rank: usize| rank * (rows / ranks) + rank.min(rows % ranks);
    start(rank)..start(rank + 1)
}

/// A pass lasts until every rank's stream has ended; a rank whose own has ended joins without rows.
struct StreamReader {
    stream: std::iter::Fuse<BatchStream>,
    limit: u64,
    ahead: Option<Batch>,
    any_rank_has_more: bool,
    skipped_empty: bool,
}

fn read_stream(
    stream: BatchStream,
    batching: Batching,
    used: u64,
    ranks: &dyn Ranks,
) -> Result<Started> {
    let limit = match batching.limit {
        Amount::Count(count) => count,
        Amount::Fraction(1.0) => u64::MAX,
        Amount::Fraction(0.0) => 0,
        Amount::Fraction(share) => {
            bail!("a stream has no length to take {share} of; limit its batches by a whole number")
        }
    };
    let stream = stream.fuse();
    let mut reader =
        StreamReader { stream, limit, ahead: None, any_rank_has_more: false, skipped_empty: false };
    for _ in 0..used {
        reader.read()?;
    }
    reader.look_ahead(used, ranks)?;
    Ok((Reader::Stream(reader), used, None))
}

impl StreamReader {
    fn read(&mut self) -> Result<Option<Batch>> {
        loop {
            match self.stream.next().transpose()? {
                Some(batch) if batch.rows == 0 => self.skipped_empty = true,
                batch => return Ok(batch),
            }
        }
    }

    fn look_ahead(&mut self, index: u64, ranks: &dyn Ranks) -> Result<()> {
        self.ahead = if index < self.limit { self.read()? } else { None };
        let answers = ranks.all_gather(&[self.ahead.is_some().into()])?;
        self.any_rank_has_more = answers.iter().any(|answer| answer == &[1]);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_each_row_once() {
        assert_eq!([0, 1, 2].map(|rank| share(8, rank, 3)), [0..3, 3..6, 6..8]);
        assert_eq!([0, 1].map(|rank| share(1, rank, 2)), [0..1, 1..1]);
    }

    #[test]
    fn a_fraction_is_taken_as_written() {
        let batching = |limit| Batching { batch_size: 1, shuffle: false, drop_last: false, limit };
        for percent in 0..=100 {
            let share = format!("{}.{:02}", percent / 100, percent % 100).parse().unwrap();
            assert_eq!(batching(Amount::Fraction(share)).batches(100), percent);
        }
    }
}
