//! The engine's part of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use roundpen_core::array::{Array, DType};
use roundpen_core::engine::{Engine, EngineState, Selection};
use roundpen_core::metrics::Metrics;
use roundpen_core::ranks::Ranks;
use roundpen_core::storage::Bytes;
use roundpen_core::weights::TensorSource;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::TorchEngine;
use super::accumulator::Accumulator;
use super::ema::Ema;
use super::fsdp::WithShards;
use super::optimizer::OptimizerState;
use super::scaler::Scaler;
use super::weights::{Amended, read_local};
use crate::arrays::{download, dtype_of, shape_of};
use crate::weight::Role;

/// [`EngineState::extra`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Extra {
    /// Of the file that holds the tensors which a checkpoint leaves out.
    model_file_sha256: Option<String>,
    /// For each optimizer, under `16-mixed`.
    loss_scalers: Vec<Scaler>,
    /// Of a model in Python: each rank's state beyond the weights.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    model_states: Vec<Bytes>,
    /// Of any other model: each rank's hidden state.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    hidden_states: Vec<Bytes>,
    /// The named values, for evaluating the checkpoint as the run did.
    #[serde(skip_serializing_if = "Metrics::is_empty")]
    values: Metrics,
    /// Of each optimizer in Python: all but its tensors.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    optimizer_states: Vec<Bytes>,
}

