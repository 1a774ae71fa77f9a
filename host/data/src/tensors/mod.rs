//! Datasets that are stored as tensors.

mod files;
mod header;
mod mapped;
mod tokens;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use files::Contents;
pub use mapped::{ElementType, Layout, MappedTensor};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};
use roundpen_core::suggest;
pub use tokens::Tokens;

use crate::bytes::{Bytes, in_file};

/// Named tensors with the same number of samples.
pub struct Tensors {
    fields: Vec<Field>,
    tensors: Vec<MappedTensor>,
    classes: Option<Vec<String>>,
}

impl Tensors {
    /// Puts tensors together, in the order of their names.
    pub fn new(
        mut named: Vec<(String, MappedTensor)>,
        classes: Option<Vec<String>>,
    ) -> Result<Self> {
        named.sort_by(|a, b| a.0.cmp(&b.0));
        ensure!(!named.is_empty(), "there are no tensors");
        for ((name, tensor), (next_name, next)) in named.iter().zip(&named[1..]) {
            ensure!(name != next_name, "two tensors are named \"{name}\"");
            let (rows, next_rows) = (tensor.rows(), next.rows());
            ensure!(
                rows == next_rows,
                "\"{name}\" has {rows} rows, but \"{next_name}\" has {next_rows}; dimension 0 of \
                 every tensor must be the rows"
            );
        }
        let (fields, tensors) = named
            .into_iter()
            .map(|(name, tensor)| {
                let row_shape = tensor.row_shape().iter().copied().map(Some).collect();
                (Field { name, dtype: tensor.dtype(), row_shape }, tensor)
            })
            .unzip();
        Ok(Self { fields, tensors, classes })
    }

    /// Opens one file of named tensors.
    pub fn open_named(path: &Path) -> Result<Self> {
        in_file(path, || {
            let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
            if let Some(kind @ ("csv" | "parquet")) = extension.to_str() {
                bail!("this is a table; write {kind} = {{ file = \"…\", target = \"COLUMN\" }}");
            }
            match files::read(&Bytes::open(path)?)? {
                Contents::Named(tensors) => Self::new(tensors, None),
                Contents::One(_) => bail!(
                    "it holds one tensor without a name; write tensors = {{ x = \"…\", y = \"…\" }}"
                ),
            }
        })
    }

    /// Opens one file for each tensor. A file of named tensors gives its only one, or that of the
    /// same name.
    pub fn open_each(paths: &BTreeMap<String, PathBuf>) -> Result<Self> {
        let open = |name: &str, path| match files::read(&Bytes::open(path)?)? {
            Contents::One(tensor) => Ok(tensor),
            Contents::Named(all) => {
                let found = all.iter().find(|(own, _)| own == name || all.len() == 1);
                found.map(|(_, tensor)| tensor.clone()).with_context(|| {
                    let known = all.iter().map(|(own, _)| own.as_str());
                    format!("it has no tensor \"{name}\"; {}", suggest::hint(name, known))
                })
            }
        };
        let mut tensors = Vec::new();
        for (name, path) in paths {
            tensors.push((name.clone(), in_file(path, || open(name, path))?));
        }
        Self::new(tensors, None)
    }
}

impl Dataset for Tensors {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        self.tensors[0].rows()
    }

    fn fetch(&self, indices: &[usize], _: RngKey) -> Result<Batch> {
        let mut tensors = Vec::with_capacity(self.fields.len());
        for (Field { name, .. }, tensor) in self.fields.iter().zip(&self.tensors) {
            let array = tensor.gather(indices).with_context(|| format!("tensor \"{name}\""))?;
            tensors.push((name.clone(), array));
        }
        Ok(Batch { tensors, rows: indices.len() })
    }

    fn class_names(&self) -> Option<&[String]> {
        self.classes.as_deref()
    }
}
