//! Datasets that are stored as tensors.

mod files;
mod header;
mod mapped;
mod sharded;
mod tokens;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use files::Contents;
pub use mapped::{ElementType, Layout, MappedTensor};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};
use roundpen_core::suggest;
pub use sharded::ShardedTensor;
pub use tokens::Tokens;

use crate::bytes::Bytes;
use crate::config::Files;
use crate::shards::Shards;

/// Named tensors with the same number of samples.
pub struct Tensors {
    fields: Vec<Field>,
    tensors: Vec<ShardedTensor>,
    classes: Option<Vec<String>>,
}

impl Tensors {
    /// Puts tensors together, in the order of their names.
    pub fn new(named: Vec<(String, MappedTensor)>, classes: Option<Vec<String>>) -> Result<Self> {
        Self::of_shards(
            named.into_iter().map(|(name, tensor)| (name, tensor.into())).collect(),
            classes,
        )
    }

    fn of_shards(
        mut named: Vec<(String, ShardedTensor)>,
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
            if let Some(shard) = tensor.first_unequal_shard(next) {
                bail!(
                    "shard {shard} of \"{name}\" and of \"{next_name}\" differ in their number of rows; \
                     list the shards of both in the same order"
                );
            }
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

    /// Opens a file of named tensors, or shards that each have the same names.
    pub fn open_named(files: &Files) -> Result<Self> {
        Shards::open(files)?.join(Self::read_named, Self::extend)
    }

    fn read_named(path: &Path, bytes: &Bytes) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if let Some(kind @ ("csv" | "parquet")) = extension.to_str() {
            bail!("this is a table; write {kind} = {{ file = \"…\", target = \"COLUMN\" }}");
        }
        match files::read(bytes)? {
            Contents::Named(tensors) => Self::new(tensors, None),
            Contents::One(_) => bail!(
                "it holds one tensor without a name; write tensors = {{ x = \"…\", y = \"…\" }}"
            ),
        }
    }

    fn extend(&mut self, shard: Self) -> Result<()> {
        let names =
            |set: &Self| set.fields.iter().map(|field| &*field.name).collect::<Vec<_>>().join(", ");
        let (found, expected) = (names(&shard), names(self));
        ensure!(
            found == expected,
            "it has the tensors {found}, but the first shard has {expected}"
        );
        for ((all, tensor), field) in self.tensors.iter_mut().zip(shard.tensors).zip(&self.fields) {
            all.extend(tensor).with_context(|| format!("tensor \"{}\"", field.name))?;
        }
        Ok(())
    }

    /// Opens one file, or its shards, for each tensor. A file of named tensors gives its only one,
    /// or that of the same name.
    pub fn open_each(files: &BTreeMap<String, Files>) -> Result<Self> {
        let read = |name: &str, bytes: &Bytes| match files::read(bytes)? {
            Contents::One(tensor) => Ok(tensor),
            Contents::Named(all) => {
                let found = all.iter().find(|(key, _)| key == name || all.len() == 1);
                found.map(|(_, tensor)| tensor.clone()).with_context(|| {
                    let known = all.iter().map(|(key, _)| key.as_str());
                    format!("it has no tensor \"{name}\"; {}", suggest::hint(name, known))
                })
            }
        };
        let mut tensors = Vec::new();
        for (name, files) in files {
            let tensor = ShardedTensor::read(&Shards::open(files)?, |bytes| read(name, bytes))?;
            tensors.push((name.clone(), tensor));
        }
        Self::of_shards(tensors, None)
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
