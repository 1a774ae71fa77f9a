//! `transfer.cpp`.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use roundpen_core::array::{Array, DType};
use tch::{Device, Kind, Tensor};
use torch_sys::C_tensor;

use super::{NewTensor, Outcome, gpu};

/// `Elements` in `transfer.cpp`.
#[repr(C)]
struct Elements {
    data: *const u8,
    sizes: *const i64,
    dims: usize,
    kind: c_int,
}

unsafe extern "C" {
    fn rp_adopt(
        elements: Elements,
        owner: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        out: &mut NewTensor,
    ) -> Outcome;
    fn rp_upload(arrays: *const Elements, count: usize, gpu: c_int, out: *mut NewTensor)
    -> Outcome;
    fn rp_readback_start(tensor: *const C_tensor, out: &mut *mut c_void) -> Outcome;
    fn rp_readback_poll(readback: *const c_void, out: &mut NewTensor) -> Outcome;
    fn rp_readback_free(readback: *mut c_void);
    fn rp_download(tensor: *const C_tensor, out: &mut NewTensor) -> Outcome;
}

impl Elements {
    /// Borrows both arguments for as long as it is used.
    fn of(array: &Array, sizes: &[i64]) -> Self {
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
        Self { data: array.bytes().as_ptr(), sizes: sizes.as_ptr(), dims: sizes.len(), kind }
    }
}

fn sizes_of(array: &Array) -> Vec<i64> {
    array.shape().iter().map(|&size| size as i64).collect()
}

/// A tensor over the bytes of `array`, which must be aligned.
pub fn adopt(array: Array) -> Result<Tensor> {
    unsafe extern "C" fn release(owner: *mut c_void) {
        // SAFETY: libtorch calls this once, with the box that `adopt` gave up.
        drop(unsafe { Box::from_raw(owner.cast::<Array>()) });
    }
    ensure!(array.is_aligned(), "a tensor cannot take over memory that is shared or unaligned");
    let (sizes, mut array) = (sizes_of(&array), Box::new(array));
    let data = array.bytes_mut().as_mut_ptr();
    let elements = Elements { data, ..Elements::of(&array, &sizes) };
    let owner = Box::into_raw(array).cast();
    // SAFETY: an `Array` holds exactly the bytes of its shape, and they live until `release`.
    NewTensor::from(|out| unsafe { rp_adopt(elements, owner, release, out) })
}

/// Copies of `arrays` on a GPU. It waits for the copies, but not for the GPU's other work.
pub fn upload(arrays: &[&Array], device: Device) -> Result<Vec<Tensor>> {
    let sizes: Vec<_> = arrays.iter().map(|array| sizes_of(array)).collect();
    let elements: Vec<_> = arrays.iter().zip(&sizes).map(|(a, s)| Elements::of(a, s)).collect();
    let mut out: Vec<_> = arrays.iter().map(|_| NewTensor::NONE).collect();
    // SAFETY: the arrays and their sizes outlive the call, and there is a place for each tensor.
    let outcome = unsafe { rp_upload(elements.as_ptr(), out.len(), gpu(device), out.as_mut_ptr()) };
    let tensors = out.into_iter().filter_map(NewTensor::take).collect();
    outcome.result().map(|()| tensors)
}

/// A contiguous copy of a tensor in host memory, which is pinned if the tensor is on a GPU.
pub struct Download(Tensor, *const u8, usize);

// SAFETY: nothing else refers to the tensor. It is only read and dropped, which any thread may do.
unsafe impl Send for Download {}
// SAFETY: as above.
unsafe impl Sync for Download {}

impl Download {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        // SAFETY: the tensor is borrowed for the call.
        let copy = NewTensor::from(|out| unsafe { rp_download(tensor.as_ptr(), out) })?;
        let (data, length) = (copy.data_ptr(), copy.numel() * copy.f_kind()?.elt_size_in_bytes());
        Ok(Self(copy, data.cast(), length))
    }
}

impl AsRef<[u8]> for Download {
    fn as_ref(&self) -> &[u8] {
        let Self(_owner, data, length) = self;
        if *length == 0 {
            return &[];
        }
        // SAFETY: the copy is contiguous, this long, and never written again.
        unsafe { std::slice::from_raw_parts(*data, *length) }
    }
}

/// A tensor's elements on their way to the host. Waiting for them waits for the work that was queued
/// before them, and leaves the device busy with what came after.
pub struct Readback(pub(super) *mut c_void);

impl Readback {
    /// Nothing may change `tensor` after this.
    pub fn start(tensor: &Tensor) -> Result<Self> {
        let (numbers, mut out) = (tensor.f_to_kind(Kind::Double)?, std::ptr::null_mut());
        // SAFETY: the tensor is borrowed for the call, and C++ keeps its own reference.
        unsafe { rp_readback_start(numbers.as_ptr(), &mut out) }.result()?;
        Ok(Self(out))
    }

    pub fn wait(&self, timeout: Duration) -> Result<Vec<f64>> {
        const SPIN: Duration = Duration::from_millis(2);
        let start = Instant::now();
        loop {
            let mut out = NewTensor::NONE;
            // SAFETY: the handle lives until `self` is dropped.
            unsafe { rp_readback_poll(self.0, &mut out) }.result()?;
            if let Some(tensor) = out.take() {
                let mut values = vec![0.0; tensor.numel()];
                tensor.f_copy_data(&mut values, tensor.numel())?;
                return Ok(values);
            }
            match start.elapsed() {
                waited if waited < SPIN => std::thread::yield_now(),
                waited => {
                    ensure!(waited < timeout, "the GPU did not finish within trainer.timeout");
                    std::thread::sleep(Duration::from_micros(50));
                }
            }
        }
    }
}

impl Drop for Readback {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this.
        unsafe { rp_readback_free(self.0) };
    }
}
