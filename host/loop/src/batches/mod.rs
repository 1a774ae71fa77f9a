//! One pass over a dataset: the order of its samples, this rank's share, and the position.

mod batching;
mod prefetch;
mod sampler;
mod stream;

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
pub(crate) use batching::Batching;
use prefetch::Prefetch;
use roundpen_core::data::{Batch, Contents, Dataset, Loader, RngKey, Staged, Uploader};
use roundpen_core::profile::Profiler;
use roundpen_core::ranks::Ranks;
use sampler::Sampler;
use serde::{Deserialize, Serialize};
use stream::{Stream, StreamReader};

/// How far a pass has come. Samples are counted over all ranks, so that the position stays valid
/// with another rank count or batch size; a stream can only count its own batches.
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
    /// With the number of samples that are used up.
    Loader(Box<dyn Loader>, Sampler, usize),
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
        let (used_rows, used_batches) = match (&contents, position) {
            (_, Position::Start) => (0, 0),
            (Contents::Rows(_) | Contents::Loader(_), Position::RowsV1 { rows }) => (rows, 0),
            (
                Contents::Stream(_) | Contents::Resumable(_),
                Position::StreamV1 { batches, ranks: before },
            ) => {
                ensure!(
                    before == ranks.count(),
                    "the checkpoint is in the middle of a stream that {before} ranks read; resume on \
                     {before} ranks, or from a checkpoint at the end of an epoch"
                );
                (0, batches)
            }
            _ => bail!("the checkpoint is in the middle of another kind of training set"),
        };
        let sampler = |rows| Sampler::new(rows, batching, rng_key, used_rows, ranks);
        let numbered = |reader, sampler: Sampler| {
            let numbers = sampler.batch_numbers();
            Self { reader, next_index: numbers.start, length: Some(numbers.end), position }
        };
        let stream = match contents {
            Contents::Rows(set) => {
                let sampler = sampler(set.rows());
                let prefetch = read_ahead(set, sampler, rng_key, uploader)?;
                return Ok(numbered(Reader::Rows(prefetch), sampler));
            }
            Contents::Loader(mut loader) => {
                let sampler = sampler(loader.rows());
                let plan = sampler.shares().map(|share| share.indices);
                loader.start(Box::new(plan.filter(|indices| !indices.is_empty())), rng_key)?;
                return Ok(numbered(Reader::Loader(loader, sampler, used_rows), sampler));
            }
            Contents::Stream(batches) => Stream::Replayed(batches.fuse()),
            Contents::Resumable(stream) => Stream::Resumable(stream),
        };
        let reader = Reader::Stream(StreamReader::new(stream, batching, used_batches, ranks)?);
        Ok(Self { reader, next_index: used_batches, length: None, position })
    }

    /// Whether no rank has another batch.
    pub fn is_over(&self) -> bool {
        match &self.reader {
            Reader::Stream(reader) => !reader.any_rank_has_more,
            _ => self.length.is_some_and(|length| self.next_index >= length),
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
            Reader::Loader(loader, sampler, used) => {
                let (has_samples, rows) = sampler.batch_at(*used);
                (*used, self.position) = (rows, Position::RowsV1 { rows });
                match (has_samples, sampler.has_stand_ins()) {
                    (true, _) => loader.next()?,
                    (false, true) => Staged::standing_in(loader.next()?),
                    (false, false) => Staged::default(),
                }
            }
            Reader::Stream(reader) => {
                self.position =
                    Position::StreamV1 { batches: self.next_index, ranks: ranks.count() };
                reader.next(self.next_index, ranks)?
            }
        };
        Ok(Some(IndexedBatch { data, index, is_last: self.is_over() }))
    }
}

fn read_ahead(
    set: Arc<dyn Dataset>,
    sampler: Sampler,
    rng_key: RngKey,
    uploader: Option<Uploader>,
) -> Result<Prefetch> {
    Prefetch::start(move || {
        sampler.shares().map(move |share| {
            let stage = |batch: Batch| {
                let uploaded = uploader.as_ref().map(|upload| upload(&batch)).transpose()?;
                let staged = Staged { uploaded, ..batch.into() };
                Ok(if share.is_stand_in { Staged::standing_in(staged) } else { staged })
            };
            let staged = match &share.indices[..] {
                [] => Ok(Staged::default()),
                indices => set.fetch(indices, rng_key).and_then(stage),
            };
            (staged, share.used)
        })
    })
}

#[cfg(test)]
mod tests {
    use roundpen_core::config::Amount;

    use super::*;

    #[test]
    fn a_fraction_is_taken_as_written() {
        let batching = |limit| Batching {
            batch_size: 1,
            shuffle: false,
            drop_last: false,
            limit,
            stand_ins: false,
        };
        for percent in 0..=100 {
            let share = format!("{}.{:02}", percent / 100, percent % 100).parse().unwrap();
            assert_eq!(batching(Amount::Fraction(share)).batches(100), percent);
        }
    }
}
