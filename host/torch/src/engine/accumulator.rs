//! Gradient accumulation, reduction and clipping for one optimizer.
//!
//! Each backward pass adds its gradient times its weight, and ranks add theirs up. The division by
//! the total weight, by the loss scale and for clipping is one number, which the fused kernel
//! applies: it costs no pass over the gradients.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use roundpen_core::config::{Clipping, Precision, TrainingConfig};
use roundpen_core::engine::{Outcome, PendingResult, Signals, StepResult};
use roundpen_core::metrics::Sums;
use tch::{Device, Kind, Tensor};

use super::exchange::{Decode, Exchange};
use super::finite_check::{FiniteCheck, found_inf, total_norm};
use super::fsdp;
use super::optimizer::{Optimizer, Parameter};
use super::runner::{Loss, LossWeight};
use super::scaler::Scaler;
use super::tally::Tally;
use crate::bridge::List;
use crate::bridge::ops::{self, Gate};
use crate::group::Group;

pub struct Accumulator {
    pub optimizer: Optimizer,
    /// The name of the output to minimise.
    pub loss: String,
    pub scaler: Option<Scaler>,
    device: Device,
    clipping: Option<(Clipping, f64)>,
    /// Whether other optimizers' parameters must be kept out of its backward passes.
    has_siblings: bool,
    /// Whether the model calls backward and steps the optimizer, which leaves only its scalars here.
    is_manual: bool,
    exchange: Option<Exchange>,
    /// A mean over nothing is NaN, and so is its gradient, even times 0. The gate keeps it from the
    /// gradients of other batches.
    gate: Option<Gate>,
    tally: Tally,
    stage: Stage,
    /// The latest update, until the loss scale and the optimizer have seen its outcome.
    pending_update: Option<Update>,
}

/// How far the current step has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Empty,
    Accumulating,
    /// The last backward pass has run, and has begun any reduction. The gradient of one batch on one
    /// rank is not `weighted`, since dividing by the weight again would only round it.
    Complete {
        weighted: bool,
    },
}

struct Update {
    check: Rc<FiniteCheck>,
    /// False if it was discarded. Even if true, the device skips it when the check fails.
    was_applied: bool,
}

/// A step's gradients, summed over its batches and all ranks.
pub struct Reduced {
    /// For each parameter; `None` if no rank used it.
    pub gradients: Vec<Option<Tensor>>,
    pub found_inf: Tensor,
    /// What turns them into the weighted mean; `None` for 1.
    divisor: Option<Tensor>,
    norm: Option<Tensor>,
    check: Rc<FiniteCheck>,
}

impl Accumulator {
    pub fn new(
        optimizer: Optimizer,
        loss: &str,
        config: &TrainingConfig,
        device: Device,
        is_manual: bool,
    ) -> Result<Self> {
        let trainer = &config.trainer;
        let scales = trainer.precision == Precision::F16Mixed && !is_manual;
        let limit = trainer.gradient_clip_val.filter(|&limit| limit > 0.0);
        Ok(Self {
            optimizer,
            loss: loss.into(),
            scaler: scales.then(|| Scaler::new(config.rows_per_update() as f64)),
            device,
            clipping: limit.map(|limit| (trainer.gradient_clip_algorithm, limit)),
            has_siblings: config.optimizer.len() > 1,
            is_manual,
            exchange: None,
            gate: None,
            tally: Tally::new(device)?,
            stage: Stage::Empty,
            pending_update: None,
        })
    }

    pub fn join(&mut self, group: Arc<Group>) -> Result<()> {
        let replicated =
            self.managed_parameters().iter().filter(|parameter| parameter.shard.is_none());
        let parameters: Vec<_> = replicated.map(|parameter| &parameter.tensor).collect();
        self.exchange = Some(Exchange::new(group, &parameters, self.device)?);
        Ok(())
    }

    /// The parameters whose gradients it reduces: none in manual optimization.
    fn managed_parameters(&self) -> &[Parameter] {
        if self.is_manual { &[] } else { &self.optimizer.parameters }
    }

    fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        self.managed_parameters().iter().map(|parameter| &parameter.tensor)
    }

    pub fn is_empty(&self) -> bool {
        self.stage == Stage::Empty
    }

    /// Adds the gradient of `loss`, if this rank has one.
    pub fn backward(&mut self, loss: Option<Loss>, is_last: bool) -> Result<()> {
        let weighted = !(is_last && self.is_empty() && self.exchange.is_none());
        self.stage = if is_last { Stage::Complete { weighted } } else { Stage::Accumulating };
        if let (Some(exchange), true) = (&mut self.exchange, is_last) {
            exchange.begin(loss.as_ref().map(|loss| &loss.tensor).filter(|_| !self.is_manual))?;
        }
        let Some(Loss { tensor, weight, scalars, is_stand_in }) = loss else { return Ok(()) };
        if !self.is_manual {
            self.differentiate(&tensor, &weight, weighted, is_stand_in)?;
        }
        // With the backward pass queued, waiting for the forward pass leaves the device busy.
        if is_stand_in { Ok(()) } else { self.tally.add(&scalars, weight.read()?) }
    }

    fn differentiate(
        &mut self,
        tensor: &Tensor,
        weight: &LossWeight,
        weighted: bool,
        is_stand_in: bool,
    ) -> Result<()> {
        if self.scaler.is_some() {
            self.synchronize()?;
        }
        let scale = if is_stand_in { 0.0 } else { self.scale(weighted) };
        let options = (tensor.kind(), self.device);
        let (factor, awaited) = match weight {
            _ if !weighted => (Tensor::f_scalar_tensor(scale, options)?, None),
            LossWeight::Samples(count) => (Tensor::f_scalar_tensor(count * scale, options)?, None),
            LossWeight::Output(weight, readback) => {
                (weight.f_mul_scalar(scale)?.f_to_kind(options.0)?, Some(readback))
            }
        };
        if awaited.is_some() && self.gate.is_none() {
            self.gate = Some(Gate::new(&self.trained().collect())?);
        }
        let only = if self.has_siblings { self.trained().collect() } else { List::default() };
        ops::backward(tensor, &factor, &only, self.gate.as_ref().zip(awaited))
    }

    /// The parameters that no hook has frozen.
    fn trained(&self) -> impl Iterator<Item = &Tensor> {
        self.parameters().filter(|parameter| parameter.requires_grad())
    }

    /// Between steps: freezes the groups with these names, and unfreezes the others.
    pub fn freeze(&mut self, names: &BTreeSet<String>) -> Result<()> {
        self.gate = None;
        let Optimizer { parameters, groups, .. } = &self.optimizer;
        for Parameter { tensor, group, .. } in parameters {
            drop(tensor.f_set_requires_grad(!names.contains(&groups[*group].name))?);
        }
        Ok(())
    }

    /// What gradients are multiplied by, besides their weight if they are `weighted`.
    fn scale(&self, weighted: bool) -> f64 {
        self.scaler
            .as_ref()
            .map_or(1.0, |scaler| scaler.scale / if weighted { scaler.unit } else { 1.0 })
    }

    /// Collective.
    pub fn reduce(&mut self, signals: Signals) -> Result<(Reduced, PendingResult)> {
        self.synchronize()?;
        if !matches!(self.stage, Stage::Complete { .. }) {
            self.backward(None, true)?;
        }
        let weighted = self.stage == Stage::Complete { weighted: true };
        let mut gradients = self.gradients()?;
        let replicated: Vec<usize> = (0..gradients.len())
            .filter(|&i| self.managed_parameters()[i].shard.is_none())
            .collect();
        let used: Vec<bool> = replicated.iter().map(|&i| gradients[i].is_some()).collect();
        let (totals, decode) = self.sum_over_ranks(signals, &used)?;
        let group = self.exchange.as_ref().map(|exchange| exchange.group.clone());
        if group.is_some() {
            gradients = self.gradients()?;
        }

        let needs_norm =
            self.device != Device::Cpu || matches!(self.clipping, Some((Clipping::Norm, _)));
        let norm = match &group {
            Some(group) if replicated.len() < gradients.len() => {
                Some(fsdp::total_norm(self.managed_parameters(), &gradients, self.device, group)?)
            }
            _ => needs_norm.then(|| total_norm(&gradients, self.device)).transpose()?,
        };
        let found_inf = found_inf(&totals, &gradients, norm.as_ref())?;
        let may_overflow = self.scaler.as_ref().is_some_and(Scaler::can_shrink);
        let check = Rc::new(FiniteCheck::new(&totals, &found_inf, may_overflow, group)?);
        // As in torch, a parameter that no rank used gets no update. Finding that out waits for the device.
        for (n, i) in replicated.into_iter().enumerate() {
            let is_unused = !used[n]
                && self.exchange.is_some()
                && (!self.managed_parameters()[i].tensor.requires_grad()
                    || !Exchange::is_used(check.totals()?, n));
            if is_unused {
                gradients[i] = None;
            }
        }
        let divisor = match self.scale(weighted) {
            1.0 if weighted => Some(totals.f_get(0)?),
            1.0 => None,
            scale if weighted => Some(totals.f_get(0)?.f_mul_scalar(scale)?),
            scale => Some(Tensor::f_scalar_tensor(scale, (Kind::Double, self.device))?),
        };
        let reduced = Reduced { gradients, found_inf, divisor, norm, check: check.clone() };
        let result = move || {
            let (scalars, signals) = decode(check.totals()?)?;
            Ok(StepResult { outcome: check.outcome()?, scalars, signals })
        };
        Ok((reduced, Box::new(result)))
    }

    /// Collective: a vector that begins with the total weight and the total loss, and how to read it.
    fn sum_over_ranks(&mut self, signals: Signals, used: &[bool]) -> Result<(Tensor, Decode)> {
        let (layout, totals) = match (&mut self.exchange, self.tally.take()) {
            (Some(exchange), tally) => return exchange.finish(tally, signals, used),
            (None, Some(tally)) => tally,
            (None, None) => {
                (Default::default(), Tensor::f_zeros([2], (Kind::Double, self.device))?)
            }
        };
        let decode = move |numbers: &[f64]| {
            let mut scalars = Sums::default();
            layout.add_to(&mut scalars, numbers);
            Ok((scalars, signals))
        };
        Ok((totals, Box::new(decode)))
    }

    fn gradients(&self) -> Result<Vec<Option<Tensor>>> {
        self.parameters().map(ops::gradient).collect()
    }

    /// Clips and applies the gradients, unless the device has found that it must not.
    pub fn apply(&mut self, mut reduced: Reduced) -> Result<()> {
        let one = || Tensor::f_scalar_tensor(1.0, (Kind::Double, self.device));
        let mut divisor = reduced.divisor.take();
        match (self.clipping, &reduced.norm) {
            (Some((Clipping::Norm, limit)), Some(norm)) => {
                // As `torch.nn.utils.clip_grad_norm_` has it, with both sides times the divisor.
                let least = divisor.map_or_else(one, Ok)?;
                let excess = norm.f_add(&least.f_mul_scalar(1e-6)?)?.f_div_scalar(limit)?;
                divisor = Some(excess.f_fmax(&least)?);
            }
            (Some((Clipping::Value, limit)), _) => {
                let high =
                    divisor.as_ref().map_or_else(one, |divisor| Ok(divisor.shallow_clone()))?;
                let high = high.f_mul_scalar(limit)?.f_to_kind(Kind::Float)?;
                let low = high.f_neg()?;
                for gradient in reduced.gradients.iter_mut().flatten() {
                    drop(gradient.f_clamp_tensor_(Some(&low), Some(&high))?);
                }
            }
            _ => {}
        }
        let divisor = divisor.map(|divisor| divisor.f_to_kind(Kind::Float)).transpose()?;
        if self.optimizer.foreign.is_none() {
            self.optimizer.update(&reduced.gradients, divisor.as_ref(), &reduced.found_inf)?;
        } else if !self.is_manual && reduced.check.outcome()? == Outcome::Finite {
            // An optimizer in Python does not take `found_inf`, so the host waits for the check.
            self.optimizer.update_in_python(&mut reduced.gradients, divisor.as_ref())?;
        }
        self.end_step(Update { check: reduced.check, was_applied: true })
    }

    pub fn discard(&mut self, reduced: Reduced) -> Result<()> {
        self.end_step(Update { check: reduced.check, was_applied: false })
    }

    fn end_step(&mut self, update: Update) -> Result<()> {
        (self.stage, self.pending_update) = (Stage::Empty, Some(update));
        self.parameters().try_for_each(ops::clear_gradient)
    }

    /// Waits for the latest update's outcome, which the loss scale and new optimizer state depend on.
    pub fn synchronize(&mut self) -> Result<()> {
        let Some(Update { check, was_applied }) = self.pending_update.take() else { return Ok(()) };
        let (outcome, weight) = (check.outcome()?, check.totals()?[0]);
        self.optimizer.confirm_update(outcome == Outcome::Finite);
        let Some(scaler) = &mut self.scaler else { return Ok(()) };
        if weight.is_normal() {
            scaler.unit = weight;
        }
        match outcome {
            Outcome::Finite if was_applied => scaler.updated(),
            Outcome::Overflow => {
                scaler.overflowed();
                tracing::debug!("gradients overflowed; the loss scale is now {}", scaler.scale);
            }
            _ => {}
        }
        Ok(())
    }
}

impl Reduced {
    /// The mean that one of its gradients stands for.
    pub fn mean_of(&self, gradient: &Tensor) -> Result<Tensor> {
        Ok(gradient.f_div_scalar(self.divisor()?)?)
    }

    /// The norm of the mean gradient.
    pub fn mean_norm(&self) -> Result<f64> {
        let norm = match &self.norm {
            Some(norm) => norm.shallow_clone(),
            None => total_norm(&self.gradients, self.found_inf.device())?,
        };
        Ok(norm.f_double_value(&[])? / self.divisor()?)
    }

    fn divisor(&self) -> Result<f64> {
        Ok(self.divisor.as_ref().map_or(Ok(1.0), |divisor| divisor.f_double_value(&[]))?)
    }
}
