//! Saved tensors that the main rank reads for all.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use roundpen_core::array::{Array, DType};
use roundpen_core::ranks::Ranks;
use roundpen_core::weights::{self, TensorFiles, TensorSource};
use serde::{Deserialize, Serialize};

/// One of a checkpoint's sets of tensors. Every rank has its index, and the main rank has the files.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tensors {
    index: BTreeMap<String, (DType, Vec<usize>)>,
    #[serde(skip)]
    files: Option<TensorFiles>,
}

impl Tensors {
    pub fn new(files: TensorFiles) -> Result<Self> {
        let index = weights::file_order(&files)?.into_iter();
        let index = index.map(|(name, dtype, shape)| (name, (dtype, shape))).collect();
        Ok(Self { index, files: Some(files) })
    }

    pub fn has(&self, name: &str) -> bool {
        self.index.contains_key(name)
    }

    /// Reading a tensor is collective: the main rank sends it to the others, so nodes need no shared
    /// folder, and no rank holds more than one at a time.
    pub fn broadcast<'a>(&'a self, ranks: &'a dyn Ranks) -> Box<dyn TensorSource + 'a> {
        Box::new(Broadcast(self, ranks))
    }
}

struct Broadcast<'a>(&'a Tensors, &'a dyn Ranks);

impl TensorSource for Broadcast<'_> {
    fn names(&self) -> Vec<String> {
        self.0.index.keys().cloned().collect()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        self.0.index.get(name).cloned().with_context(|| format!("the checkpoint lacks {name}"))
    }

    fn read(&self, name: &str) -> Result<Array> {
        let (dtype, shape) = self.describe(name)?;
        let own = self.0.files.as_ref().map(|files| files.read(name)).transpose()?;
        Array::new(dtype, shape, self.1.broadcast(own.map(Array::into_bytes).unwrap_or_default())?)
    }
}
