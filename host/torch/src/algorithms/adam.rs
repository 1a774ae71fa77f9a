//! `torch.optim.Adam` and `AdamW`, on their fused kernels.

use anyhow::Result;
use roundpen_core::config::{Checked, require};
use serde::{Deserialize, Serialize};

use super::interface::{Algorithm, Rates, Update, not_negative};
use crate::bridge::ops::{Fused, Kernel};

/// With `DECOUPLED` weight decay it is AdamW.
#[derive(Serialize, Deserialize)]
#[serde(default = "Adam::<DECOUPLED>::default")]
pub struct Adam<const DECOUPLED: bool> {
    lr: f64,
    weight_decay: f64,
    maximize: bool,
    betas: [f64; 2],
    eps: f64,
    amsgrad: bool,
}

impl<const DECOUPLED: bool> Default for Adam<DECOUPLED> {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            weight_decay: if DECOUPLED { 0.01 } else { 0.0 },
            maximize: false,
            betas: [0.9, 0.999],
            eps: 1e-8,
            amsgrad: false,
        }
    }
}

impl<const DECOUPLED: bool> Algorithm for Adam<DECOUPLED> {
    fn check(&self) -> Checked {
        let [first, second] = self.betas;
        let problem = format!("is [{first}, {second}]; give two numbers from 0 to below 1");
        require(self.betas.iter().all(|beta| (0.0..1.0).contains(beta)), "betas", problem)?;
        not_negative("eps", self.eps)
    }

    fn rates(&self) -> Rates {
        Rates { lr: self.lr, momentum: self.betas[0], weight_decay: self.weight_decay }
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
    }

    fn state_count(&self, _: Rates) -> usize {
        2 + usize::from(self.amsgrad)
    }

    fn counts_steps(&self) -> bool {
        true
    }

    fn update(&self, update: &Update<'_>) -> Result<()> {
        let Self { maximize, betas: [_, beta2], eps, amsgrad, .. } = *self;
        let kernel = if DECOUPLED { Kernel::AdamW } else { Kernel::Adam };
        Fused { kernel, maximize, beta2, eps, amsgrad, ..Fused::default() }.run(update)
    }
}
