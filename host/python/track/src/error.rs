//! Errors as Python's exceptions.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The exception for a wrong argument.
pub fn value_error(error: anyhow::Error) -> PyErr {
    PyValueError::new_err(format!("{error:#}"))
}
