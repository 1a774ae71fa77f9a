//! Safe calls into the C++ in `bridge/`.
//!
//! Each C++ function catches every exception, and returns null or a message from `malloc`.
//! `Tensor::as_ptr` is an `at::Tensor*`, which C++ only borrows for the call.

pub mod distributed;
pub mod ops;
pub mod state;
pub mod transfer;

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;

use anyhow::{Result, anyhow};
use tch::{Device, Tensor};
use torch_sys::C_tensor;

/// What a C++ function returns.
#[must_use]
#[repr(transparent)]
struct Outcome(Text);

impl Outcome {
    fn result(self) -> Result<()> {
        self.0.take().map_or(Ok(()), |message| Err(anyhow!(message)))
    }
}

/// Null, or a string that C++ allocated with `malloc` and gave up.
#[repr(transparent)]
struct Text(*mut c_char);

impl Text {
    const NONE: Self = Self(std::ptr::null_mut());

    fn take(self) -> Option<String> {
        // SAFETY: only the bridge makes a `Text` that is not null, and `self` is its only owner.
        (!self.0.is_null()).then(|| unsafe {
            let text = CStr::from_ptr(self.0).to_string_lossy().into_owned();
            libc::free(self.0.cast());
            text
        })
    }
}

/// Null, or a tensor that C++ allocated with `new` and gave up.
#[repr(transparent)]
struct NewTensor(*mut C_tensor);

impl NewTensor {
    const NONE: Self = Self(std::ptr::null_mut());

    fn take(self) -> Option<Tensor> {
        // SAFETY: only the bridge makes a `NewTensor` that is not null, and `self` is its only owner.
        (!self.0.is_null()).then(|| unsafe { Tensor::from_ptr(self.0) })
    }

    /// The tensor that `call` writes.
    fn from(call: impl FnOnce(&mut Self) -> Outcome) -> Result<Tensor> {
        let mut out = Self::NONE;
        call(&mut out).result()?;
        out.take().ok_or_else(|| anyhow!("libtorch returned no tensor"))
    }
}

/// Borrowed tensors, as C++ wants them.
#[derive(Default)]
pub struct List<'a>(Vec<*const C_tensor>, PhantomData<&'a Tensor>);

/// `Tensors` in `guarded.h`.
#[repr(C)]
struct RawList<'a> {
    items: *const *const C_tensor,
    count: usize,
    list: PhantomData<&'a ()>,
}

impl List<'_> {
    fn raw(&self) -> RawList<'_> {
        RawList { items: self.0.as_ptr(), count: self.0.len(), list: PhantomData }
    }
}

impl<'a> FromIterator<&'a Tensor> for List<'a> {
    fn from_iter<I: IntoIterator<Item = &'a Tensor>>(tensors: I) -> Self {
        Self(tensors.into_iter().map(Tensor::as_ptr).collect(), PhantomData)
    }
}

fn pointer(tensor: Option<&Tensor>) -> *const C_tensor {
    tensor.map_or(std::ptr::null(), Tensor::as_ptr)
}

fn gpu(device: Device) -> c_int {
    if let Device::Cuda(index) = device { index as c_int } else { -1 }
}
