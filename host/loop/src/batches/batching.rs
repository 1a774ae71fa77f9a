//! How a dataset is cut into batches.

use roundpen_core::config::Amount;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Batching {
    pub batch_size: usize,
    pub shuffle: bool,
    pub drop_last: bool,
    pub limit: Amount,
    /// Whether a rank without samples runs the model on a stand-in batch, which counts for nothing.
    pub stand_ins: bool,
}

impl Batching {
    /// The batches of a whole pass over that many rows.
    pub fn batches(&self, rows: usize) -> u64 {
        let all =
            if self.drop_last { rows / self.batch_size } else { rows.div_ceil(self.batch_size) };
        self.limit.of(all as u64).min(all as u64)
    }
}
