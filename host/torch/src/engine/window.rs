//! One optimizer's way from losses to an update.
//!
//! Each backward pass adds its gradient times its weight, and ranks add theirs up. The division by
//! the total weight, by the loss scale and for clipping is one number, which the fused kernel
//! applies: it costs no pass over the gradients.

use std::sync::Arc;

use anyhow::{Context, Result};
use roundpen_core::config::{Clipping, Precision, RunConfig};
use roundpen_core::engine::{Health, Rider};
use tch::{Kind, Tensor};

use super::exchange::{Exchange, Totals};
use super::number::{Number, Placement};
use super::optimizer::Optimizer;
use super::scaler::Scaler;
use crate::bridge::{List, ops};
use crate::group::Group;

/// A forward pass that awaits its backward pass.
pub struct Loss {
    pub tensor: Tensor,
    pub value: Number,
    pub weight: Number,
}

/// What this rank has accumulated.
#[derive(Default)]
struct Open {
    weight: Number,
    faults: Number,
    /// Whether the gradient is that of one batch on one rank, and so needs no weighting.
    is_plain: bool,
    has_batch: bool,
    /// Once the reduction has begun.
    rider: Option<Rider>,
}

/// The window's gradients, summed over ranks.
struct Reduced {
    /// For each parameter; `None` if no rank used it.
    gradients: Vec<Option<Tensor>>,
    /// What turns them into the weighted mean.
    divisor: Number,
    /// Of their sum, if it was needed at once.
    norm: Option<Number>,
    /// 1 if a gradient is not finite, and otherwise 0.
    broken: Number,
    weight: Number,
    faults: Number,
    overflowed: bool,
}

pub struct Window {
    pub optimizer: Optimizer,
    /// The name of the output to minimise.
    pub loss: String,
    pub scaler: Option<Scaler>,
    place: Placement,
    clipping: Option<(Clipping, f64)>,
    /// Whether other optimizers' parameters must be kept out of its backward passes.
    has_siblings: bool,
    exchange: Option<Exchange>,
    /// False during a backward pass without weight, where the host cannot know that in time.
    gate: Option<Tensor>,
    open: Option<Open>,
    reduced: Option<Reduced>,
}

impl Window {
    pub fn new(optimizer: Optimizer, loss: &str, config: &RunConfig, place: Placement) -> Self {
        let trainer = &config.trainer;
        let rows = config.data.batch_size as f64 * trainer.accumulate_grad_batches as f64;
        let scales = trainer.precision == Precision::F16Mixed;
        let limit = trainer.gradient_clip_val.filter(|&limit| limit > 0.0);
        Self {
            optimizer,
            loss: loss.into(),
            scaler: scales.then(|| Scaler::new(rows)),
            place,
            clipping: limit.map(|limit| (trainer.gradient_clip_algorithm, limit)),
            has_siblings: config.optimizer.len() > 1,
            exchange: None,
            gate: None,
            open: None,
            reduced: None,
        }
    }

    pub fn join(&mut self, group: Arc<Group>) -> Result<()> {
        let parameters: Vec<_> = self.parameters().collect();
        self.exchange = Some(Exchange::new(group, &parameters, self.place.queued())?);
        Ok(())
    }

    fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        self.optimizer.parameters.iter().map(|parameter| &parameter.tensor)
    }

    /// Whether it has begun, and is neither applied nor discarded yet.
    pub fn is_open(&self) -> bool {
        self.open.is_some() || self.reduced.is_some()
    }

    pub fn open(&mut self) {
        self.open.get_or_insert_default();
    }

    /// Adds the gradient of `loss`, if this rank has one. With a `rider` it is the window's last.
    pub fn accumulate(&mut self, loss: Option<Loss>, rider: Option<&Rider>) -> Result<()> {
        let loss = loss.filter(|loss| !loss.weight.is(0.0));
        let mut open = self.open.take().unwrap_or_default();
        open.rider = rider.copied();
        if let (Some(exchange), Some(_)) = (&mut self.exchange, rider) {
            exchange.begin(loss.as_ref().map(|loss| &loss.tensor))?;
        }
        if let Some(Loss { tensor, value, weight }) = loss {
            open.is_plain = self.exchange.is_none() && rider.is_some() && !open.has_batch;
            open.has_batch = true;
            open.weight = open.weight.plus(&weight)?;
            open.faults = open.faults.plus(&value.weighted(&weight)?.non_finite()?)?;
            self.set_gate(&weight)?;
            let factor =
                self.factor(&weight, open.is_plain)?.tensor(tensor.kind(), self.place.device)?;
            let only =
                if self.has_siblings { self.parameters().collect() } else { List::default() };
            ops::backward(&tensor, &factor, &only)?;
        }
        self.open = Some(open);
        Ok(())
    }

    /// What gradients of this much weight are multiplied by.
    fn factor(&self, weight: &Number, is_plain: bool) -> Result<Number> {
        match &self.scaler {
            Some(scaler) if is_plain => Ok(Number::Known(scaler.scale)),
            Some(scaler) => weight.times(&Number::Known(scaler.scale / scaler.unit)),
            None => Ok(if is_plain { Number::ONE } else { weight.clone() }),
        }
    }

    /// A mean over nothing is NaN, and so is its gradient, even times 0.
    fn set_gate(&mut self, weight: &Number) -> Result<()> {
        if self.gate.is_none() && matches!(weight, Number::Queued(_)) {
            let gate = Tensor::f_scalar_tensor(1, (Kind::Bool, self.place.device))?;
            self.parameters().try_for_each(|parameter| ops::gate(parameter, &gate))?;
            self.gate = Some(gate);
        }
        if let Some(gate) = &mut self.gate {
            gate.f_copy_(&weight.tensor(Kind::Bool, self.place.device)?)?;
        }
        Ok(())
    }

    /// Collective.
    pub fn reduce(&mut self, rider: Option<&Rider>) -> Result<Rider> {
        if self.open.as_ref().is_none_or(|open| open.rider.is_none()) {
            self.accumulate(None, Some(rider.unwrap_or(&Rider::default())))?;
        }
        let Open { weight, faults, is_plain, rider, .. } = self.open.take().unwrap_or_default();
        let mut gradients = self.gradients()?;
        let used = gradients.iter().map(Option::is_some).collect();
        let mut totals = Totals { weight, faults, rider: rider.unwrap_or_default(), used };
        if let Some(exchange) = &mut self.exchange {
            totals = exchange.finish(&totals)?;
            let summed = self.gradients()?.into_iter().zip(&totals.used);
            gradients = summed.map(|(gradient, &used)| gradient.filter(|_| used)).collect();
        }
        let Totals { weight, faults, rider, .. } = totals;
        let divisor = self.factor(&weight, is_plain)?;
        let needs_norm =
            self.place.is_asynchronous || matches!(self.clipping, Some((Clipping::Norm, _)));
        let norm = needs_norm.then(|| self.norm(&gradients)).transpose()?;
        let broken = match &norm {
            Some(norm) => norm.non_finite()?,
            None => {
                Number::Known((!ops::all_finite(&gradients.iter().flatten().collect())?).into())
            }
        };
        self.reduced =
            Some(Reduced { gradients, divisor, norm, broken, weight, faults, overflowed: false });
        Ok(rider)
    }

    fn gradients(&self) -> Result<Vec<Option<Tensor>>> {
        self.parameters().map(ops::gradient).collect()
    }

    fn norm(&self, gradients: &[Option<Tensor>]) -> Result<Number> {
        let norms = ops::norms(&gradients.iter().flatten().collect())?;
        if self.place.is_asynchronous && !norms.is_empty() {
            return Number::of(&Tensor::f_stack(&norms, 0)?.f_norm()?, self.place.queued());
        }
        let squares = norms.iter().map(|norm| Ok(norm.f_double_value(&[])?.powi(2)));
        Ok(Number::Known(squares.sum::<Result<f64>>()?.sqrt()))
    }

    /// Waits for the device. `Sound` if no gradients are there.
    pub fn judge(&mut self) -> Result<Health> {
        let Some(reduced) = &mut self.reduced else { return Ok(Health::Sound) };
        Ok(if reduced.faults.read()? != 0.0 {
            Health::NonFinite
        } else if reduced.weight.read()? == 0.0 {
            Health::Weightless
        } else if reduced.broken.read()? == 0.0 {
            Health::Sound
        } else if self.scaler.as_ref().is_some_and(Scaler::can_shrink) {
            reduced.overflowed = true;
            Health::Overflow
        } else {
            Health::NonFinite
        })
    }

    /// Above 0 if [`Window::judge`] would find a NaN or an infinity. It does not wait.
    pub fn faults(&self) -> Result<Number> {
        self.reduced.as_ref().map_or(Ok(Number::ZERO), |r| r.faults.plus(&r.broken))
    }

    /// The norm of the mean gradient, once it is reduced.
    pub fn mean_norm(&self) -> Result<Option<f64>> {
        let Some(Reduced { gradients, divisor, norm, .. }) = &self.reduced else { return Ok(None) };
        let norm = norm.clone().map_or_else(|| self.norm(gradients), Ok)?;
        Ok(Some(norm.over(divisor)?.read()?))
    }

    /// The names of the reduced gradients, each with its undivided tensor.
    pub fn named_gradients(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let gradients = self.reduced.iter().flat_map(|reduced| &reduced.gradients);
        let named = self.optimizer.parameters.iter().zip(gradients);
        named
            .filter_map(|(parameter, gradient)| Some((parameter.name.as_str(), gradient.as_ref()?)))
    }

    /// The mean that one of [`Window::named_gradients`] stands for.
    pub fn mean_of(&self, gradient: &Tensor) -> Result<Tensor> {
        let divisor = self.reduced.as_ref().map_or(Ok(1.0), |reduced| reduced.divisor.read())?;
        Ok(gradient.f_div_scalar(if divisor == 0.0 { 1.0 } else { divisor })?)
    }

    /// Clips and applies the gradients, unless `faults` is above 0 or they have no weight.
    pub fn apply(&mut self, faults: &Number) -> Result<()> {
        let reduced = self.reduced.as_mut().context("an update came before its reduction")?;
        let mut divisor = reduced.divisor.clone();
        match (self.clipping, &reduced.norm) {
            (Some((Clipping::Norm, limit)), Some(norm)) => {
                // As `torch.nn.utils.clip_grad_norm_` has it.
                let excess =
                    norm.over(&divisor)?.plus(&Number::Known(1e-6))?.over(&Number::Known(limit))?;
                divisor = divisor.times(&excess.max(&Number::ONE)?)?;
            }
            (Some((Clipping::Value, limit)), _) => {
                let high =
                    divisor.times(&Number::Known(limit))?.tensor(Kind::Float, self.place.device)?;
                let low = high.f_neg()?;
                for gradient in reduced.gradients.iter_mut().flatten() {
                    drop(gradient.f_clamp_tensor_(Some(&low), Some(&high))?);
                }
            }
            _ => {}
        }
        let skip = faults.plus(&reduced.weight.zero()?)?.zero()?.zero()?;
        let unless = |number: &Number, neutral| {
            (!number.is(neutral)).then(|| number.tensor(Kind::Float, self.place.device)).transpose()
        };
        let (divisor, skip) = (unless(&divisor, 1.0)?, unless(&skip, 0.0)?);
        self.optimizer.update(&reduced.gradients, divisor.as_ref(), skip.as_ref())?;
        if let Some(scaler) = &mut self.scaler {
            scaler.updated();
        }
        self.clear()
    }

    /// Forgets the gradients.
    pub fn clear(&mut self) -> Result<()> {
        self.open = None;
        if let (Some(reduced), Some(scaler)) = (self.reduced.take(), &mut self.scaler) {
            let weight = reduced.weight.read()?;
            if weight.is_normal() {
                scaler.unit = weight;
            }
            if reduced.overflowed {
                scaler.overflowed();
                tracing::debug!("gradients overflowed; the loss scale is now {}", scaler.scale);
            }
        }
        self.parameters().try_for_each(ops::clear_gradient)
    }
}
