//! Calls into Python, and what becomes of their exceptions.

use std::cell::RefCell;

use anyhow::{Result, anyhow};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
pub use roundpen_track::value_error;

thread_local! {
    /// The first exception of this thread's run, to be raised again when the run has ended.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs `work` with the GIL. An exception becomes an error whose text has the traceback.
pub fn call<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        keep_pending(py);
        work(py).map_err(|error| {
            let text = describe(py, &error).unwrap_or_else(|_| error.to_string());
            keep(error);
            anyhow!(text)
        })
    })
}

/// The exception that ended the run, if one did.
pub fn take_exception(py: Python<'_>) -> Option<PyErr> {
    keep_pending(py);
    RAISED.take()
}

/// Autograd leaves a Python exception pending, and gives its caller only the message.
fn keep_pending(py: Python<'_>) {
    if let Some(error) = PyErr::take(py) {
        keep(error);
    }
}

fn keep(error: PyErr) {
    RAISED.set(RAISED.take().or(Some(error)));
}

fn describe(py: Python<'_>, error: &PyErr) -> PyResult<String> {
    let describe = py.import("roundpen._errors")?.getattr("describe")?;
    describe.call1((error.clone_ref(py).into_value(py),))?.extract()
}

pub fn runtime_error(error: anyhow::Error) -> PyErr {
    PyRuntimeError::new_err(format!("{error:#}"))
}
