//! The other ranks, as Python sees them.

use std::sync::Arc;

use pyo3::prelude::*;
use roundpen_core::ranks::Ranks;

use crate::calls::runtime_error;

/// The other ranks.
#[pyclass(frozen)]
pub struct Peers(pub Arc<dyn Ranks>);

#[pymethods]
impl Peers {
    fn all_gather(&self, py: Python<'_>, message: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        py.detach(|| self.0.all_gather(message)).map_err(runtime_error)
    }

    fn has_failure(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.check().is_err())
    }
}