impl TorchEngine {
    /// Some of this rank's weights, with the averages of `ema` in their place.
    pub(super) fn select<'a>(
        &'a self,
        selection: Selection,
        ema: Option<&'a Ema>,
    ) -> Box<dyn TensorSource + 'a> {
        let (weights, is_final) = (&self.weights, selection == Selection::Final);
        let mut selected = match selection {
            Selection::Checkpoint => weights.for_checkpoint(),
            Selection::Replaced => weights.replaced(),
            Selection::Final => weights.state_dict(self.saves_trained_only),
        };
        if let Some(ema) = ema {
            selected = ema.applied_to(selected, weights, is_final);
        }
        match self.runner.model.foreign().filter(|_| is_final) {
            Some(model) => Box::new(Amended(selected, model.reshaped_buffers())),
            None => Box::new(selected),
        }
    }

    /// Collective: each rank's `local` state, if there is any.
    fn of_each_rank(&self, local: Option<Result<Vec<u8>>>) -> Result<Vec<Bytes>> {
        let Some(local) = local.transpose()? else { return Ok(Vec::new()) };
        let all = self.group.as_ref().map(|group| group.all_gather(&local)).transpose()?;
        Ok(all.unwrap_or_else(|| vec![local]).into_iter().map(Bytes).collect())
    }

    pub(super) fn gather_state(&self) -> Result<EngineState<'_>> {
        let runner = &self.runner;
        let mut extra = Extra {
            model_file_sha256: self.weights.file_hash.clone(),
            loss_scalers: self.accumulators.iter().filter_map(|each| each.scaler.clone()).collect(),
            model_states: self.of_each_rank(runner.model.foreign().map(|model| model.save()))?,
            hidden_states: self
                .of_each_rank(runner.hidden_state.as_ref().map(|state| state.save()))?,
            values: runner.values.clone(),
            optimizer_states: Vec::new(),
        };
        let optimizers = || self.accumulators.iter().map(|accumulator| &accumulator.optimizer);
        let mut state =
            JoinedState(OptimizerState::of(optimizers(), self.group.as_deref()), BTreeMap::new());
        let writes = self.rank() == 0 || self.weights.are_sharded();
        for foreign in optimizers().filter_map(|each| each.foreign.as_ref()).filter(|_| writes) {
            let (tensors, rest) = foreign.optimizer.save()?;
            state.1.extend(tensors.0);
            extra.optimizer_states.push(Bytes(rest));
        }
        let has_average = self.ema.as_ref().map_or(Ok(false), Ema::has_begun)?;
        Ok(EngineState {
            weights: self.weights(Selection::Checkpoint),
            averaged: self.averaged_weights(Selection::Checkpoint).filter(|_| has_average),
            optimizer: Some(Box::new(WithShards(state, &self.weights))),
            extra: serde_json::to_value(extra)?,
        })
    }

    pub(super) fn restore_state(&mut self, state: EngineState<'_>) -> Result<()> {
        let EngineState { weights, averaged, optimizer, extra } = state;
        let extra: Extra = serde_json::from_value::<Option<_>>(extra)?.unwrap_or_default();
        let has_its_file = self.check_model_file(extra.model_file_sha256.as_deref())?;
        self.weights.restore(&*weights, has_its_file)?;
        if let Some(ema) = &mut self.ema {
            ema.restore(averaged.as_deref(), &self.weights)?;
        }
        let (rank, ranks) = (self.rank(), self.group.as_ref().map_or(1, |group| group.count()));
        // A rank that is new takes the main rank's state.
        let saved = extra.model_states.get(rank).or(extra.model_states.first());
        if let (Some(model), Some(Bytes(state))) = (self.runner.model.foreign(), saved) {
            model.restore(state)?;
        }
        // A hidden state belongs to the samples that its rank had.
        if let Some(state) = &mut self.runner.hidden_state
            && extra.hidden_states.len() == ranks
        {
            state.restore(&extra.hidden_states[rank].0, self.runner.device)?;
        }
        let mut values = self.runner.values.clone();
        values
            .iter_mut()
            .for_each(|(name, value)| *value = *extra.values.get(name).unwrap_or(value));
        self.runner.set_values(&values)?;
        let scalers = self.accumulators.iter_mut().filter_map(|each| each.scaler.as_mut());
        scalers.zip(extra.loss_scalers).for_each(|(scaler, saved)| *scaler = saved);
        optimizer.map_or(Ok(()), |saved| self.restore_optimizers(&*saved, &extra.optimizer_states))
    }

    /// Says whether a checkpoint has left tensors to the model's file, which must then be the same.
    fn check_model_file(&self, saved_hash: Option<&str>) -> Result<bool> {
        let Some(old) = saved_hash else { return Ok(false) };
        let Some(new) = self.model_file_hash()? else { return Ok(false) };
        ensure!(
            old == new || self.runner.model.foreign().is_none(),
            "the checkpoint leaves out the frozen weights (model.save_trained_only), and this \
             model has others; make it as the run did"
        );
        ensure!(
            old == new,
            "the checkpoint leaves its frozen tensors to a model file with SHA-256 {old}, \
             but model.file has {new}; use the file that the run started with"
        );
        Ok(true)
    }

    fn restore_optimizers(&mut self, saved: &dyn TensorSource, rest: &[Bytes]) -> Result<()> {
        let (mut unused, weights) = (BTreeSet::from_iter(saved.names()), &self.weights);
        let mut take = |name: String| {
            unused.remove(&name).then(|| read_local(saved, &name, weights)).transpose()
        };
        for (n, Accumulator { optimizer, .. }) in self.accumulators.iter_mut().enumerate() {
            match (&optimizer.foreign, rest.get(n)) {
                (Some(foreign), Some(Bytes(rest))) => foreign.restore(&mut take, rest)?,
                _ => optimizer.restore(&mut take)?,
            }
        }
        // A parameter that has been frozen since needs its state no more.
        let owner = |name: &str| weights.find(name.rsplit_once('.')?.0);
        let is_frozen = |name: &str| owner(name).is_some_and(|weight| weight.role == Role::Frozen);
        if let Some(name) = unused.iter().find(|name| !is_frozen(name)) {
            bail!("the checkpoint's optimizer state has {name}, which this run cannot use");
        }
        Ok(())
    }
}

/// The state of the fused optimizers, and the tensors of those in Python.
struct JoinedState<'a>(OptimizerState<'a>, BTreeMap<String, Tensor>);

impl TensorSource for JoinedState<'_> {
    fn names(&self) -> Vec<String> {
        self.0.names().into_iter().chain(self.1.keys().cloned()).collect()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        match self.1.get(name) {
            Some(tensor) => Ok((dtype_of(tensor.f_kind()?)?, shape_of(tensor))),
            None => self.0.describe(name),
        }
    }

    fn read(&self, name: &str) -> Result<Array> {
        self.1.get(name).map_or_else(|| self.0.read(name), download)
    }
}
