//! `torch.optim.SGD`, on its fused kernel.

use anyhow::Result;
use roundpen_core::config::{Checked, require};
use serde::{Deserialize, Serialize};

use super::interface::{Algorithm, Rates, Update, not_negative};
use crate::bridge::ops::{Fused, Kernel};

#[derive(Serialize, Deserialize)]
#[serde(default)]
pub struct Sgd {
    lr: f64,
    weight_decay: f64,
    maximize: bool,
    momentum: f64,
    dampening: f64,
    nesterov: bool,
}

impl Default for Sgd {
    fn default() -> Self {
        let (weight_decay, maximize, momentum, dampening, nesterov) = Default::default();
        Self { lr: 1e-3, weight_decay, maximize, momentum, dampening, nesterov }
    }
}

impl Algorithm for Sgd {
    fn check(&self) -> Checked {
        not_negative("dampening", self.dampening)?;
        require(
            !self.nesterov || (self.momentum > 0.0 && self.dampening == 0.0),
            "nesterov",
            "needs a momentum above 0, and no dampening",
        )
    }

    fn rates(&self) -> Rates {
        Rates { lr: self.lr, momentum: self.momentum, weight_decay: self.weight_decay }
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["momentum_buffer"]
    }

    fn state_count(&self, rates: Rates) -> usize {
        usize::from(rates.momentum != 0.0)
    }

    fn update(&self, update: &Update<'_>) -> Result<()> {
        let Self { maximize, dampening, nesterov, .. } = *self;
        Fused { kernel: Kernel::Sgd, maximize, dampening, nesterov, ..Fused::default() }.run(update)
    }
}
