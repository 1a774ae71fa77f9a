//! The limit on a plugin's log lines, and which lines it has logged before.

use std::time::Instant;

use roundpen_core::logging::LogMemory;

/// How many seconds' worth of lines may come at once.
const BURST_SECONDS: f64 = 5.0;

/// Shared by a plugin's instances, so a restart neither repeats a line nor resets the rate limit.
pub struct LogState {
    /// Debug and trace lines have a bucket of their own, and so cannot crowd out a warning.
    buckets: [TokenBucket; 2],
    pub memory: LogMemory,
    /// Whether lines are only counted, and not shown.
    pub is_hidden: bool,
}

impl LogState {
    pub fn new(rate: u32) -> Self {
        let bucket = TokenBucket::new(rate, Instant::now());
        Self { buckets: [bucket; 2], memory: LogMemory::default(), is_hidden: false }
    }

    /// Counts a line. Says whether it may be shown, and whether an earlier one was dropped.
    pub fn admit(&mut self, is_detail: bool) -> (bool, bool) {
        let bucket = &mut self.buckets[usize::from(is_detail)];
        let (allowed, exceeded_before) = (bucket.take(Instant::now()), bucket.exceeded);
        bucket.exceeded |= !allowed;
        (allowed, exceeded_before)
    }
}

#[derive(Clone, Copy)]
struct TokenBucket {
    rate: f64,
    lines: f64,
    updated: Instant,
    exceeded: bool,
}

impl TokenBucket {
    fn new(rate: u32, now: Instant) -> Self {
        let rate = f64::from(rate);
        Self { rate, lines: rate * BURST_SECONDS, updated: now, exceeded: false }
    }

    fn take(&mut self, now: Instant) -> bool {
        let earned = (now - self.updated).as_secs_f64() * self.rate;
        self.lines = (self.lines + earned).min(self.rate * BURST_SECONDS);
        self.updated = now;
        let allowed = self.lines >= 1.0;
        self.lines -= f64::from(u8::from(allowed));
        allowed
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn allows_a_burst_and_then_the_rate() {
        let start = Instant::now();
        let mut bucket = TokenBucket::new(10, start);
        let allowed = [0, 1, 2, 1000].map(|seconds| {
            (0..500).filter(|_| bucket.take(start + Duration::from_secs(seconds))).count()
        });
        assert_eq!(allowed, [50, 10, 10, 50]);
    }
}
