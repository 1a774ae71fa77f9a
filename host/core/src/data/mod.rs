//! What the loop needs of data: datasets with indexed samples, and streams of unknown length.

mod dataset;
mod source;

pub use dataset::{
    Batch, BatchObject, Dataset, Field, Outputs, RngKey, Score, Scorer, Staged, Statistic,
    Uploaded, Uploader,
};
pub use source::{BatchPlan, BatchStream, Contents, Loader, ResumableStream, Source, Sources};
