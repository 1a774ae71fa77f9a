//! Where the loop gets each epoch's data.

use std::sync::Arc;

use anyhow::Result;

use super::dataset::{Batch, Dataset, Field, RngKey, Staged};

/// One rank's batches, whose number is not known beforehand.
pub type BatchStream = Box<dyn Iterator<Item = Result<Batch>>>;

/// What a dataset holds for one pass.
pub enum Contents {
    /// Indexed samples, the same on every rank.
    Rows(Arc<dyn Dataset>),
    /// This rank's batches. To resume, the loop reads and drops those that were used.
    Stream(BatchStream),
    /// Indexed samples, the same on every rank, which are not to be read on another thread.
    Loader(Box<dyn Loader>),
    /// This rank's batches, from where [`Source::restore`] has put them.
    Resumable(Box<dyn ResumableStream>),
}

/// The indices of each batch that a pass will ask for, in order. No batch is empty.
pub type BatchPlan = Box<dyn Iterator<Item = Vec<usize>> + Send + Sync>;

/// A dataset that does its own prefetching.
pub trait Loader {
    /// How many samples there are.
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

    /// A dummy batch to run once this stream has ended, while other ranks still have samples.
    fn stand_in(&mut self) -> Result<Staged>;
}

/// A dataset that is opened anew for each pass, and so can reload.
pub trait Source {
    /// Its contents for `epoch`, on `rank` of `ranks`.
    fn open(&mut self, epoch: u64, rank: usize, ranks: usize) -> Result<Contents>;

    /// The samples that a pass is expected to have; `None` for a stream.
    fn rows(&self) -> Option<usize>;

    /// The tensors of each batch, where they are known beforehand.
    fn fields(&self) -> Option<&[Field]> {
        None
    }

    /// The batch size over all ranks, for an evaluation set that has its own.
    fn batch_size(&self) -> Option<usize> {
        None
    }

    /// This rank's state for a checkpoint: after the `used` batches of the current pass, or else
    /// between passes.
    fn save(&mut self, _used: Option<u64>) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Loads a saved state, before the first pass.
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

/// The datasets of a run.
#[derive(Default)]
pub struct Sources {
    /// The training set; evaluation needs none.
    pub train: Option<Box<dyn Source>>,
    /// The validation sets, each with a name, which may be empty.
    pub val: Vec<(String, Box<dyn Source>)>,
    /// The test set.
    pub test: Option<Box<dyn Source>>,
}
