//! A pass over each rank's own stream. It lasts until every rank's has ended, and a rank whose own
//! has ended joins without samples.

use std::iter::Fuse;

use anyhow::{Result, bail};
use roundpen_core::config::Amount;
use roundpen_core::data::{BatchStream, ResumableStream, Staged};
use roundpen_core::ranks::Ranks;

use super::batching::Batching;

pub(super) enum Stream {
    /// It begins at its start, so a resume reads and drops the batches that were used.
    Replayed(Fuse<BatchStream>),
    Resumable(Box<dyn ResumableStream>),
}

pub(super) struct StreamReader {
    stream: Stream,
    limit: u64,
    stand_ins: bool,
    ahead: Option<Staged>,
    pub any_rank_has_more: bool,
    pub skipped_empty: bool,
}

impl StreamReader {
    /// Collective: begins after the `used` batches.
    pub fn new(stream: Stream, batching: Batching, used: u64, ranks: &dyn Ranks) -> Result<Self> {
        let limit = match batching.limit {
            Amount::Count(count) => count,
            Amount::Fraction(1.0) => u64::MAX,
            Amount::Fraction(0.0) => 0,
            Amount::Fraction(share) => bail!(
                "a stream has no length to take {share} of; limit its batches by a whole number"
            ),
        };
        let mut reader = Self {
            stream,
            limit,
            stand_ins: batching.stand_ins,
            ahead: None,
            any_rank_has_more: false,
            skipped_empty: false,
        };
        if matches!(reader.stream, Stream::Replayed(_)) {
            (0..used).try_for_each(|_| reader.read().map(drop))?;
        }
        reader.look_ahead(used, ranks)?;
        Ok(reader)
    }

    /// Collective: gives the batch that was read ahead, and reads the one with the index `following`.
    pub fn next(&mut self, following: u64, ranks: &dyn Ranks) -> Result<Staged> {
        let batch = match (self.ahead.take(), &mut self.stream) {
            (Some(batch), _) => batch,
            (None, Stream::Resumable(stream)) if self.stand_ins => {
                Staged::standing_in(stream.stand_in()?)
            }
            (None, _) => Staged::default(),
        };
        self.look_ahead(following, ranks).map(|()| batch)
    }

    fn read(&mut self) -> Result<Option<Staged>> {
        let batches = match &mut self.stream {
            Stream::Resumable(stream) => return stream.next(),
            Stream::Replayed(batches) => batches,
        };
        loop {
            match batches.next().transpose()? {
                Some(batch) if batch.rows == 0 => self.skipped_empty = true,
                batch => return Ok(batch.map(Staged::from)),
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
