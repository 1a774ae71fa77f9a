//! Reads data files as datasets of indexed samples.
//!
//! Every dataset is read from mapped files: the user's own where they can be used as they are, and
//! otherwise a decoded copy in the cache. Order, ranks and prefetching belong to the loop.
//!
//! Start at [`open`] and [`open_to_predict`], which give the [`Sets`] of a run.

mod bytes;
mod cache;
pub mod config;
mod consistency;
mod guard;
mod images;
mod progress;
mod records;
mod shards;
mod spelling;
mod table;
mod tensors;
#[cfg(test)]
mod tests;
mod text;

use std::sync::Arc;

use crate::config::{DataConfig, Source, SourceConfig};
use anyhow::{Context, Result};
use images::Images;
use roundpen_core::data::Dataset;
use tensors::{Tensors, Tokens};
use text::Text;

/// The datasets of a run.
pub struct Sets {
    /// The training set.
    pub train: Arc<dyn Dataset>,
    /// The validation sets, in the order of the run file.
    pub val: Vec<Arc<dyn Dataset>>,
    /// The test set.
    pub test: Option<Arc<dyn Dataset>>,
}

/// Opens every dataset, and checks the others against the training set. Any error is bad input.
pub fn open(config: &DataConfig) -> Result<Sets> {
    open_datasets(config, false)
}

/// As [`open`], but validation and test sets may lack their labels, which are then zeros.
pub fn open_to_predict(config: &DataConfig) -> Result<Sets> {
    open_datasets(config, true)
}

fn open_datasets(config: &DataConfig, to_predict: bool) -> Result<Sets> {
    let limit = cache::SizeLimit::from_environment()?;
    let sets = open_each(config, to_predict);
    // Evict last, when all of this run's entries are locked and cannot be removed.
    cache::trim(limit);
    sets
}

fn open_each(config: &DataConfig, to_predict: bool) -> Result<Sets> {
    let mut opener = Opener { workers: config.num_workers, ..Opener::default() };
    let train = config.train.as_ref().context("data.train is missing")?;
    let train = opener.open(train, false).context("data.train")?;
    let mut open_other = |key: String, source: &SourceConfig| {
        let checked = opener.open(source, to_predict).and_then(|dataset| {
            let dataset =
                if to_predict { consistency::with_zero_targets(dataset, &*train) } else { dataset };
            consistency::check(&*dataset, &*train).map(|()| dataset)
        });
        checked.context(key)
    };
    let mut val = Vec::new();
    for (index, source) in config.val.iter().enumerate() {
        let key =
            if config.val.len() > 1 { format!("data.val.{index}") } else { "data.val".into() };
        val.push(open_other(key, source)?);
    }
    let test =
        config.test.as_ref().map(|dataset| open_other("data.test".into(), dataset)).transpose()?;
    Ok(Sets { train, val, test })
}

/// Remembers the first dataset of each kind. Later ones inherit its columns, classes and settings.
#[derive(Default)]
struct Opener {
    workers: Option<usize>,
    table: Option<table::Schema>,
    images: Option<images::Inherited>,
    text: Option<text::Inherited>,
}

impl Opener {
    fn open(&mut self, source: &SourceConfig, to_predict: bool) -> Result<Arc<dyn Dataset>> {
        Ok(match source.source().context("it names no source")? {
            Source::File(path) => Arc::new(Tensors::open_named(path)?),
            Source::Tensors(paths) => Arc::new(Tensors::open_each(paths)?),
            Source::Tokens(tokens) => Arc::new(Tokens::open(tokens)?),
            Source::Table(table) => Arc::new(table::open(table, &mut self.table, to_predict)?),
            Source::Images(images) => {
                Arc::new(Images::open(images, &mut self.images, self.workers)?)
            }
            Source::Text(text) => Arc::new(Text::open(text, &mut self.text, to_predict)?),
        })
    }
}
