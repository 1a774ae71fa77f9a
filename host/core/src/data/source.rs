//! Where the loop gets each epoch's data.

use std::sync::Arc;

use anyhow::Result;

use super::{Batch, Dataset};

/// One rank's own batches, of a number that nobody knows beforehand.
pub type BatchStream = Box<dyn Iterator<Item = Result<Batch>>>;

/// What a set holds for one pass.
pub enum Contents {
    /// Numbered rows, the same on every rank.
    Rows(Arc<dyn Dataset>),
    /// This rank's batches. To resume, the loop reads and drops those that were used.
    Stream(BatchStream),
}

/// A set that is opened anew for each pass, and so can reload.
pub trait Source {
    /// Its contents for `epoch`, on `rank` of `ranks`.
    fn open(&mut self, epoch: u64, rank: usize, ranks: usize) -> Result<Contents>;

    /// The rows that a pass is expected to have; `None` for a stream.
    fn rows(&self) -> Option<usize>;
}

impl Source for Arc<dyn Dataset> {
    fn open(&mut self, _epoch: u64, _rank: usize, _ranks: usize) -> Result<Contents> {
        Ok(Contents::Rows(self.clone()))
    }

    fn rows(&self) -> Option<usize> {
        Some(Dataset::rows(self.as_ref()))
    }
}

/// The sets of a run.
#[derive(Default)]
pub struct Sources {
    /// The training set; evaluation needs none.
    pub train: Option<Box<dyn Source>>,
    /// The validation sets, each with a name, which may be empty.
    pub val: Vec<(String, Box<dyn Source>)>,
    /// The test set.
    pub test: Option<Box<dyn Source>>,
}
