//! Tensors between Python and tch, without a copy and with their autograd graph.
//!
//! An `at::Tensor` is one pointer, to its `TensorImpl`, and tch holds the address of an `at::Tensor`.

use libloading::os::unix::{Library, RTLD_LAZY};
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use pyo3::{ffi, intern};
use roundpen_torch::NamedTensors;
use tch::Tensor;

/// `THPVariable_Wrap(const at::TensorBase&)`.
type Wrap = unsafe extern "C" fn(*const std::ffi::c_void) -> *mut ffi::PyObject;
const WRAP: &str = "_Z16THPVariable_WrapRKN2at10TensorBaseE";

pub fn from_python(tensor: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    static BASE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = tensor.py();
    // The base class's descriptor refuses all but tensors, and no subclass can change what it gives.
    let descriptor = BASE.import(py, "torch._C", "TensorBase")?.getattr(intern!(py, "_cdata"))?;
    let mut address: usize =
        descriptor.call_method1(intern!(py, "__get__"), (tensor,))?.extract()?;
    // SAFETY: `address` is laid out as an `at::Tensor`, which `tensor` keeps alive while it is copied.
    Ok(unsafe { Tensor::clone_from_ptr((&raw mut address).cast()) })
}

pub fn to_python<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    static FOUND: PyOnceLock<Wrap> = PyOnceLock::new();
    let wrap = FOUND.get_or_try_init(py, || {
        // SAFETY: torch never unloads this library, and the function has this type in every
        // supported version.
        let find = || unsafe {
            Library::open(Some("libtorch_python.so"), RTLD_LAZY)?
                .get::<Wrap>(WRAP)
                .map(|symbol| *symbol)
        };
        find().map_err(|error| {
            PyImportError::new_err(format!("this torch is not supported: {error}"))
        })
    })?;
    // SAFETY: the GIL is held, and the function gives a new reference.
    unsafe { Bound::from_owned_ptr_or_err(py, wrap(tensor.as_ptr().cast())) }
}

pub fn from_dict(tensors: &Bound<'_, PyAny>) -> PyResult<NamedTensors> {
    let entries = tensors.cast::<PyDict>()?.iter();
    entries.map(|(name, tensor)| Ok((name.extract::<String>()?, from_python(&tensor)?))).collect()
}

pub fn to_dict<'py>(py: Python<'py>, tensors: &NamedTensors) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    tensors.iter().try_for_each(|(name, tensor)| dict.set_item(name, to_python(py, tensor)?))?;
    Ok(dict)
}
