//! Gradients and fused optimizers: `ops.cpp`, `optimizers.cpp` and `gate.cpp`.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::Result;
use tch::Tensor;
use torch_sys::C_tensor;

use super::transfer::Readback;
use super::{List, NewTensor, Outcome, RawList, pointer};
use crate::algorithms::interface::{Rates, Slot, Update};

/// `Update` in `optimizers.cpp`.
#[repr(C)]
struct RawUpdate<'a> {
    parameters: RawList<'a>,
    gradients: RawList<'a>,
    steps: RawList<'a>,
    state: [RawList<'a>; 3],
    divisor: *const C_tensor,
    found_inf: *const C_tensor,
    lr: f64,
    momentum: f64,
    beta2: f64,
    eps: f64,
    weight_decay: f64,
    dampening: f64,
    algorithm: c_int,
    amsgrad: bool,
    nesterov: bool,
    maximize: bool,
    first: bool,
}

unsafe extern "C" {
    safe fn rp_copy_each(to: RawList, from: RawList) -> Outcome;
    fn rp_channels_last(tensor: *const C_tensor, out: &mut NewTensor) -> Outcome;
    fn rp_norms(tensors: RawList, out: *mut NewTensor) -> Outcome;
    fn rp_all_finite(tensors: RawList, out: &mut bool) -> Outcome;
    fn rp_update(update: &RawUpdate) -> Outcome;
    fn rp_backward(
        loss: *const C_tensor,
        factor: *const C_tensor,
        only: RawList,
        slot: *const c_void,
        weight: *const c_void,
    ) -> Outcome;
    fn rp_gradient(parameter: *const C_tensor, out: &mut NewTensor) -> Outcome;
    fn rp_clear_gradient(parameter: *const C_tensor) -> Outcome;
    fn rp_gate_open(parameters: RawList, out: &mut *mut c_void) -> Outcome;
    fn rp_gate_close(slot: *mut c_void);
}

/// A copy of a tensor of four dimensions, with the channels last in memory.
pub fn channels_last(tensor: &Tensor) -> Result<Tensor> {
    // SAFETY: the tensor is borrowed for the call.
    NewTensor::from(|out| unsafe { rp_channels_last(tensor.as_ptr(), out) })
}

/// Copies each tensor of `from` into its counterpart.
pub fn copy_each(to: &List, from: &List) -> Result<()> {
    if to.0.is_empty() { Ok(()) } else { rp_copy_each(to.raw(), from.raw()).result() }
}

/// The 2-norm of each tensor.
pub fn norms(tensors: &List) -> Result<Vec<Tensor>> {
    let mut norms: Vec<_> = tensors.0.iter().map(|_| NewTensor::NONE).collect();
    if !norms.is_empty() {
        // SAFETY: there is a tensor or more, and a place for the norm of each.
        unsafe { rp_norms(tensors.raw(), norms.as_mut_ptr()) }.result()?;
    }
    Ok(norms.into_iter().filter_map(NewTensor::take).collect())
}

/// Whether the tensors, which came from [`gradient`], hold no NaN and no infinity.
pub fn all_finite(gradients: &List) -> Result<bool> {
    let mut out = false;
    // SAFETY: gradients are dense, so their elements fill the memory that C++ reads.
    unsafe { rp_all_finite(gradients.raw(), &mut out) }.result().map(|()| out)
}

/// `Update::algorithm` in `optimizers.cpp`.
#[derive(Clone, Copy, Default)]
pub enum Kernel {
    #[default]
    Sgd,
    Adam,
    AdamW,
}

/// One of torch's fused optimizers, with the arguments that never change.
#[derive(Default)]
pub struct Fused {
    pub kernel: Kernel,
    pub beta2: f64,
    pub eps: f64,
    pub dampening: f64,
    pub amsgrad: bool,
    pub nesterov: bool,
    pub maximize: bool,
}

impl Fused {
    pub fn run<'a>(&self, update: &Update<'a>) -> Result<()> {
        let Self { kernel, beta2, eps, dampening, amsgrad, nesterov, maximize } = *self;
        let Rates { lr, momentum, weight_decay } = update.rates;
        let list = |of: &dyn Fn(&Slot<'a>) -> Option<&'a Tensor>| -> List<'a> {
            update.slots.iter().filter_map(of).collect()
        };
        let (parameters, gradients) = (list(&|s| Some(s.parameter)), list(&|s| Some(s.gradient)));
        let (steps, state) =
            (list(&|s| Some(s.step)), [0, 1, 2].map(|i| list(&|s| s.state.get(i))));
        let raw = RawUpdate {
            parameters: parameters.raw(),
            gradients: gradients.raw(),
            steps: steps.raw(),
            state: state.each_ref().map(List::raw),
            divisor: pointer(update.divisor),
            found_inf: update.found_inf.as_ptr(),
            lr,
            momentum,
            beta2,
            eps,
            weight_decay,
            dampening,
            algorithm: kernel as c_int,
            amsgrad,
            nesterov,
            maximize,
            first: update.is_first,
        };
        // SAFETY: every tensor is borrowed for the call.
        unsafe { rp_update(&raw) }.result()
    }
}

/// Adds the gradient of `loss`, times `factor`, to that of each of `only`, or of every leaf if
/// `only` is empty. Behind a gate, gradients count as zero if the loss's weight turns out to be 0.
pub fn backward(
    loss: &Tensor,
    factor: &Tensor,
    only: &List,
    gate: Option<(&Gate, &Readback)>,
) -> Result<()> {
    let (slot, weight) = gate
        .map_or((null(), null()), |(gate, weight)| (gate.0.cast_const(), weight.0.cast_const()));
    // SAFETY: all is borrowed for the call, at whose end C++ empties the slot.
    unsafe { rp_backward(loss.as_ptr(), factor.as_ptr(), only.raw(), slot, weight) }.result()
}

/// The gradient of `parameter`, dense and laid out like it.
pub fn gradient(parameter: &Tensor) -> Result<Option<Tensor>> {
    let mut out = NewTensor::NONE;
    // SAFETY: the tensor is borrowed for the call.
    unsafe { rp_gradient(parameter.as_ptr(), &mut out) }.result()?;
    Ok(out.take())
}

/// Leaves `parameter` without a gradient.
pub fn clear_gradient(parameter: &Tensor) -> Result<()> {
    // SAFETY: the tensor is borrowed for the call.
    unsafe { rp_clear_gradient(parameter.as_ptr()) }.result()
}

/// Hooks on parameters, which do nothing unless [`backward`] is given the gate.
pub struct Gate(*mut c_void);

impl Gate {
    pub fn new(parameters: &List) -> Result<Self> {
        let mut out = null_mut();
        // SAFETY: the tensors are borrowed for the call.
        unsafe { rp_gate_open(parameters.raw(), &mut out) }.result().map(|()| Self(out))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this, and its hooks end with it.
        unsafe { rp_gate_close(self.0) };
    }
}
