//! What the loop needs of data: sets with numbered rows, and streams of unknown length.

mod pass;
mod prefetch;
mod source;

use anyhow::Result;
pub(crate) use pass::{Cut, Numbered, Pass, Position};
pub use source::{BatchStream, Contents, Source, Sources};

use crate::array::{Array, DType, NamedArrays};

/// One rank's share of a batch. It may have no rows, and then it may have no tensors.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The tensors; dimension 0 of each is the rows.
    pub tensors: NamedArrays,
    /// How many rows there are.
    pub rows: usize,
}

impl Batch {
    /// The tensor of that name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.tensors.iter().find(|(own, _)| own == name).map(|(_, array)| array)
    }
}

/// One of the tensors that every batch of a set has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// The name under which the model takes it.
    pub name: String,
    /// Its elements' type.
    pub dtype: DType,
    /// The shape of one row; `None` where the size differs between batches.
    pub row_shape: Vec<Option<usize>>,
}

/// What the random transforms of a row derive from, together with the row's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Draw {
    /// The run's seed.
    pub seed: u64,
    /// The epoch, from 0.
    pub epoch: u64,
}

/// A set whose rows can be read in any order. The loop owns shuffling, sharing and prefetching.
pub trait Dataset: Send + Sync {
    /// The tensors of each batch.
    fn fields(&self) -> &[Field];

    /// How many rows there are.
    fn rows(&self) -> usize;

    /// Reads the rows at `indices`, which is never empty. The result depends on the arguments alone.
    fn fetch(&self, indices: &[usize], draw: Draw) -> Result<Batch>;

    /// The name of each class, by number, where the labels were words or folders.
    fn class_names(&self) -> Option<&[String]> {
        None
    }
}

/// Computes a metric that is no mean of batches, such as F1, over a whole evaluation set.
pub trait Scorer {
    /// Takes in this rank's share of a batch. `output` reads one of the model's outputs by name.
    fn observe(&mut self, batch: &Batch, output: &dyn Fn(&str) -> Result<Array>) -> Result<()>;

    /// Gives what was observed, for [`Scorer::score`] on every rank, and starts afresh.
    fn take(&mut self) -> Result<Vec<u8>>;

    /// Scores the whole set from what each rank took. Names carry no `val/` prefix.
    fn score(&self, parts: &[Vec<u8>]) -> Result<Vec<(String, Score)>>;
}

/// One result of a [`Scorer`].
#[derive(Clone, Debug, PartialEq)]
pub enum Score {
    /// A number, which hooks and schedulers can monitor.
    Scalar(f64),
    /// A table, which goes to the trackers.
    Table(crate::tracking::Table),
}
