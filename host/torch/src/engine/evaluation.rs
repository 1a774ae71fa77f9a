//! The engine in evaluation mode.

use anyhow::Result;
use roundpen_core::data::{Outputs, Staged};
use roundpen_core::engine::{Evaluation, Listener, Tensors};
use roundpen_core::metrics::Sums;
use tch::Tensor;

use super::ema::Ema;
use super::hidden_state::HiddenState;
use super::inspection::View;
use super::runner::Runner;
use super::tally::Tally;
use super::weights::{Backup, Weights};
use crate::errors::attempt;
use crate::group::Group;
use crate::pass::Mode;

pub struct TorchEvaluation<'a> {
    runner: &'a mut Runner,
    weights: &'a mut Weights,
    ema: Option<&'a Ema>,
    tally: Tally,
    /// These three are put back when the evaluation ends.
    training_buffers: Backup,
    training_weights: Vec<Tensor>,
    training_state: Option<HiddenState>,
}

impl<'a> TorchEvaluation<'a> {
    /// Collective.
    pub fn begin(
        runner: &'a mut Runner,
        weights: &'a mut Weights,
        ema: Option<&'a Ema>,
        group: Option<&Group>,
    ) -> Result<Self> {
        let mut training_buffers = Backup::default();
        training_buffers.save(weights)?;
        let training_weights = ema.map_or(Ok(Vec::new()), |ema| ema.swap_in(weights))?;
        weights.broadcast_buffers(group)?;
        let training_state = runner.hidden_state.as_mut().map(std::mem::take);
        Ok(Self {
            tally: Tally::new(runner.device)?,
            runner,
            weights,
            ema,
            training_buffers,
            training_weights,
            training_state,
        })
    }

    fn view(&self) -> View<'_> {
        View { runner: self.runner, weights: self.weights, gradients: None }
    }
}

impl Evaluation for TorchEvaluation<'_> {
    fn run(&mut self, data: Staged, seed: u64) -> Result<()> {
        let runner = &mut *self.runner;
        attempt(|| match runner.run(data, Mode::Evaluation, seed)? {
            Some(weight) if !runner.ran_stand_in => {
                self.tally.add(&runner.scalars(|_| false)?, weight.read()?)
            }
            _ => Ok(()),
        })?;
        runner.end_pass()
    }

    fn carry_state(&mut self, continues: bool) -> Result<()> {
        self.runner.carry_state(continues, Mode::Evaluation)
    }

    fn listener(&self) -> Option<&dyn Listener> {
        Some(self.runner.model.foreign()?)
    }

    fn tensors(&self) -> Box<dyn Tensors + '_> {
        Box::new(self.view())
    }

    fn outputs(&self) -> Box<dyn Outputs + '_> {
        Box::new(self.view())
    }

    fn take_sums(&mut self) -> Result<Sums> {
        attempt(|| self.tally.take_sums())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let Self { runner, weights, ema, .. } = *self;
        runner.hidden_state = self.training_state;
        attempt(|| {
            ema.map_or(Ok(()), |ema| ema.swap_out(weights, &self.training_weights))?;
            self.training_buffers.restore(weights)
        })
    }
}
