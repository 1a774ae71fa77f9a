//! The hidden state that goes from one pass of a model to its next.

use anyhow::{Context, Result};
use roundpen_core::weights::{self, InMemory};
use tch::Device;

use crate::arrays::{download, shape_of, to_device};
use crate::model::Model;
use crate::pass::NamedTensors;

#[derive(Default)]
pub struct HiddenState {
    /// For each pass over the current batch.
    incoming: NamedTensors,
    /// For the next batch.
    outgoing: NamedTensors,
}

impl HiddenState {
    /// Before a batch: goes on from the last one, or starts anew.
    pub fn carry(&mut self, continues: bool) {
        if !continues {
            self.outgoing = NamedTensors::default();
        }
        self.incoming = self.outgoing.share();
    }

    /// The state to add to a batch. One that was left by another number of rows does not fit it.
    pub fn inputs(
        &mut self,
        model: &dyn Model,
        rows: usize,
        device: Device,
    ) -> Result<NamedTensors> {
        let initial = model.initial_state(rows, device)?;
        let shapes = |state: &NamedTensors| {
            let mut shapes: Vec<_> =
                state.iter().map(|(n, t)| (n.to_owned(), shape_of(t))).collect();
            shapes.sort();
            shapes
        };
        if shapes(&initial) != shapes(&self.incoming) {
            self.incoming = initial;
        }
        Ok(self.incoming.share())
    }

    /// Keeps the outputs that have the state's names, without their graph.
    pub fn take_from(&mut self, outputs: &NamedTensors) -> Result<()> {
        let next = |(name, old): (&str, &tch::Tensor)| {
            let new = outputs.get(name).context("the model did not return its hidden state")?;
            let (old, found) = (old.size(), new.size());
            anyhow::ensure!(
                old == found,
                "the model took the hidden state \"{name}\" with shape {old:?}, and returned it with \
                 {found:?}; return it in the same shape"
            );
            Ok((name.to_owned(), new.f_detach()?))
        };
        self.outgoing = self.incoming.iter().map(next).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.outgoing.0.is_empty()
    }

    pub fn save(&self) -> Result<Vec<u8>> {
        let arrays =
            self.outgoing.iter().map(|(name, tensor)| Ok((name.into(), download(tensor)?)));
        let mut bytes = Vec::new();
        weights::write(&arrays.collect::<Result<InMemory>>()?, &mut bytes).map(|()| bytes)
    }

    pub fn restore(&mut self, state: &[u8], device: Device) -> Result<()> {
        let tensors =
            weights::read(state)?.into_iter().map(|(n, a)| Ok((n, to_device(a, device)?)));
        self.outgoing = tensors.collect::<Result<_>>()?;
        Ok(())
    }
}
