//! `[ema]`.

use serde::{Deserialize, Serialize};

use super::mistake::{Checked, require};

/// An exponential moving average of the weights, as `torch.optim.swa_utils` keeps it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EmaConfig {
    /// The share of the average that each update keeps.
    pub decay: f64,
    /// Whether floating-point buffers are averaged too. Otherwise the model's own are used.
    pub use_buffers: bool,
    /// The first step whose weights count.
    pub start_step: u64,
    /// Only every nth step counts.
    pub every_n_steps: u64,
}

impl Default for EmaConfig {
    fn default() -> Self {
        Self { decay: 0.999, use_buffers: false, start_step: 0, every_n_steps: 1 }
    }
}

impl EmaConfig {
    /// Whether the weights after `step` steps go into the average.
    pub fn is_due(&self, step: u64) -> bool {
        step >= self.start_step && step.is_multiple_of(self.every_n_steps)
    }

    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        let problem = format!("is {}; give a number from 0 to below 1, such as 0.999", self.decay);
        require((0.0..1.0).contains(&self.decay), "decay", problem)?;
        require(self.every_n_steps > 0, "every_n_steps", "is 0; give 1 or more")
    }
}
