//! `state.cpp` and `ops.cpp`.

use std::ffi::{CStr, c_char, c_int, c_void};

use anyhow::Result;
use roundpen_core::array::{Array, DType};
use roundpen_core::config::{GroupSettings, OptimizerKind};
use tch::{Device, Tensor};
use torch_sys::C_tensor;

use super::{List, NewTensor, Outcome, RawList, gpu, pointer};

/// `Update` in `ops.cpp`.
#[repr(C)]
struct RawUpdate<'a> {
    parameters: RawList<'a>,
    gradients: RawList<'a>,
    steps: RawList<'a>,
    state: [RawList<'a>; 3],
    divisor: *const C_tensor,
    skip: *const C_tensor,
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
    safe fn rp_torch_version() -> *const c_char;
    safe fn rp_configure(gpu: c_int, deterministic: bool, tf32: bool) -> Outcome;
    safe fn rp_use_huge_pages(least: usize);
    safe fn rp_set_log_level(level: c_int);
    safe fn rp_seed(gpu: c_int, seed: u64) -> Outcome;
    safe fn rp_autocast(gpu: c_int, enabled: bool, bfloat16: bool) -> Outcome;
    safe fn rp_copy_each(to: RawList, from: RawList) -> Outcome;
    fn rp_adopt(
        data: *mut u8,
        sizes: *const i64,
        dims: usize,
        kind: c_int,
        owner: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        out: &mut NewTensor,
    ) -> Outcome;
    fn rp_upload(tensor: *const C_tensor, gpu: c_int, out: &mut NewTensor) -> Outcome;
    fn rp_norms(tensors: RawList, out: *mut NewTensor) -> Outcome;
    fn rp_all_finite(tensors: RawList, out: &mut bool) -> Outcome;
    fn rp_update(update: &RawUpdate) -> Outcome;
    fn rp_backward(loss: *const C_tensor, factor: *const C_tensor, only: RawList) -> Outcome;
    fn rp_gradient(parameter: *const C_tensor, out: &mut NewTensor) -> Outcome;
    fn rp_clear_gradient(parameter: *const C_tensor) -> Outcome;
    fn rp_gate(parameter: *const C_tensor, open: *const C_tensor) -> Outcome;
}

/// The version of the libtorch headers that the bridge was compiled with.
pub fn torch_version() -> String {
    // SAFETY: it is a string literal.
    unsafe { CStr::from_ptr(rp_torch_version()) }.to_string_lossy().into_owned()
}

/// Sets libtorch's global switches, and makes `device` this thread's.
pub fn configure(device: Device, deterministic: bool, tf32: bool) -> Result<()> {
    rp_configure(gpu(device), deterministic, tf32).result()
}

/// Keeps libtorch from writing warnings to stderr, and errors too unless `errors`.
pub fn hush(errors: bool) {
    rp_set_log_level(if errors { 2 } else { 3 });
}

/// Seeds the random operators of the CPU and of `device`.
pub fn seed(device: Device, seed: u64) -> Result<()> {
    rp_seed(gpu(device), seed).result()
}

/// Keeps autocast on in this thread until it is dropped.
pub struct Autocast(Device);

impl Autocast {
    pub fn enter(device: Device, bfloat16: bool) -> Result<Self> {
        rp_autocast(gpu(device), true, bfloat16).result().map(|()| Self(device))
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        // Turning it off cannot fail where turning it on did not.
        let _ = rp_autocast(gpu(self.0), false, false).result();
    }
}

/// From now on, asks for huge pages under each new CPU tensor of `least` bytes or more.
pub fn use_huge_pages(least: usize) {
    rp_use_huge_pages(least);
}

/// A tensor over the bytes of `array`, which must be aligned for its type.
pub fn adopt(array: Array) -> Result<Tensor> {
    unsafe extern "C" fn release(owner: *mut c_void) {
        // SAFETY: libtorch calls this once, with the box that `adopt` gave up.
        drop(unsafe { Box::from_raw(owner.cast::<Array>()) });
    }
    assert!(array.bytes().as_ptr().addr().is_multiple_of(array.dtype().size()));
    let sizes: Vec<i64> = array.shape().iter().map(|&size| size as i64).collect();
    // c10::ScalarType's numbers.
    let kind = match array.dtype() {
        DType::U8 => 0,
        DType::I8 => 1,
        DType::I16 => 2,
        DType::I32 => 3,
        DType::I64 => 4,
        DType::F16 => 5,
        DType::F32 => 6,
        DType::F64 => 7,
        DType::Bool => 11,
        DType::BF16 => 15,
    };
    let mut array = Box::new(array);
    let (data, owner) = (array.bytes_mut().as_mut_ptr(), Box::into_raw(array).cast());
    // SAFETY: an `Array` holds exactly the bytes of its shape, and they live until `release`.
    NewTensor::from(|out| unsafe {
        rp_adopt(data, sizes.as_ptr(), sizes.len(), kind, owner, release, out)
    })
}

/// Copies a tensor from the CPU to a GPU through pinned memory, without waiting.
pub fn upload(tensor: &Tensor, device: Device) -> Result<Tensor> {
    // SAFETY: the tensor is borrowed for the call.
    NewTensor::from(|out| unsafe { rp_upload(tensor.as_ptr(), gpu(device), out) })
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

/// Tensors that one fused kernel updates. All are of one type and dense, and each parameter is laid
/// out like its gradient and its state.
#[derive(Default)]
pub struct Fused<'a> {
    pub parameters: List<'a>,
    pub gradients: List<'a>,
    pub steps: List<'a>,
    /// SGD's momentum; or Adam's two averages, and AMSGrad's maximum.
    pub state: [List<'a>; 3],
    /// Whether SGD's momentum is yet to be set.
    pub first: bool,
}

impl Fused<'_> {
    /// Applies the gradients over `divisor`, unless `skip` is 1.
    pub fn update(
        &self,
        kind: OptimizerKind,
        settings: &GroupSettings,
        divisor: Option<&Tensor>,
        skip: Option<&Tensor>,
    ) -> Result<()> {
        let update = RawUpdate {
            parameters: self.parameters.raw(),
            gradients: self.gradients.raw(),
            steps: self.steps.raw(),
            state: self.state.each_ref().map(List::raw),
            divisor: pointer(divisor),
            skip: pointer(skip),
            lr: settings.lr,
            momentum: settings.momentum,
            beta2: settings.beta2,
            eps: settings.eps,
            weight_decay: settings.weight_decay,
            dampening: settings.dampening,
            algorithm: match kind {
                OptimizerKind::Sgd => 0,
                OptimizerKind::Adam => 1,
                OptimizerKind::AdamW => 2,
            },
            amsgrad: settings.amsgrad,
            nesterov: settings.nesterov,
            maximize: settings.maximize,
            first: self.first,
        };
        // SAFETY: every tensor is borrowed for the call.
        unsafe { rp_update(&update) }.result()
    }
}

/// Adds the gradient of `loss`, times `factor`, to that of each of `only`, or of every leaf if
/// `only` is empty.
pub fn backward(loss: &Tensor, factor: &Tensor, only: &List) -> Result<()> {
    // SAFETY: the tensors are borrowed for the call.
    unsafe { rp_backward(loss.as_ptr(), factor.as_ptr(), only.raw()) }.result()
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

/// From now on, gradients that reach `parameter` while `open` is false count as zero.
pub fn gate(parameter: &Tensor, open: &Tensor) -> Result<()> {
    // SAFETY: the tensors are borrowed for the call, and C++ keeps its own reference to `open`.
    unsafe { rp_gate(parameter.as_ptr(), open.as_ptr()) }.result()
}
