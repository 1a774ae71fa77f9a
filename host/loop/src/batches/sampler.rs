//! The order of a pass over numbered samples, and this rank's share of each batch.

use std::ops::Range;

use roundpen_core::data::RngKey;
use roundpen_core::random::Random;
use roundpen_core::ranks::Ranks;

use super::batching::Batching;

#[derive(Clone, Copy)]
pub(super) struct Sampler {
    samples: usize,
    batching: Batching,
    rng_key: RngKey,
    /// The part of the order that is still to be used.
    start: usize,
    end: usize,
    rank: usize,
    ranks: usize,
}

/// This rank's part of one batch.
pub(super) struct Share {
    pub indices: Vec<usize>,
    /// Whether this rank has no samples, and `indices` are the main rank's.
    pub is_stand_in: bool,
    /// The samples that are used up after the batch.
    pub used: usize,
}

impl Sampler {
    pub fn new(
        samples: usize,
        batching: Batching,
        rng_key: RngKey,
        used: usize,
        ranks: &dyn Ranks,
    ) -> Self {
        let batches = batching.batches(samples) as usize;
        let end = samples.min(batches.saturating_mul(batching.batch_size));
        let (rank, ranks) = (ranks.rank(), ranks.count());
        Self { samples, batching, rng_key, start: used, end, rank, ranks }
    }

    pub fn has_stand_ins(&self) -> bool {
        self.batching.stand_ins
    }

    /// The numbers, within the pass, of the batches that are left.
    pub fn batch_numbers(&self) -> Range<u64> {
        let batches = |samples: usize| samples.div_ceil(self.batching.batch_size) as u64;
        batches(self.start)..batches(self.start) + batches(self.end.saturating_sub(self.start))
    }

    /// Whether this rank has a part in the batch that begins at `start`, and where that batch ends.
    pub fn batch_at(&self, start: usize) -> (bool, usize) {
        let end = self.end.min(start.saturating_add(self.batching.batch_size));
        (self.rank < end - start, end)
    }

    pub fn shares(self) -> impl Iterator<Item = Share> + Send + Sync {
        let mut order: Vec<usize> = (0..self.samples).collect();
        if self.batching.shuffle {
            Random::new("order", &[self.rng_key.seed, self.rng_key.epoch]).shuffle(&mut order);
        }
        (self.start..self.end).step_by(self.batching.batch_size).map(move |start| {
            let (has_samples, used) = self.batch_at(start);
            let is_stand_in = !has_samples && self.has_stand_ins();
            let own = share(used - start, if is_stand_in { 0 } else { self.rank }, self.ranks);
            Share { indices: order[start..used][own].to_vec(), is_stand_in, used }
        })
    }
}

/// A rank's samples of a batch. The first ranks take the remainder, so no sample is repeated.
fn share(samples: usize, rank: usize, ranks: usize) -> Range<usize> {
    let start = |rank: usize| rank * (samples / ranks) + rank.min(samples % ranks);
    start(rank)..start(rank + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_each_sample_once() {
        assert_eq!([0, 1, 2].map(|rank| share(8, rank, 3)), [0..3, 3..6, 6..8]);
        assert_eq!([0, 1].map(|rank| share(1, rank, 2)), [0..1, 1..1]);
    }
}
