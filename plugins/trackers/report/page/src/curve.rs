//! A curve of any length in a bounded number of buckets. Each keeps its lowest and its highest
//! point, so no spike is lost, and its mean, for smoothing.

use std::fmt::Write;

use serde_json::{Value, json};

/// How many of the values that are not finite get a mark.
const MARKED_NON_FINITE: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub struct Point {
    pub step: f64,
    /// The time spent in training since the run began.
    pub seconds: f64,
    pub value: f64,
}

impl Point {
    /// Adds the point to a flat list of steps, seconds and values, in about 30 bytes.
    fn write_to(self, list: &mut String) {
        // Rounding up must not make the largest numbers infinite.
        let value = self.value.clamp(-1e308, 1e308);
        let seconds = ((self.seconds * 1e6).round() / 1e6) as f32;
        let comma = if list.is_empty() { "" } else { "," };
        _ = write!(list, "{comma}{},{seconds},{value:.6e}", self.step.round());
    }

    /// With all digits, and with the journal's words for what is not finite.
    fn to_json(self) -> Value {
        let value = match self.value {
            f64::INFINITY => json!("Infinity"),
            f64::NEG_INFINITY => json!("-Infinity"),
            value if value.is_nan() => json!("NaN"),
            value => json!(value),
        };
        json!({"step": self.step, "seconds": self.seconds, "value": value})
    }
}

#[derive(Clone, Copy)]
struct Bucket {
    low: Point,
    high: Point,
    mean: Point,
    count: u64,
}

impl Bucket {
    /// Of equal values, it keeps the earlier.
    fn join(self, later: Self) -> Self {
        let count = self.count + later.count;
        let fraction = later.count as f64 / count as f64;
        let blend = |earlier: f64, other: f64| {
            (earlier * (1.0 - fraction) + other * fraction).clamp(f64::MIN, f64::MAX)
        };
        Self {
            low: if later.low.value < self.low.value { later.low } else { self.low },
            high: if later.high.value > self.high.value { later.high } else { self.high },
            mean: Point {
                step: blend(self.mean.step, later.mean.step),
                seconds: blend(self.mean.seconds, later.mean.seconds),
                value: blend(self.mean.value, later.mean.value),
            },
            count,
        }
    }
}

#[derive(Default)]
pub struct Curve {
    buckets: Vec<Bucket>,
    /// A full bucket holds `2^halvings` points.
    halvings: u32,
    last: Option<Point>,
    non_finite: u64,
    first_non_finite: Vec<Point>,
}

impl Curve {
    pub fn bucket_count(&self) -> usize {
        self.buckets.len()
    }

    pub fn push(&mut self, point: Point, max_buckets: usize) {
        self.last = Some(point);
        if !point.value.is_finite() {
            self.non_finite += 1;
            if self.first_non_finite.len() < MARKED_NON_FINITE {
                self.first_non_finite.push(point);
            }
            return;
        }
        let new = Bucket { low: point, high: point, mean: point, count: 1 };
        match self.buckets.last_mut() {
            Some(open) if open.count >> self.halvings == 0 => *open = open.join(new),
            _ => self.buckets.push(new),
        }
        self.shrink_to(max_buckets);
    }

    pub fn shrink_to(&mut self, max_buckets: usize) {
        while self.buckets.len() > max_buckets {
            let pairs =
                self.buckets.chunks(2).filter_map(|pair| pair.iter().copied().reduce(Bucket::join));
            self.buckets = pairs.collect();
            self.halvings += 1;
        }
    }

    /// `means` is empty where it would equal `points`.
    pub fn to_json(&self, name: &str) -> String {
        let (mut points, mut means) = (String::new(), String::new());
        for &Bucket { low, high, mean, .. } in &self.buckets {
            let is_rising = (low.step, low.seconds) <= (high.step, high.seconds);
            let (first, second) = if is_rising { (low, high) } else { (high, low) };
            first.write_to(&mut points);
            if second != first {
                second.write_to(&mut points);
            }
            if self.halvings > 0 {
                mean.write_to(&mut means);
            }
        }
        let whole = self.buckets.iter().copied().reduce(Bucket::join);
        let marked: Value = self.first_non_finite.iter().map(|point| point.to_json()).collect();
        let facts = json!({
            "name": name,
            "lowest": whole.map(|whole| whole.low.to_json()),
            "highest": whole.map(|whole| whole.high.to_json()),
            "last": self.last.map(Point::to_json),
            "nonFinite": {"count": self.non_finite, "first": marked},
        });
        crate::history::with_lists(&facts, &[("points", &points), ("means", &means)])
    }
}
