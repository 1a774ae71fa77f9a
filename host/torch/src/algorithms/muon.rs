//! `torch.optim.Muon`: momentum, orthogonalized by a Newton-Schulz iteration in bfloat16.

use anyhow::Result;
use roundpen_core::config::{Checked, require};
use roundpen_graph::aten;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::interface::{Algorithm, Rates, Slot, Update, not_negative};

#[derive(Serialize, Deserialize)]
#[serde(default)]
pub struct Muon {
    lr: f64,
    weight_decay: f64,
    momentum: f64,
    nesterov: bool,
    ns_coefficients: [f64; 3],
    eps: f64,
    ns_steps: u32,
    adjust_lr_fn: Adjustment,
}

/// How a matrix's shape scales its learning rate.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Adjustment {
    Original,
    MatchRmsAdamw,
}

impl Default for Muon {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            weight_decay: 0.1,
            momentum: 0.95,
            nesterov: true,
            ns_coefficients: [3.4445, -4.775, 2.0315],
            eps: 1e-7,
            ns_steps: 5,
            adjust_lr_fn: Adjustment::Original,
        }
    }
}

impl Muon {
    fn orthogonalize(&self, matrix: &Tensor, is_tall: bool) -> Result<Tensor> {
        let transpose_if_tall = |own: Tensor| if is_tall { aten("t", &own, &[]) } else { Ok(own) };
        let [a, b, c] = self.ns_coefficients;
        let wide = transpose_if_tall(matrix.f_to_kind(Kind::BFloat16)?)?;
        let mut wide = wide.f_div(&wide.f_norm()?.f_clamp_min(self.eps)?)?;
        for _ in 0..self.ns_steps {
            let gram = aten("mm", &wide, &[(&aten("t", &wide, &[])?).into()])?;
            let terms =
                aten("addmm", &gram, &[(&gram).into(), (&gram).into(), b.into(), c.into()])?;
            wide = aten("addmm", &wide, &[(&terms).into(), (&wide).into(), a.into()])?;
        }
        transpose_if_tall(wide)
    }
}

impl Algorithm for Muon {
    fn check(&self) -> Checked {
        require(self.ns_steps < 100, "ns_steps", format!("is {}; give 99 at most", self.ns_steps))?;
        let are_finite = self.ns_coefficients.iter().all(|own| own.is_finite());
        require(are_finite, "ns_coefficients", "needs three finite numbers")?;
        not_negative("eps", self.eps)
    }

    fn rates(&self) -> Rates {
        Rates { lr: self.lr, momentum: self.momentum, weight_decay: self.weight_decay }
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["momentum_buffer"]
    }

    fn needs_matrices(&self) -> bool {
        true
    }

    fn update(&self, update: &Update<'_>) -> Result<()> {
        let (Rates { lr, momentum, weight_decay }, _no_grad) = (update.rates, tch::no_grad_guard());
        let skips = update.found_inf.f_to_kind(Kind::Bool)?;
        for &Slot { parameter, gradient, state, .. } in &update.slots {
            let divided = update.divisor.map(|divisor| gradient.f_div(divisor)).transpose()?;
            let gradient = divided.as_ref().unwrap_or(gradient);
            let average =
                aten("lerp.Scalar", &state[0], &[gradient.into(), (1.0 - momentum).into()])?;
            let lookahead = || aten("lerp.Scalar", gradient, &[(&average).into(), momentum.into()]);
            let lookahead = self.nesterov.then(lookahead).transpose()?;

            let (rows, columns) = parameter.size2()?;
            let direction =
                self.orthogonalize(lookahead.as_ref().unwrap_or(&average), rows > columns)?;
            let scale = match self.adjust_lr_fn {
                Adjustment::Original => (rows as f64 / columns as f64).max(1.0).sqrt(),
                Adjustment::MatchRmsAdamw => 0.2 * (rows.max(columns) as f64).sqrt(),
            };
            let decayed = parameter.f_mul_scalar(1.0 - lr * weight_decay)?;
            let moved = aten("add.Tensor", &decayed, &[(&direction).into(), (-lr * scale).into()])?;
            for (old, new) in [(parameter, &moved), (&state[0], &average)] {
                old.shallow_clone().f_copy_(&old.f_where_self(&skips, new)?)?;
            }
        }
        Ok(())
    }
}
