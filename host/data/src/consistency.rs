//! Checks that validation and test datasets have the same tensors as the training set.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};

use crate::options::Targets;

/// The tensors that a dataset for prediction may lack.
pub const TARGETS: [&str; 4] = ["y", "label", "labels", "target"];

/// Gives `dataset` the `targets` that were asked for, and checks it against `train`.
pub fn conform(
    dataset: Arc<dyn Dataset>,
    train: &dyn Dataset,
    targets: Targets,
) -> Result<Arc<dyn Dataset>> {
    let is_target = |field: &Field| TARGETS.contains(&field.name.as_str());
    let is_wanted = |field: &&Field| targets != Targets::Omitted || !is_target(field);
    let mut fields: Vec<Field> = dataset.fields().iter().filter(is_wanted).cloned().collect();
    let stored = fields.len();
    if targets == Targets::Optional {
        let lacks = |field: &&Field| !dataset.fields().iter().any(|other| other.name == field.name);
        fields
            .extend(train.fields().iter().filter(|field| is_target(field)).filter(lacks).cloned());
    }
    let dataset = match fields == dataset.fields() {
        true => dataset,
        false => Arc::new(AdjustedTargets { dataset, fields, stored }),
    };
    check(&*dataset, train, &train.fields().iter().filter(is_wanted).collect::<Vec<_>>())?;
    Ok(dataset)
}

/// Fails unless `dataset` has these `fields` of `train`. Sizes may differ, as a model may take any
/// length; the model's own check decides that.
fn check(dataset: &dyn Dataset, train: &dyn Dataset, fields: &[&Field]) -> Result<()> {
    let by_name: HashMap<_, _> =
        dataset.fields().iter().map(|field| (&field.name, field)).collect();
    for Field { name, dtype, row_shape } in fields {
        let Some(found) = by_name.get(name) else {
            bail!(
                "it has no \"{name}\": it gives {}, and data.train {}",
                names(dataset),
                names(train)
            );
        };
        let same_kind = found.dtype.is_float() == dtype.is_float()
            && (found.dtype == DType::Bool) == (*dtype == DType::Bool);
        ensure!(
            same_kind,
            "\"{name}\" is {}, but {dtype} in data.train; save both with one type",
            found.dtype
        );
        ensure!(
            found.row_shape.len() == row_shape.len(),
            "\"{name}\" has shape {}, but {} in data.train",
            shape(&found.row_shape),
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

/// A dataset without its targets, or with zeros for those that it lacks.
struct AdjustedTargets {
    dataset: Arc<dyn Dataset>,
    fields: Vec<Field>,
    /// How many of the fields come from `dataset`. The rest are filled with zeros.
    stored: usize,
}

impl Dataset for AdjustedTargets {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        self.dataset.rows()
    }

    fn fetch(&self, indices: &[usize], rng_key: RngKey) -> Result<Batch> {
        let mut batch = self.dataset.fetch(indices, rng_key)?;
        let is_kept = |name: &String| self.fields.iter().any(|field| field.name == *name);
        batch.tensors.retain(|(name, _)| !TARGETS.contains(&name.as_str()) || is_kept(name));
        for field in &self.fields[self.stored..] {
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
