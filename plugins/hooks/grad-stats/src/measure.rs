//! Statistics of a tensor of any size, read in chunks.

use roundpen_sdk::prelude::*;

const CHUNK: u64 = 1 << 16;

/// Visits every element. `read(first, count)` returns up to `count` elements from index `first`.
fn for_each(read: impl Fn(u64, u64) -> Result<Vec<f64>>, mut visit: impl FnMut(f64)) -> Result {
    let mut first = 0;
    loop {
        let values = read(first, CHUNK)?;
        values.iter().copied().for_each(&mut visit);
        if (values.len() as u64) < CHUNK {
            return Ok(());
        }
        first += CHUNK;
    }
}

/// The range and the sums count only the finite elements.
pub struct Moments {
    low: f64,
    high: f64,
    sum: f64,
    sum_of_squares: f64,
    /// What the elements that are not finite add to the norm: 0, infinity or NaN.
    non_finite: f64,
}

impl Moments {
    pub fn of(read: impl Fn(u64, u64) -> Result<Vec<f64>>) -> Result<Self> {
        let mut moments =
            Self { low: f64::MAX, high: f64::MIN, sum: 0.0, sum_of_squares: 0.0, non_finite: 0.0 };
        for_each(read, |value| {
            if !value.is_finite() {
                moments.non_finite += value.abs();
                return;
            }
            moments.low = if value < moments.low { value } else { moments.low };
            moments.high = if value > moments.high { value } else { moments.high };
            moments.sum += value;
            moments.sum_of_squares += value * value;
        })?;
        Ok(moments)
    }

    pub fn norm(&self) -> f64 {
        self.sum_of_squares.sqrt() + self.non_finite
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
        assert_eq!(measure(&[1.0; 4 * CHUNK as usize]), (512.0, Some(vec![0, 4 * CHUNK])));
        assert_eq!(measure(&[1.0, f64::NEG_INFINITY]), (f64::INFINITY, Some(vec![0, 1])));
        assert!(matches!(measure(&[f64::NAN]), (norm, None) if norm.is_nan()));
    }
}
