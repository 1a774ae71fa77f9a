//! The engine in evaluation mode.

use anyhow::Result;
use roundpen_core::data::{Outputs, Staged};
use roundpen_core::engine::{Engine, Evaluation, Listener, Tensors};
use roundpen_core::metrics::Sums;
use tch::Tensor;

use super::TorchEngine;
use super::hidden_state::HiddenState;
use super::tally::Tally;
use super::weights::Backup;
use crate::errors::attempt;
use crate::model::Mode;

pub struct TorchEvaluation<'a> {
    engine: &'a mut TorchEngine,
    tally: Tally,
    /// These three are put back when the evaluation ends.
    training_buffers: Backup,
    training_weights: Vec<Tensor>,
    training_state: Option<HiddenState>,
}

impl<'a> TorchEvaluation<'a> {
    /// Collective.
    pub fn begin(engine: &'a mut TorchEngine) -> Result<Self> {
        let TorchEngine { runner, weights, group, ema, .. } = &mut *engine;
        let mut training_buffers = Backup::default();
        training_buffers.save(weights)?;
        let training_weights = ema.as_ref().map_or(Ok(Vec::new()), |ema| ema.swap_in(weights))?;
        weights.broadcast_buffers(group.as_deref())?;
        let training_state = runner.hidden_state.as_mut().map(std::mem::take);
        Ok(Self {
            tally: Tally::new(runner.device)?,
            engine,
            training_buffers,
            training_weights,
            training_state,
        })
    }
}

impl Evaluation for TorchEvaluation<'_> {
    fn run(&mut self, data: Staged, seed: u64) -> Result<()> {
        let runner = &mut self.engine.runner;
        attempt(|| match runner.run(data, Mode::Evaluation, seed)? {
            Some(weight) if !runner.ran_stand_in => {
                self.tally.add(&runner.scalars(|_| false)?, weight.read()?)
            }
            _ => Ok(()),
        })?;
        runner.end_pass()
    }

    fn carry_state(&mut self, continues: bool) -> Result<()> {
        self.engine.runner.carry_state(continues, Mode::Evaluation)
    }

    fn listener(&self) -> Option<&dyn Listener> {
        self.engine.listener()
    }

    fn tensors(&self) -> Box<dyn Tensors + '_> {
        Box::new(self.engine.view())
    }

    fn outputs(&self) -> Box<dyn Outputs + '_> {
        Box::new(self.engine.view())
    }

    fn take_sums(&mut self) -> Result<Sums> {
        attempt(|| self.tally.take_sums())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let TorchEngine { runner, weights, ema, .. } = self.engine;
        runner.hidden_state = self.training_state;
        attempt(|| {
            ema.as_ref().map_or(Ok(()), |ema| ema.swap_out(weights, &self.training_weights))?;
            self.training_buffers.restore(weights)
        })
    }
}
