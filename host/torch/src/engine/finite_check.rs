//! Whether reduced gradients can be applied: decided on the device, and read by the host later.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use roundpen_core::engine::Outcome;
use tch::{Device, Kind, Tensor};

use crate::bridge::ops;
use crate::bridge::transfer::Readback;
use crate::group::Group;

/// The 2-norm of all `gradients`, as `float64`.
pub fn total_norm(gradients: &[Option<Tensor>], device: Device) -> Result<Tensor> {
    let norms = ops::norms(&gradients.iter().flatten().collect())?;
    if norms.is_empty() {
        return Ok(Tensor::f_scalar_tensor(0.0, (Kind::Double, device))?);
    }
    Ok(Tensor::f_stack(&norms, 0)?.f_to_kind(Kind::Double)?.f_norm()?)
}

/// 1 if the loss or a gradient is not finite or there is no weight, and otherwise 0, as the fused
/// optimizers take it. `totals` begins with the weight and the loss.
pub fn found_inf(
    totals: &Tensor,
    gradients: &[Option<Tensor>],
    norm: Option<&Tensor>,
) -> Result<Tensor> {
    let Some(norm) = norm else {
        // On the CPU, a norm that only serves this check would cost a small step 5%.
        let mut first = [0.0f64; 2];
        totals.f_copy_data(&mut first, 2)?;
        let is_finite = (first[1] / first[0]).is_finite()
            && ops::all_finite(&gradients.iter().flatten().collect())?;
        return Ok(Tensor::f_scalar_tensor(f64::from(!is_finite), (Kind::Float, Device::Cpu))?);
    };
    // Times 0, a finite number is 0 and any other is NaN.
    let probe = norm.f_add(&totals.f_get(1)?)?.f_div(&totals.f_get(0)?)?.f_mul_scalar(0.0)?;
    Ok(probe.f_isnan()?.f_to_kind(Kind::Float)?)
}

/// What the device found in one reduction.
pub struct FiniteCheck {
    readbacks: [Readback; 2],
    read: OnceCell<(Vec<f64>, bool)>,
    /// Whether gradients that are not finite may merely have overflowed under the loss scale.
    may_overflow: bool,
    group: Option<Arc<Group>>,
}

impl FiniteCheck {
    pub fn new(
        totals: &Tensor,
        found_inf: &Tensor,
        may_overflow: bool,
        group: Option<Arc<Group>>,
    ) -> Result<Self> {
        let readbacks = [Readback::start(totals)?, Readback::start(found_inf)?];
        Ok(Self { readbacks, read: OnceCell::new(), may_overflow, group })
    }

    /// Waits for the reduction, and gives the numbers of `totals`.
    pub fn totals(&self) -> Result<&[f64]> {
        Ok(&self.wait()?.0)
    }

    /// Waits for the reduction.
    pub fn outcome(&self) -> Result<Outcome> {
        let (totals, found_inf) = self.wait()?;
        Ok(match (totals[0], totals[1]) {
            (0.0, _) => Outcome::NoSamples,
            _ if !found_inf => Outcome::Finite,
            (_, loss) if loss.is_finite() && self.may_overflow => Outcome::Overflow,
            _ => Outcome::NonFinite,
        })
    }

    fn wait(&self) -> Result<&(Vec<f64>, bool)> {
        if let Some(read) = self.read.get() {
            return Ok(read);
        }
        let wait = |readback: &Readback| match &self.group {
            Some(group) => group.wait_for(readback),
            None => readback.wait(Duration::MAX),
        };
        let read = (wait(&self.readbacks[0])?, wait(&self.readbacks[1])? != [0.0]);
        Ok(self.read.get_or_init(|| read))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_finds_the_same_with_a_norm_and_without() {
        use Outcome::{Finite, NoSamples, NonFinite, Overflow};
        for (weight, loss, gradient, expected) in [
            (2.0, -3.0, 1.0, Finite),
            (0.0, 0.0, 0.0, NoSamples),
            (0.0, 0.0, f32::NAN, NoSamples),
            (2.0, f64::INFINITY, 1.0, NonFinite),
            (f64::NAN, f64::NAN, 1.0, NonFinite),
            (2.0, 3.0, f32::NEG_INFINITY, Overflow),
            (2.0, 3.0, f32::NAN, Overflow),
        ] {
            let totals = Tensor::from_slice(&[weight, loss]);
            let gradients = [None, Some(Tensor::from_slice(&[1.0, gradient]))];
            for norm in [None, Some(&total_norm(&gradients, Device::Cpu).unwrap())] {
                let found_inf = found_inf(&totals, &gradients, norm).unwrap();
                assert_eq!(found_inf.double_value(&[]), f64::from(expected != Finite));
                let check = FiniteCheck::new(&totals, &found_inf, true, None).unwrap();
                assert_eq!(check.outcome().unwrap(), expected);
            }
        }
    }
}
