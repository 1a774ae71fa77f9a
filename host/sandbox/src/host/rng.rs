//! A scheduler's random numbers.

use roundpen_core::random::Random;

/// A scheduler's randomness for one call. Nothing carries over between calls, so a resumed run
/// draws what the straight run drew.
pub struct SchedulerRng {
    seed: u64,
    steps: u64,
    call: &'static str,
    /// One for each [`Stream`], made at its first draw: most calls draw nothing.
    streams: [Option<Random>; 2],
}

/// WASI has a stream of its own, because a language's runtime draws from it at unforeseen times.
#[derive(Clone, Copy)]
pub enum Stream {
    System,
    Wasi,
}

impl SchedulerRng {
    pub fn new(seed: u64, steps: u64, call: &'static str) -> Self {
        Self { seed, steps, call, streams: [None, None] }
    }

    pub fn draw(&mut self, stream: Stream) -> u64 {
        let start = || Random::new(self.call, &[self.seed, self.steps, stream as u64]);
        self.streams[stream as usize].get_or_insert_with(start).next_u64()
    }
}
