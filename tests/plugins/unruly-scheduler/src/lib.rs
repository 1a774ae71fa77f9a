//! A scheduler that misbehaves as its settings say.

use mischief::{Act, wasi};
use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Unruly {
    /// Done in its step number `at`, from 1.
    act: Act,
    at: u64,
    /// The rate that it sets in that step, such as "NaN".
    rate: Option<String>,
    /// Whether each rate comes from every clock and source of randomness that it can reach.
    gamble: bool,
    #[serde(skip)]
    steps: u64,
}

impl Scheduler for Unruly {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.steps)
    }

    fn step(&mut self, _: Option<f64>, groups: &mut [Group]) -> Result {
        self.steps += 1;
        if self.gamble {
            let clocks = system::now().to_bits()
                ^ u64::from(wasi::wall_clock::now().nanoseconds)
                ^ wasi::monotonic_clock::now();
            let noise = clocks ^ system::random_bits() ^ wasi::random::get_random_u64();
            groups[0].set_lr((noise % 100_000) as f64 * 1e-7);
        }
        if self.steps == self.at {
            self.act.perform()?;
            if let Some(rate) = &self.rate {
                groups[0].set_lr(rate.parse()?);
            }
        }
        Ok(())
    }
}

export_scheduler!(Unruly);
