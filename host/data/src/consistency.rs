//! Checks that validation and test datasets have the same tensors as the training set.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};

/// The tensors that a dataset for prediction may lack.
const TARGETS: [&str; 4] = ["y", "label", "labels", "target"];

/// Fails unless `dataset` has the tensors of `train`. Sizes may differ, as a model may take any
/// length; the model's own check decides that.
pub fn check(dataset: &dyn Dataset, train: &dyn Dataset) -> Result<()> {
    for Field { name, dtype, row_shape } in train.fields() {
        let Some(own) = dataset.fields().iter().find(|own| own.name == *name) else {
            bail!(
                "it has no \"{name}\": it gives {}, and data.train {}",
                names(dataset),
                names(train)
            );
        };
        let same_kind = own.dtype.is_float() == dtype.is_float()
            && (own.dtype == DType::Bool) == (*dtype == DType::Bool);
        ensure!(
            same_kind,
            "\"{name}\" is {}, but {dtype} in data.train; save both with one type",
            own.dtype
        );
        ensure!(
            own.row_shape.len() == row_shape.len(),
            "\"{name}\" has shape {}, but {} in data.train",
            shape(&own.row_shape),
            shape(row_shape)
        );
    }
    Ok(())
}

fn names(dataset: &dyn Dataset) -> String {
    dataset.fields().iter().map(|field| field.name.as_str()).collect::<Vec<_>>().join(", ")
}

fn shape(row_shape: &[Option<usize>]) -> String {
    let size = |size: &Option<usize>| size.map_or(", any".into(), |size| format!(", {size}"));
    format!("[rows{}]", row_shape.iter().map(size).collect::<String>())
}

/// Gives `dataset` zeros for the targets that it lacks, since a model's `forward` takes them.
pub fn with_zero_targets(dataset: Arc<dyn Dataset>, train: &dyn Dataset) -> Arc<dyn Dataset> {
    let mut fields = dataset.fields().to_vec();
    let lacks = |field: &&Field| !dataset.fields().iter().any(|own| own.name == field.name);
    let targets = train.fields().iter().filter(|field| TARGETS.contains(&field.name.as_str()));
    fields.extend(targets.filter(lacks).cloned());
    Arc::new(ZeroTargets { dataset, fields })
}

struct ZeroTargets {
    dataset: Arc<dyn Dataset>,
    /// The dataset's own, then the blank ones.
    fields: Vec<Field>,
}

impl Dataset for ZeroTargets {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        self.dataset.rows()
    }

    fn fetch(&self, indices: &[usize], rng_key: RngKey) -> Result<Batch> {
        let mut batch = self.dataset.fetch(indices, rng_key)?;
        for field in &self.fields[self.dataset.fields().len()..] {
            let sizes = field.row_shape.iter().map(|size| size.unwrap_or(1));
            let shape: Vec<usize> = [batch.rows].into_iter().chain(sizes).collect();
            let zeros = vec![0; shape.iter().product::<usize>() * field.dtype.size()];
            batch.tensors.push((field.name.clone(), Array::new(field.dtype, shape, zeros)?));
        }
        Ok(batch)
    }

    fn class_names(&self) -> Option<&[String]> {
        self.dataset.class_names()
    }
}
