//! How ranks divide an optimizer's state (ZeRO stage 1).

use anyhow::Result;
use tch::Tensor;

use crate::arrays::flat;

/// Cuts fall on multiples of this, so that vectorised kernels round as they do without them.
const GRAIN: usize = 64;

/// Where one parameter is cut: rank `r` has the elements from `self.0[r]` to `self.0[r + 1]`, in
/// the order of memory. Most parameters belong to one rank.
#[derive(Debug, PartialEq, Eq)]
pub struct Cuts(Vec<usize>);

impl Cuts {
    /// Lays parameters of these sizes end to end, and gives each rank an equal stretch.
    pub fn of(sizes: &[usize], ranks: usize) -> Vec<Self> {
        let total: usize = sizes.iter().sum();
        let mut start = 0;
        let cut = |&size: &usize| {
            let at =
                |rank: usize| (total * rank / ranks).saturating_sub(start).next_multiple_of(GRAIN);
            let cuts = (0..=ranks).map(|rank| at(rank).min(size)).collect();
            start += size;
            Self(cuts)
        };
        sizes.iter().map(cut).collect()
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
            let cuts = Cuts::of(&sizes, ranks);
            for (Cuts(cuts), size) in cuts.iter().zip(sizes) {
                assert!(cuts.is_sorted() && cuts[0] == 0 && cuts[ranks] == size);
            }
            for rank in 0..ranks {
                let share: usize = cuts.iter().map(|cuts| cuts.0[rank + 1] - cuts.0[rank]).sum();
                assert!(share.abs_diff(101_770 / ranks) <= GRAIN);
            }
        }
    }
}
