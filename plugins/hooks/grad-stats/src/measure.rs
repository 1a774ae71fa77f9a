//! Statistics of a tensor of any size, read piece by piece.

use roundpen_sdk::prelude::*;

const PIECE: u64 = 1 << 16;

/// `read` gives up to so many elements from a first one.
fn for_each(read: impl Fn(u64, u64) -> Result<Vec<f64>>, mut visit: impl FnMut(f64)) -> Result {
    let mut first = 0;
    loop {
        let values = read(first, PIECE)?;
        values.iter().copied().for_each(&mut visit);
        if (values.len() as u64) < PIECE {
            return Ok(());
        }
        first += PIECE;
    }
}

/// All but `others` are over the finite elements.
pub struct Moments {
    low: f64,
    high: f64,
    sum: f64,
    sum_of_squares: f64,
    /// What the other elements add to the norm: 0, infinity or NaN.
    others: f64,
}

impl Moments {
    pub fn of(read: impl Fn(u64, u64) -> Result<Vec<f64>>) -> Result<Self> {
        let mut own =
            Self { low: f64::MAX, high: f64::MIN, sum: 0.0, sum_of_squares: 0.0, others: 0.0 };
        for_each(read, |value| {
            if !value.is_finite() {
                own.others += value.abs();
                return;
            }
            own.low = if value < own.low { value } else { own.low };
            own.high = if value > own.high { value } else { own.high };
            own.sum += value;
            own.sum_of_squares += value * value;
        })?;
        Ok(own)
    }

    pub fn norm(&self) -> f64 {
        self.sum_of_squares.sqrt() + self.others
    }

    /// Equal bins from the lowest to the highest finite element, if there is one.
    pub fn histogram(
        &self,
        name: String,
        bins: usize,
        read: impl Fn(u64, u64) -> Result<Vec<f64>>,
    ) -> Result<Option<Histogram>> {
        let Self { mut low, mut high, sum, sum_of_squares, .. } = *self;
        if low > high || !sum_of_squares.is_finite() {
            return Ok(None);
        } else if low == high {
            (low, high) = (low - 0.5, high + 0.5);
        }
        let (mut counts, width) = (vec![0; bins], (high - low) / bins as f64);
        for_each(read, |value| {
            if value.is_finite() {
                counts[(((value - low) / width) as usize).min(bins - 1)] += 1;
            }
        })?;
        let edges =
            (0..bins).map(|bin| (low + width * bin as f64).min(high)).chain([high]).collect();
        Ok(Some(Histogram::new(name, edges, counts, sum, sum_of_squares)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(values: &[f64]) -> (f64, Option<Vec<u64>>) {
        let read = |first, count| {
            Ok(values.iter().skip(first as usize).take(count as usize).copied().collect())
        };
        let moments = Moments::of(read).unwrap();
        (moments.norm(), moments.histogram("a".into(), 2, read).unwrap().map(|h| h.counts))
    }

    #[test]
    fn counts_each_finite_element_once() {
        assert_eq!(measure(&[3.0, -4.0, 0.0]), (5.0, Some(vec![1, 2])));
        assert_eq!(measure(&[1.0; 4 * PIECE as usize]), (512.0, Some(vec![0, 4 * PIECE])));
        assert_eq!(measure(&[1.0, f64::NEG_INFINITY]), (f64::INFINITY, Some(vec![0, 1])));
        assert!(matches!(measure(&[f64::NAN]), (norm, None) if norm.is_nan()));
    }
}
