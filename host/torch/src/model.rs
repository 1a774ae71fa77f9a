//! What the engine needs of a model.

use std::collections::BTreeMap;

use anyhow::Result;
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Batch;
use tch::Device;

use crate::foreign::ForeignModel;
use crate::pass::{Mode, NamedTensors};
use crate::weight::Weight;

/// A model that the engine can train. Two methods suffice for one that is built on a `VarStore`:
///
/// ```no_run
/// use roundpen_torch::{Mode, Model, NamedTensors, Weight};
/// use tch::nn::{Linear, Module, VarStore};
///
/// struct Classifier {
///     store: VarStore,
///     layer: Linear,
/// }
///
/// impl Model for Classifier {
///     fn weights(&self) -> Vec<Weight> {
///         Weight::all_in(&self.store)
///     }
///
///     fn forward(&mut self, batch: &NamedTensors, _: Mode) -> anyhow::Result<NamedTensors> {
///         let logits = self.layer.forward(batch.get("x")?);
///         let loss = logits.cross_entropy_for_logits(batch.get("y")?);
///         Ok([("loss", loss), ("logits", logits)].into())
///     }
/// }
/// ```
pub trait Model {
    /// Every parameter and buffer, once each, in the same order on every rank; best in the order
    /// in which the forward pass uses them. The tensors are the model's own, not copies: the engine
    /// changes them in place and decides which require gradients, so the model must never replace
    /// them.
    fn weights(&self) -> Vec<Weight>;

    /// Computes the outputs for a batch of one row or more: `loss`, a mean; optionally `weight`,
    /// what that mean is over (by default the rows); other scalars, which become metrics; and larger
    /// tensors. The engine has already set the seed, the gradient mode and autocast.
    fn forward(&mut self, batch: &NamedTensors, mode: Mode) -> Result<NamedTensors>;

    /// Moves to `device`, before the first forward pass. The engine reads [`Model::weights`] after.
    fn move_to(&mut self, device: Device) -> Result<()> {
        for Weight { mut tensor, .. } in self.weights() {
            if tensor.device() != device {
                let moved = tensor.f_detach()?.f_to_device(device)?;
                tensor.f_set_data(&moved)?;
            }
        }
        Ok(())
    }

    /// What must be equal between ranks and on resume, besides the weights' names, shapes and
    /// types, such as a hash of the graph.
    fn identity(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    /// The SHA-256 of the file that [`Model::weights`] came from, if the next run can load them from
    /// it again. Checkpoints then record it and leave out the tensors that never change. It is asked
    /// for once at most, and only if there are such tensors.
    fn file_hash(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// The names of the outputs in training mode, if they are known before a forward pass, so that
    /// a misspelt loss is found before training.
    fn output_names(&self) -> Option<Vec<String>> {
        None
    }

    /// The hidden state with which `rows` sequences begin, under `trainer.truncated_bptt_steps` or
    /// `trainer.carry_state`. It is added to the batch, and the outputs of the same names take its
    /// place for the next one.
    fn initial_state(&self, _rows: usize, _device: Device) -> Result<NamedTensors> {
        Ok(NamedTensors::default())
    }

    /// Checks a batch's values while they are in host memory, where reading them waits for no GPU.
    #[doc(hidden)]
    fn check_batch(&self, _batch: &Batch, _mode: Mode) -> Result<()> {
        Ok(())
    }

    /// Checks, before training, that the model can take each rank's share of every batch.
    #[doc(hidden)]
    fn check_shares(&mut self, _: &TrainingConfig, _samples: usize, _ranks: usize) -> Result<()> {
        Ok(())
    }

    /// Whether `forward` itself refuses batch norm over one value, so that the engine need not read
    /// the buffers to find out.
    #[doc(hidden)]
    fn checks_batch_norm(&self) -> bool {
        false
    }

    /// This model as a Python model, if it is one.
    #[doc(hidden)]
    fn foreign(&self) -> Option<&dyn ForeignModel> {
        None
    }
}
