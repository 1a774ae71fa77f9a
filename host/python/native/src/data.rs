//! The datasets of `roundpen._training`, as the loop's sources.

use std::sync::Arc;

use anyhow::Result;
use pyo3::intern;
use pyo3::prelude::*;
use roundpen::guest::Opened;
use roundpen_core::data::{
    Batch, BatchPlan, Contents, Dataset, Field, Loader, ResumableStream, RngKey, Source, Staged,
};
use roundpen_torch::to_array;

use crate::calls::{call, value_error};
use crate::tensors;

/// A `MapSource` or a `StreamSource`.
#[derive(Clone)]
struct PythonSource {
    object: Arc<Py<PyAny>>,
    /// `None` for a stream.
    rows: Option<usize>,
    batch_size: Option<usize>,
    /// Whether the host reads the batches' tensors, for an exported model, a metric or a hook.
    is_read: bool,
}

/// `fits_model` says whether an exported or built-in model is to be fitted to it.
pub fn open(object: Bound<'_, PyAny>, fits_model: bool) -> PyResult<Opened> {
    let source = PythonSource {
        rows: object.getattr("length")?.extract()?,
        batch_size: object.getattr("own_batch_size")?.extract()?,
        is_read: object.getattr("is_read")?.extract()?,
        object: Arc::new(object.clone().unbind()),
    };
    let mut samples: Option<Arc<dyn Dataset>> = None;
    if fits_model && source.rows.is_some_and(|rows| rows > 0) {
        let first = source.stage(&object.call_method1("peek", ([0],))?)?.batch;
        let field = |(name, array): (String, roundpen_core::array::Array)| Field {
            name,
            dtype: array.dtype(),
            row_shape: array.shape().iter().skip(1).copied().map(Some).collect(),
        };
        let fields = first.tensors.into_iter().map(field).collect();
        samples = Some(Arc::new(Samples { source: source.clone(), fields }));
    }
    Ok(Opened { source: Box::new(source), samples })
}

impl PythonSource {
    /// `counted` is a tuple of a batch and its number of samples.
    fn stage(&self, counted: &Bound<'_, PyAny>) -> PyResult<Staged> {
        let (object, rows): (Bound<'_, PyAny>, usize) = counted.extract()?;
        let mut batch = Batch { tensors: Vec::new(), rows };
        if self.is_read {
            let named = self.object.bind(counted.py()).call_method1("tensors", (&object,))?;
            for (name, tensor) in tensors::from_dict(&named)?.0 {
                batch.tensors.push((name, to_array(&tensor).map_err(value_error)?));
            }
        }
        Ok(Staged { object: Some(Arc::new(object.unbind())), ..batch.into() })
    }
}

impl Source for PythonSource {
    fn open(&mut self, epoch: u64, _: usize, _: usize) -> Result<Contents> {
        self.rows = call(|py| self.object.call_method1(py, "open", (epoch,))?.extract(py))?;
        Ok(match self.rows {
            Some(_) => Contents::Loader(Box::new(self.clone())),
            None => Contents::Resumable(Box::new(self.clone())),
        })
    }

    fn rows(&self) -> Option<usize> {
        self.rows
    }

    fn batch_size(&self) -> Option<usize> {
        self.batch_size
    }

    fn save(&mut self, used: Option<u64>) -> Result<Vec<u8>> {
        call(|py| self.object.call_method1(py, "save", (used,))?.extract(py))
    }

    fn restore(&mut self, state: &[u8]) -> Result<()> {
        call(|py| self.object.call_method1(py, "restore", (state,)).map(drop))
    }
}

/// The indices of a pass's batches, as a Python iterator.
#[pyclass]
struct Plan(BatchPlan);

#[pymethods]
impl Plan {
    fn __iter__(slf: PyRef<'_, Self>) -> PyRef<'_, Self> {
        slf
    }

    fn __next__(&mut self) -> Option<Vec<usize>> {
        self.0.next()
    }
}

impl Loader for PythonSource {
    fn rows(&self) -> usize {
        self.rows.unwrap_or(0)
    }

    fn start(&mut self, plan: BatchPlan, _: RngKey) -> Result<()> {
        call(|py| self.object.call_method1(py, "start", (Plan(plan),)).map(drop))
    }

    fn next(&mut self) -> Result<Staged> {
        call(|py| self.stage(&self.object.bind(py).call_method0(intern!(py, "next"))?))
    }
}

impl ResumableStream for PythonSource {
    fn next(&mut self) -> Result<Option<Staged>> {
        call(|py| {
            let counted = self.object.bind(py).call_method0(intern!(py, "next"))?;
            (!counted.is_none()).then(|| self.stage(&counted)).transpose()
        })
    }

    fn stand_in(&mut self) -> Result<Staged> {
        call(|py| self.stage(&self.object.bind(py).call_method0("stand_in")?))
    }
}

/// What fitting a model reads of a dataset, before the run.
struct Samples {
    source: PythonSource,
    fields: Vec<Field>,
}

impl Dataset for Samples {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        Loader::rows(&self.source)
    }

    fn fetch(&self, indices: &[usize], _: RngKey) -> Result<Batch> {
        let Self { source, .. } = self;
        call(|py| {
            Ok(source.stage(&source.object.bind(py).call_method1("peek", (indices,))?)?.batch)
        })
    }
}
