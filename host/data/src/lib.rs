//! Reads data files as datasets of indexed samples.
//!
//! Every dataset is read from mapped files: the user's own where they can be used as they are, and
//! otherwise a decoded copy in the cache. Order, ranks and prefetching belong to the loop.
//!
//! Start at [`open`] and [`open_with`], which give the [`Sets`] of a run.

mod batch;
mod bytes;
mod cache;
pub mod config;
mod consistency;
mod fingerprint;
mod guard;
mod images;
mod notes;
mod options;
mod padded;
mod progress;
mod records;
mod schema;
mod shards;
mod spelling;
mod table;
mod tensors;
#[cfg(test)]
mod tests;
mod text;

use std::sync::Arc;

use anyhow::{Context, Result};
use images::Images;
pub use notes::Note;
use options::ReadOptions;
pub use options::{Guessing, Targets};
use padded::Padded;
use roundpen_core::data::Dataset;
pub use schema::Schema;
use tensors::{Tensors, Tokens};
use text::Text;

use crate::config::{DataConfig, Source, SourceConfig};

/// The datasets of a run.
pub struct Sets {
    /// The training set. It has no samples if only a saved schema was given.
    pub train: Arc<dyn Dataset>,
    /// The validation sets, in the order of the run file.
    pub val: Vec<Arc<dyn Dataset>>,
    /// The test set.
    pub test: Option<Arc<dyn Dataset>>,
    /// What was inferred from the training set. Saved with the run, it lets other datasets be opened
    /// in the same way later.
    pub schema: Schema,
    /// What was guessed or left out. It has been logged.
    pub notes: Vec<Note>,
}

/// How datasets are opened.
#[derive(Default)]
pub struct Options {
    /// What the run saved earlier. With it nothing is guessed anew, and `data.train` may be absent.
    pub schema: Option<Schema>,
    /// How to guess without a schema.
    pub guessing: Guessing,
    /// What validation and test sets give as labels.
    pub targets: Targets,
}

/// Opens every dataset, and checks the others against the training set. Any error is bad input.
pub fn open(config: &DataConfig) -> Result<Sets> {
    open_with(config, Options::default())
}

/// As [`open`], for a run that resumes, evaluates or predicts.
pub fn open_with(config: &DataConfig, options: Options) -> Result<Sets> {
    let limit = cache::SizeLimit::from_environment()?;
    let sets = open_each(config, options);
    // Evict last, when all of this run's entries are locked and cannot be removed.
    cache::trim(limit);
    sets
}

fn open_each(config: &DataConfig, Options { schema, guessing, targets }: Options) -> Result<Sets> {
    let (is_saved, schema) = (schema.is_some(), schema.unwrap_or_default());
    let mut opener = Opener { workers: config.num_workers, schema, notes: Vec::new() };
    let train = match &config.train {
        None if is_saved => Arc::new(opener.schema.empty_training_set()),
        source => {
            let source = source.as_ref().context("data.train is missing; add it, with a file")?;
            opener.schema.update_from(source);
            let reading = ReadOptions { to_predict: false, guessing };
            let train = opener.open("data.train", source, reading).context("data.train")?;
            opener.schema.record_training_set(&*train);
            train
        }
    };
    let reading = ReadOptions { to_predict: targets != Targets::Required, guessing };
    let mut open_other = |key: String, source: &SourceConfig| {
        let opened = opener.open(&key, source, reading);
        opened.and_then(|dataset| consistency::conform(dataset, &*train, targets)).context(key)
    };
    let mut val = Vec::new();
    for (index, source) in config.val.iter().enumerate() {
        let key =
            if config.val.len() > 1 { format!("data.val.{index}") } else { "data.val".into() };
        val.push(open_other(key, source)?);
    }
    let test =
        config.test.as_ref().map(|dataset| open_other("data.test".into(), dataset)).transpose()?;
    Ok(Sets { train, val, test, schema: opener.schema, notes: opener.notes })
}

/// Remembers the first dataset of each kind. Later ones inherit its columns, classes and settings.
struct Opener {
    workers: Option<usize>,
    schema: Schema,
    notes: Vec<Note>,
}

impl Opener {
    /// Opens the dataset of `key`, and logs its notes, even if it is refused.
    fn open(
        &mut self,
        key: &str,
        source: &SourceConfig,
        reading: ReadOptions,
    ) -> Result<Arc<dyn Dataset>> {
        let (dataset, notes) = notes::collect(|| self.read(source, reading));
        for note in notes.iter().map(|note| note.about(key)) {
            self.notes.push(note.clone());
            note.emit();
        }
        dataset
    }

    fn read(&mut self, source: &SourceConfig, reading: ReadOptions) -> Result<Arc<dyn Dataset>> {
        let first = &mut self.schema;
        Ok(match source.source().context("it names no source")? {
            Source::File(path) => Arc::new(Tensors::open_named(path)?),
            Source::Tensors(paths) => Arc::new(Tensors::open_each(paths)?),
            Source::Tokens(tokens) => Arc::new(Tokens::open(tokens)?),
            Source::Table(table) => table::open(table, &mut first.table, reading)?,
            Source::Images(images) => {
                Arc::new(Images::open(images, &mut first.images, self.workers, reading.guessing)?)
            }
            Source::Text(text) => Arc::new(Text::open(text, &mut first.text, reading)?),
            Source::Records(records) => {
                Arc::new(Padded::open(records, &mut first.records, reading.to_predict)?)
            }
        })
    }
}
