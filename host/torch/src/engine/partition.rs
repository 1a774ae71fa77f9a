//! How ranks divide an optimizer's state (ZeRO stage 1).

use anyhow::Result;
use tch::Tensor;

use crate::arrays::flat;

/// Boundaries fall on multiples of this, so that vectorised kernels round as they do on a whole tensor.
const ALIGNMENT: usize = 64;

/// How one parameter is divided: rank `r` has the elements from `self.0[r]` to `self.0[r + 1]`, in
/// the order of memory. Most parameters belong to one rank.
#[derive(Debug, PartialEq, Eq)]
pub struct Partition(Vec<usize>);

impl Partition {
    /// Lays parameters of these sizes end to end, and gives each rank an equal stretch.
    pub fn of(sizes: &[usize], ranks: usize) -> Vec<Self> {
        let total: usize = sizes.iter().sum();
        let mut start = 0;
        let divide = |&size: &usize| {
            let at = |rank: usize| {
                (total * rank / ranks).saturating_sub(start).next_multiple_of(ALIGNMENT)
            };
            let bounds = (0..=ranks).map(|rank| at(rank).min(size)).collect();
            start += size;
            Self(bounds)
        };
        sizes.iter().map(divide).collect()
    }

    /// The part of `tensor` that belongs to `rank`, as a view.
    pub fn part(&self, tensor: &Tensor, rank: usize) -> Result<Tensor> {
        let (start, end) = (self.0[rank], self.0[rank + 1]);
        Ok(flat(tensor)?.f_narrow(0, start as i64, (end - start) as i64)?)
    }

    /// Whether `rank` has any of it.
    pub fn has_part(&self, rank: usize) -> bool {
        self.0[rank] < self.0[rank + 1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_has_one_rank_and_shares_are_even() {
        let sizes = [100_352, 128, 0, 1280, 10];
        for ranks in 1..6 {
            let partitions = Partition::of(&sizes, ranks);
            for (Partition(bounds), size) in partitions.iter().zip(sizes) {
                assert!(bounds.is_sorted() && bounds[0] == 0 && bounds[ranks] == size);
            }
            for rank in 0..ranks {
                let share: usize = partitions.iter().map(|p| p.0[rank + 1] - p.0[rank]).sum();
                assert!(share.abs_diff(101_770 / ranks) <= ALIGNMENT);
            }
        }
    }
}
