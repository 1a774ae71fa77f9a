//! Where the loop gets each epoch's data.

use std::sync::Arc;

use anyhow::Result;

use super::{Batch, Dataset, Field, RngKey, Staged};

/// One rank's own batches, of a number that nobody knows beforehand.
pub type BatchStream = Box<dyn Iterator<Item = Result<Batch>>>;

/// What a set holds for one pass.
pub enum Contents {
    /// Numbered rows, the same on every rank.
    Rows(Arc<dyn Dataset>),
    /// This rank's batches. To resume, the loop reads and drops those that were used.
    Stream(BatchStream),
    /// Numbered rows, the same on every rank, which are not to be read on another thread.
    Loader(Box<dyn Loader>),
    /// This rank's batches, from where [`Source::restore`] has put them.
    Resumable(Box<dyn ResumableStream>),
}

/// The indices of each batch that a pass will ask for, in order. None is empty.
pub type BatchPlan = Box<dyn Iterator<Item = Vec<usize>> + Send + Sync>;

/// A dataset that does its own reading ahead.
pub trait Loader {
    /// How many rows there are.
    fn rows(&self) -> usize;

    /// Begins a pass.
    fn start(&mut self, plan: BatchPlan, rng_key: RngKey) -> Result<()>;

    /// The next batch of the plan.
    fn next(&mut self) -> Result<Staged>;
}

/// A stream that keeps its own position.
pub trait ResumableStream {
    /// The next batch, which has samples.
    fn next(&mut self) -> Result<Option<Staged>>;

    /// Once it has ended: a batch that can stand in while other ranks go on.
    fn stand_in(&mut self) -> Result<Staged>;
}

/// A set that is opened anew for each pass, and so can reload.
pub trait Source {
    /// Its contents for `epoch`, on `rank` of `ranks`.
    fn open(&mut self, epoch: u64, rank: usize, ranks: usize) -> Result<Contents>;

    /// The rows that a pass is expected to have; `None` for a stream.
    fn rows(&self) -> Option<usize>;

    /// The tensors of each batch, where they are known beforehand.
    fn fields(&self) -> Option<&[Field]> {
        None
    }

    /// The samples of a batch over all ranks, for an evaluation set that does not follow the run's.
    fn batch_size(&self) -> Option<usize> {
        None
    }

    /// This rank's state for a checkpoint: after the `used` batches of the current pass, or else
    /// between passes.
    fn save(&mut self, _used: Option<u64>) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Takes up a saved state, before the first pass.
    fn restore(&mut self, _state: &[u8]) -> Result<()> {
        Ok(())
    }
}

impl Source for Arc<dyn Dataset> {
    fn open(&mut self, _epoch: u64, _rank: usize, _ranks: usize) -> Result<Contents> {
        Ok(Contents::Rows(self.clone()))
    }

    fn rows(&self) -> Option<usize> {
        Some(Dataset::rows(self.as_ref()))
    }

    fn fields(&self) -> Option<&[Field]> {
        Some(Dataset::fields(self.as_ref()))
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
