//! A table as `x`, with one column as `y`.
//!
//! The cache holds one `float32` for each feature column: its number, the number of its category,
//! or NaN where it is missing. A batch fills the gaps and expands the categories.

mod convert;
mod features;
mod inherited;
mod selection;

use std::sync::Arc;

use anyhow::{Context, Result};
use convert::Conversion;
use features::Feature;
pub use inherited::Inherited;
use roundpen_core::array::Array;
use roundpen_core::data::{Batch, Dataset, Field, RngKey};

use crate::config::TableConfig;
use crate::notes;
use crate::options::ReadOptions;
use crate::records::{Dialect, Records};
use crate::shards::Shards;
use crate::tensors::{ElementType, Layout, MappedTensor, Tensors};

/// Opens a table that inherits from `first`, or fills `first` in if that is empty.
pub fn open(
    config: &TableConfig,
    first: &mut Option<Inherited>,
    reading: ReadOptions,
) -> Result<Arc<dyn Dataset>> {
    let shards = Shards::open(&config.file)?;
    shards.named(|| {
        let settings = TableConfig { file: Default::default(), ..config.clone() };
        let key = shards.key("table", &(settings, &first, reading))?;
        let ((mut table, rows), [x, y]) = notes::cached(&key, |parts| {
            let conversion = Conversion { config, first: first.as_ref(), reading };
            let dialect = Dialect {
                delimiter: config.delimiter,
                quoting: config.quoting,
                encoding: config.encoding.clone(),
                training_encoding: first.as_ref().and_then(|first| first.encoding.clone()),
                keeps_empty_rows: reading.to_predict,
            };
            let records = Records::of_shards(&shards, &dialect, &conversion.wanted_names())?;
            conversion.run(&records, parts)
        })?;
        if let Some(missing) = table.missing {
            features::choose_fill_values(&mut table.features, &x, missing)?;
        }

        let layout = Layout::plain(ElementType::F32, vec![rows, table.features.len()]);
        let mut tensors = vec![("x".to_owned(), MappedTensor::new(layout, x)?)];
        if let Some((_, labels)) = &table.target {
            let layout = Layout::plain(labels.element(), vec![rows]);
            tensors.push(("y".into(), MappedTensor::new(layout, y)?));
        }
        let target = &first.get_or_insert_with(|| table.clone()).target;
        let classes = target.as_ref().and_then(|(_, labels)| labels.class_names());
        Ok(Table::of(Tensors::new(tensors, classes)?, table.features))
    })
}

/// A table whose `x` differs from what the cache holds.
struct Table {
    cached: Tensors,
    features: Vec<Feature>,
    width: usize,
    fields: Vec<Field>,
}

impl Table {
    fn of(cached: Tensors, features: Vec<Feature>) -> Arc<dyn Dataset> {
        if features.iter().all(|feature| feature.categories.is_none() && feature.fill.is_none()) {
            return Arc::new(cached);
        }
        let (mut fields, width) = (cached.fields().to_vec(), features::width(&features));
        fields[0].row_shape = vec![Some(width)];
        Arc::new(Self { cached, features, width, fields })
    }
}

impl Dataset for Table {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        self.cached.rows()
    }

    fn fetch(&self, indices: &[usize], rng_key: RngKey) -> Result<Batch> {
        let mut batch = self.cached.fetch(indices, rng_key)?;
        let (_, x) = batch.tensors.first_mut().context("a table has no x")?;
        let mut values = Vec::with_capacity(indices.len() * self.width);
        for (cached, feature) in x.bytes().as_chunks().0.iter().zip(self.features.iter().cycle()) {
            feature.expand(f32::from_le_bytes(*cached), &mut values);
        }
        *x = Array::from_f32(vec![indices.len(), self.width], &values)?;
        Ok(batch)
    }

    fn class_names(&self) -> Option<&[String]> {
        self.cached.class_names()
    }
}
