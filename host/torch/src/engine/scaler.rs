//! The loss scale that keeps small float16 gradients from vanishing.

use serde::{Deserialize, Serialize};

/// `torch.amp.GradScaler` with its defaults. It sees only reduced gradients, so all ranks agree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scaler {
    pub scale: f64,
    /// Updates since the scale last changed.
    streak: u32,
    /// The weight of the last step. Weights are measured against it, so that their size, samples or
    /// thousands of tokens, does not add to the scale.
    pub unit: f64,
}

impl Scaler {
    const GROWTH_INTERVAL: u32 = 2000;
    /// Gradients that are not finite at this scale did not merely overflow.
    const MIN_SCALE: f64 = 1.0 / 256.0;
    const MAX_SCALE: f64 = (1u64 << 32) as f64;

    pub fn new(unit: f64) -> Self {
        Self { scale: 65536.0, streak: 0, unit }
    }

    pub fn can_shrink(&self) -> bool {
        self.scale > Self::MIN_SCALE
    }

    pub fn overflowed(&mut self) {
        (self.scale, self.streak) = (self.scale / 2.0, 0);
    }

    pub fn updated(&mut self) {
        self.streak += 1;
        if self.streak == Self::GROWTH_INTERVAL {
            (self.scale, self.streak) = ((self.scale * 2.0).min(Self::MAX_SCALE), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_on_overflow_and_doubles_after_2000_updates_without_one() {
        let mut scaler = Scaler::new(1.0);
        (0..1999).for_each(|_| scaler.updated());
        scaler.overflowed();
        (0..1999).for_each(|_| scaler.updated());
        assert_eq!(scaler.scale, 32768.0);
        scaler.updated();
        assert_eq!(scaler.scale, 65536.0);
    }
}
