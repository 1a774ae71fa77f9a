//! The training set, and how far the current epoch has come in it.

use anyhow::Result;
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Source;
use roundpen_core::engine::Listener;
use roundpen_core::profile::Profiler;
use roundpen_core::ranks::Ranks;

use crate::batches::{BatchIterator, EmptyBatchWarning, IndexedBatch, Position};
use crate::splits::Splits;

pub(crate) struct TrainingData {
    pub source: Option<Box<dyn Source>>,
    /// Whether the run saves checkpoints. If not, nothing needs the source's state.
    pub is_checkpointed: bool,
    /// Whether the current epoch has had its `epoch-start`.
    pub in_epoch: bool,
    /// After the last batch that is wholly used up.
    pub position: Position,
    pub splits: Splits,
    pub empty_batches: EmptyBatchWarning,
}

impl TrainingData {
    /// `None` for a stream, and where nothing is trained.
    pub fn samples(&self) -> Option<usize> {
        self.source.as_ref().and_then(|source| source.rows())
    }

    /// Collective: the next batch, or the next split with its number.
    pub fn next_batch(
        &mut self,
        batches: &mut BatchIterator,
        config: &TrainingConfig,
        model: Option<&dyn Listener>,
        ranks: &dyn Ranks,
        profiler: &Profiler,
    ) -> Result<Option<(IndexedBatch, Option<u64>)>> {
        if config.trainer.truncated_bptt_steps.is_none() {
            let batch = batches.next(ranks, profiler)?;
            self.position = batches.position;
            return Ok(batch.map(|batch| (batch, None)));
        }
        if !self.splits.has_more() {
            // A signal can call for a checkpoint after any split, and by then a stream has
            // forgotten its position before the batch.
            if self.is_checkpointed {
                self.splits.data_state = Some(self.save()?);
            }
            let Some(batch) = batches.next(ranks, profiler)? else { return Ok(None) };
            self.splits.fill(batch, config, model, ranks)?;
        }
        let (split, number) = self.splits.pop()?;
        if !self.splits.has_more() {
            (self.splits, self.position) = (Splits::default(), batches.position);
        }
        Ok(Some((split, Some(number))))
    }

    /// This rank's state of the training set.
    pub fn save(&mut self) -> Result<Vec<u8>> {
        if let Some(state) = &self.splits.data_state {
            return Ok(state.clone());
        }
        let used = match self.position {
            Position::StreamV1 { batches, .. } => batches,
            _ => 0,
        };
        let used = self.in_epoch.then_some(used);
        self.source.as_mut().map_or(Ok(Vec::new()), |source| source.save(used))
    }
}
