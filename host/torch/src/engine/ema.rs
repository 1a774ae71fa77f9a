//! The exponential moving average of the weights.

use anyhow::{Result, ensure};
use roundpen_core::config::EmaConfig;
use roundpen_core::weights::TensorSource;
use roundpen_graph::aten;
use tch::{Kind, Tensor};

use super::weights::{Selected, Weights, read_local};
use crate::arrays::{shape_of, to_tensor};
use crate::bridge::ops;
use crate::weight::{Role, Weight};

pub struct Ema {
    config: EmaConfig,
    /// The positions of the weights that are averaged.
    members: Vec<usize>,
    /// There is none before the first step that counts.
    average: Option<Average>,
    /// On the device: 1 unless an optimizer has applied its gradients in the current step.
    is_idle: Option<Tensor>,
}

struct Average {
    /// For each member. Weights of 16 bits have theirs in `float32`, where small changes survive.
    tensors: Vec<Tensor>,
    /// On the device: 1 once a step has counted, and until then 0.
    has_begun: Tensor,
}

impl Ema {
    pub fn new(config: &EmaConfig, weights: &Weights) -> Self {
        let is_member = |&i: &usize| {
            let Weight { role, tensor, .. } = &weights.all[i];
            let is_float =
                matches!(tensor.kind(), Kind::Half | Kind::BFloat16 | Kind::Float | Kind::Double);
            *role == Role::Trained || *role == Role::Buffer && config.use_buffers && is_float
        };
        let members = (0..weights.all.len()).filter(is_member).collect();
        Self { config: config.clone(), members, average: None, is_idle: None }
    }

    fn members<'a>(&'a self, weights: &'a Weights) -> impl Iterator<Item = &'a Weight> {
        self.members.iter().map(|&i| &weights.all[i])
    }

    fn copy(&self, weights: &Weights, has_begun: bool) -> Result<Average> {
        let copy = |Weight { tensor, .. }: &Weight| {
            let kind = if tensor.kind() == Kind::Double { Kind::Double } else { Kind::Float };
            tensor.f_detach()?.f_to_dtype(kind, false, true)
        };
        let options = (Kind::Double, weights.all[0].tensor.device());
        Ok(Average {
            tensors: self.members(weights).map(copy).collect::<Result<_, _>>()?,
            has_begun: Tensor::f_scalar_tensor(f64::from(has_begun), options)?,
        })
    }

    /// Notes an update, which the device makes unless `found_inf` is 1.
    pub fn note_update(&mut self, found_inf: &Tensor) -> Result<()> {
        let earlier = self.is_idle.as_ref().unwrap_or(found_inf);
        self.is_idle = Some(aten("minimum", found_inf, &[earlier.into()])?);
        Ok(())
    }

    /// Moves the average towards the weights, unless the step left them as they were. As in torch, the
    /// first step that counts replaces it.
    pub fn end_step(&mut self, step: u64, weights: &Weights) -> Result<()> {
        let Some(is_idle) = self.is_idle.take().filter(|_| self.config.is_due(step)) else {
            return Ok(());
        };
        let _no_grad = tch::no_grad_guard();
        let mut average = self.average.take().map_or_else(|| self.copy(weights, false), Ok)?;
        let one_minus = |tensor: &Tensor| aten("rsub.Scalar", tensor, &[1.0.into()]);
        let counts = one_minus(&is_idle.f_to_kind(Kind::Double)?)?;
        let share = one_minus(&average.has_begun.f_mul_scalar(self.config.decay)?)?;
        let share = aten("mul.Tensor", &share, &[(&counts).into()])?;
        let single = share.f_to_kind(Kind::Float)?;
        for (averaged, Weight { tensor, .. }) in average.tensors.iter().zip(self.members(weights)) {
            let share = if averaged.kind() == Kind::Double { &share } else { &single };
            drop(aten(
                "lerp_.Tensor",
                averaged,
                &[(&tensor.f_to_kind(averaged.kind())?).into(), share.into()],
            )?);
        }
        average.has_begun = average.has_begun.f_fmax(&counts)?;
        self.average = Some(average);
        Ok(())
    }

    /// Gives the model the averaged weights, and returns what [`Ema::swap_out`] needs.
    pub fn swap_in(&self, weights: &Weights) -> Result<Vec<Tensor>> {
        let Some(Average { tensors, .. }) = &self.average else { return Ok(Vec::new()) };
        let copy = |w: &Weight| w.tensor.f_detach()?.f_to_dtype(w.tensor.kind(), false, true);
        let originals = self.members(weights).map(copy).collect::<Result<_, _>>()?;
        self.swap_out(weights, tensors).map(|()| originals)
    }

    /// Puts back the weights that [`Ema::swap_in`] returned.
    pub fn swap_out(&self, weights: &Weights, originals: &[Tensor]) -> Result<()> {
        let targets = self.members(weights).map(|weight| &weight.tensor).take(originals.len());
        ops::copy_each(&targets.collect(), &originals.iter().collect())
    }

    /// Waits for the device to say whether any step has counted.
    pub fn has_begun(&self) -> Result<bool> {
        let flag = self.average.as_ref().map(|average| average.has_begun.f_double_value(&[]));
        Ok(flag.transpose()? == Some(1.0))
    }

    /// `selected`, with the averages in place of their weights. With `as_weights` they are converted
    /// to the weights' types.
    pub fn applied_to<'a>(
        &'a self,
        mut selected: Selected<'a>,
        weights: &'a Weights,
        as_weights: bool,
    ) -> Selected<'a> {
        let averages = self.average.iter().flat_map(|average| &average.tensors);
        for (average, weight) in averages.zip(self.members(weights)) {
            let kind = if as_weights { weight.tensor.kind() } else { average.kind() };
            selected.substitute(weight, average, kind);
        }
        selected
    }

    /// Restores saved averages, after the weights. A weight that has none starts from its own value.
    pub fn restore(&mut self, saved: Option<&dyn TensorSource>, weights: &Weights) -> Result<()> {
        self.average = None;
        let Some(saved) = saved else { return Ok(()) };
        let (mut average, names) = (self.copy(weights, true)?, saved.names());
        for (averaged, Weight { name, .. }) in average.tensors.iter_mut().zip(self.members(weights))
        {
            if names.contains(name) {
                let array = read_local(saved, name, weights)?;
                ensure!(
                    array.shape() == shape_of(averaged),
                    "the average of {name} has another shape"
                );
                averaged.f_copy_(&to_tensor(array)?)?;
            }
        }
        self.average = Some(average);
        Ok(())
    }
}
