//! Batches, the datasets that give them, and the scores of their outputs.

use std::any::Any;
use std::sync::Arc;

use anyhow::Result;

use crate::array::{Array, DType, NamedArrays};

/// One rank's share of a batch. It may have no samples, and then it may have no tensors.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The tensors; dimension 0 of each is the batch dimension.
    pub tensors: NamedArrays,
    /// How many samples there are.
    pub rows: usize,
}

impl Batch {
    /// The tensor of that name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.tensors.iter().find(|(key, _)| key == name).map(|(_, array)| array)
    }
}

/// Copies a batch to the engine's device. The data thread calls it ahead of the step.
pub type Uploader = Arc<dyn Fn(&Batch) -> Result<Uploaded> + Send + Sync>;

/// What an [`Uploader`] made of a batch, which only its engine can read.
pub type Uploaded = Box<dyn Any + Send>;

/// A batch that only Python can read.
pub type BatchObject = Arc<dyn Any + Send + Sync>;

/// A batch on its way to the engine.
#[derive(Default)]
pub struct Staged {
    /// In host memory.
    pub batch: Batch,
    /// Its copy on the device, if one was made ahead.
    pub uploaded: Option<Uploaded>,
    /// The batch as a Python dataset made it. `batch` then has tensors only if the host reads them.
    pub object: Option<BatchObject>,
    /// Its length in time, if it is one split of a longer batch.
    pub time_steps: Option<usize>,
    /// If the batch has no samples: a dummy batch to run the model on, whose results are ignored.
    pub stand_in: Option<Box<Staged>>,
}

impl Staged {
    /// A batch without samples, with `other` as its dummy batch.
    pub fn standing_in(other: Self) -> Self {
        Self { stand_in: Some(Box::new(other)), ..Self::default() }
    }

    /// The same batch, for another pass.
    pub fn duplicate(&self) -> Self {
        let stand_in = self.stand_in.as_ref().map(|other| Box::new(other.duplicate()));
        let (batch, object) = (self.batch.clone(), self.object.clone());
        Self { batch, uploaded: None, object, time_steps: self.time_steps, stand_in }
    }
}

impl From<Batch> for Staged {
    fn from(batch: Batch) -> Self {
        Self { batch, ..Self::default() }
    }
}

/// One of the tensors that every batch of a dataset has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// The name under which the model takes it.
    pub name: String,
    /// Its elements' type.
    pub dtype: DType,
    /// The shape of one sample; `None` where the size differs between batches.
    pub row_shape: Vec<Option<usize>>,
}

/// What the random transforms of a sample derive from, together with its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RngKey {
    /// The run's seed.
    pub seed: u64,
    /// The epoch, from 0.
    pub epoch: u64,
}

/// A dataset whose samples can be read in any order. The loop owns shuffling, sharding and
/// prefetching.
pub trait Dataset: Send + Sync {
    /// The tensors of each batch.
    fn fields(&self) -> &[Field];

    /// How many samples there are.
    fn rows(&self) -> usize;

    /// Reads the samples at `indices`, which is never empty. The result depends on the arguments
    /// alone.
    fn fetch(&self, indices: &[usize], rng_key: RngKey) -> Result<Batch>;

    /// The name of each class, by number, where the labels were words or folders.
    fn class_names(&self) -> Option<&[String]> {
        None
    }
}

/// Computes a metric that is not a mean over batches, such as F1, over a whole evaluation set.
pub trait Scorer {
    /// Takes in this rank's share of a batch, with what the model returned for it.
    fn observe(&mut self, batch: &Batch, outputs: &dyn Outputs) -> Result<()>;

    /// Gives what was observed, for [`Scorer::score`] on every rank, and starts afresh.
    fn take(&mut self) -> Result<Vec<u8>>;

    /// Scores the whole dataset from what each rank took. Names carry no `val/` prefix.
    fn score(&self, parts: &[Vec<u8>]) -> Result<Vec<(String, Score)>>;
}

/// The model's outputs for one batch, which may lie on a GPU.
pub trait Outputs {
    /// The type and the shape of an output. An unknown name is an error that lists the known ones.
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)>;

    /// A copy of a whole output.
    fn copy(&self, name: &str) -> Result<Array>;

    /// One number for each sample of logits whose classes lie along `dimension`, given each sample's
    /// true class. Only those numbers leave the device. A sample with a NaN gives NaN.
    fn summarize(
        &self,
        name: &str,
        dimension: usize,
        statistic: Statistic,
        truths: &[usize],
    ) -> Result<Vec<f64>>;
}

/// What a metric needs to know of one sample's logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistic {
    /// The first class with the highest score, as `argmax` gives it.
    BestClass,
    /// How many classes come before the true one. Ties go to the lower class, so that top-1 is
    /// accuracy.
    RankOfTruth,
    /// The negative log-likelihood of the true class.
    Loss,
}

/// One result of a [`Scorer`].
#[derive(Clone, Debug, PartialEq)]
pub enum Score {
    /// A number, which hooks and schedulers can monitor.
    Scalar(f64),
    /// A table, which goes to the trackers.
    Table(crate::tracking::Table),
}
