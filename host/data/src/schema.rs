//! What a run takes from its training set, in a form that is saved with the run.

use anyhow::{Result, bail};
use roundpen_core::array::DType;
use roundpen_core::data::{Batch, Dataset, Field, RngKey};
use serde::{Deserialize, Serialize};

use crate::config::SourceConfig;
use crate::{images, padded, table, text};

/// The tensors of the training set, and what the first dataset of each kind passes on to later
/// ones: columns, classes, the task, the tokenizer and the transforms.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Schema {
    /// The name, type and sample shape of each tensor.
    tensors: Vec<(String, DType, Vec<Option<usize>>)>,
    classes: Option<Vec<String>>,
    pub(crate) table: Option<table::Inherited>,
    pub(crate) images: Option<images::Inherited>,
    pub(crate) text: Option<text::Inherited>,
    pub(crate) records: Option<padded::Inherited>,
}

impl Schema {
    /// The name of each class, by number, where the labels were words or folders.
    pub fn class_names(&self) -> Option<&[String]> {
        self.classes.as_deref()
    }

    /// The columns of the run's tables and the names of its classes, to compare with another's.
    pub fn columns_and_classes(&self) -> serde_json::Value {
        serde_json::json!([self.table, self.classes])
    }

    /// Takes the tensors of `train`, and its classes unless a resumed run has them already.
    pub(crate) fn record_training_set(&mut self, train: &dyn Dataset) {
        self.classes = self.classes.take().or(train.class_names().map(<[String]>::to_vec));
        let fields = train.fields().iter().cloned();
        self.tensors = fields.map(|field| (field.name, field.dtype, field.row_shape)).collect();
    }

    /// Takes the settings that a resumed run may change, such as transforms and lengths.
    pub(crate) fn update_from(&mut self, train: &SourceConfig) {
        if let (Some(saved), Some(config)) = (&mut self.images, &train.images) {
            saved.update_from(config);
        }
        if let (Some(saved), Some(config)) = (&mut self.text, &train.text) {
            saved.update_from(config);
        }
        if let (Some(saved), Some(config)) = (&mut self.records, &train.records) {
            saved.update_from(config);
        }
    }

    /// The training set without its samples.
    pub(crate) fn empty_training_set(&self) -> impl Dataset + use<> {
        let field = |(name, dtype, row_shape)| Field { name, dtype, row_shape };
        let fields = self.tensors.iter().cloned().map(field).collect();
        NoSamples { fields, classes: self.classes.clone() }
    }
}

struct NoSamples {
    fields: Vec<Field>,
    classes: Option<Vec<String>>,
}

impl Dataset for NoSamples {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        0
    }

    fn fetch(&self, _: &[usize], _: RngKey) -> Result<Batch> {
        bail!("the training set was not opened")
    }

    fn class_names(&self) -> Option<&[String]> {
        self.classes.as_deref()
    }
}
