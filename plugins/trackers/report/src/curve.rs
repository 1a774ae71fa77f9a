//! A curve of any length in a bounded number of buckets. Each keeps its lowest and its highest
//! point, so no spike is lost, and its mean, for smoothing.

use std::fmt::Write;

use roundpen_sdk::prelude::*;

#[derive(Clone, Copy)]
struct Bucket {
    low: (u64, f64),
    high: (u64, f64),
    mean: (f64, f64),
    count: u64,
}

impl Bucket {
    fn join(self, other: Self) -> Self {
        let count = self.count + other.count;
        let share = other.count as f64 / count as f64;
        let blend =
            |own: f64, other: f64| (own * (1.0 - share) + other * share).clamp(f64::MIN, f64::MAX);
        Self {
            low: if other.low.1 < self.low.1 { other.low } else { self.low },
            high: if other.high.1 > self.high.1 { other.high } else { self.high },
            mean: (blend(self.mean.0, other.mean.0), blend(self.mean.1, other.mean.1)),
            count,
        }
    }
}

#[derive(Default)]
pub struct Curve {
    buckets: Vec<Bucket>,
    /// A full bucket holds two to this power of points.
    halvings: u32,
    last: Option<f64>,
    /// The first few steps whose value was not finite, and how many there are in all.
    gaps: (Vec<u64>, u64),
}

impl Curve {
    pub fn push(&mut self, step: u64, value: f64, most: usize) {
        self.last = Some(value);
        if !value.is_finite() {
            self.gaps.0.extend((self.gaps.1 < 8).then_some(step));
            self.gaps.1 += 1;
            return;
        }
        let point = Bucket {
            low: (step, value),
            high: (step, value),
            mean: (step as f64, value),
            count: 1,
        };
        match self.buckets.last_mut() {
            Some(open) if open.count >> self.halvings == 0 => *open = open.join(point),
            _ => self.buckets.push(point),
        }
        self.shrink_to(most);
    }

    pub fn shrink_to(&mut self, most: usize) {
        while self.buckets.len() > most {
            let pairs =
                self.buckets.chunks(2).filter_map(|pair| pair.iter().copied().reduce(Bucket::join));
            self.buckets = pairs.collect();
            self.halvings += 1;
        }
    }

    /// `points` and `means` are flat lists of steps and values; `means` is empty where it would
    /// equal `points`.
    pub fn to_json(&self, name: &str) -> Option<String> {
        let (mut points, mut means) = (String::new(), String::new());
        let push = |to: &mut String, (step, value): (u64, f64)| {
            // Rounding up must not make the largest numbers infinite.
            _ = write!(to, "{step},{:.6e},", value.clamp(-1e308, 1e308));
        };
        for &Bucket { low, high, mean, .. } in &self.buckets {
            let (first, second) = if low.0 <= high.0 { (low, high) } else { (high, low) };
            push(&mut points, first);
            if second != first {
                push(&mut points, second);
            }
            if self.halvings > 0 {
                push(&mut means, (mean.0.round() as u64, mean.1));
            }
        }
        Some(format!(
            r#"{{"name":{},"last":{},"gaps":{},"points":[{}],"means":[{}]}}"#,
            json!(name),
            json_number(self.last?),
            json!(self.gaps),
            points.trim_end_matches(','),
            means.trim_end_matches(',')
        ))
    }
}
