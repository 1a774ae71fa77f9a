//! An optimizer's parameters and their state, which can be saved and divided between ranks.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use roundpen_core::array::{Array, DType};
use roundpen_core::ranks::Ranks;
use roundpen_core::weights::{Shard, TensorSource};
use tch::{Kind, Tensor};

use super::foreign::Foreign;
use super::partition::Partition;
use super::plan::PlannedGroup;
use crate::algorithms::interface::{Algorithm, Slot, Update};
use crate::arrays::{download, dtype_of, shape_of, to_tensor};
use crate::bridge::ops;
use crate::errors::readable;
use crate::group::Group;
use crate::weight::Weight;

/// A parameter with its optimizer's state.
pub struct Parameter {
    pub name: String,
    pub tensor: Tensor,
    /// Under FSDP, `tensor` is this shard, whose gradient comes reduced.
    pub shard: Option<Shard>,
    kind: Kind,
    pub group: usize,
    /// Adam's count of updates.
    step: Tensor,
    /// As in torch, there is none before the first gradient. When divided, it is this rank's part.
    state: Vec<Tensor>,
    partition: Option<Partition>,
}

pub struct Optimizer {
    pub kind: String,
    pub groups: Vec<PlannedGroup>,
    /// In the model's order.
    pub parameters: Vec<Parameter>,
    /// An optimizer in Python, which makes the updates in place of the groups' algorithms.
    pub foreign: Option<Foreign>,
    /// This rank, once the state is divided.
    part: Option<usize>,
    /// The parameters that got state in the latest update, each with how much it had before.
    new_state: Vec<(usize, usize)>,
}

impl Optimizer {
    pub fn new(kind: &str, groups: Vec<PlannedGroup>, weights: &[Weight]) -> Result<Self> {
        let mut parameters = Vec::new();
        for (i, Weight { name, tensor, shard, .. }) in weights.iter().enumerate() {
            if let Some(group) = groups.iter().position(|group| group.members.contains(&i)) {
                parameters.push(Parameter {
                    name: name.clone(),
                    tensor: tensor.shallow_clone(),
                    shard: *shard,
                    kind: tensor.f_kind()?,
                    group,
                    step: Tensor::f_scalar_tensor(0, (Kind::Float, tensor.device()))?,
                    state: Vec::new(),
                    partition: None,
                });
            }
        }
        let kind = kind.into();
        Ok(Self { kind, groups, parameters, foreign: None, part: None, new_state: Vec::new() })
    }

    /// Keeps only the part of the state that belongs to `rank`.
    pub fn divide(&mut self, rank: usize, ranks: usize) -> Result<()> {
        let sizes: Vec<_> = self.parameters.iter().map(|p| p.tensor.numel()).collect();
        for (parameter, partition) in self.parameters.iter_mut().zip(Partition::of(&sizes, ranks)) {
            parameter.partition = Some(partition);
            parameter.keep_part(rank)?;
        }
        self.part = Some(rank);
        Ok(())
    }

    /// Applies each parameter's gradient, if it has one, over `divisor`; unless `found_inf` is 1.
    pub fn update(
        &mut self,
        gradients: &[Option<Tensor>],
        divisor: Option<&Tensor>,
        found_inf: &Tensor,
    ) -> Result<()> {
        let mut due = Vec::with_capacity(gradients.len());
        for (i, gradient) in gradients.iter().enumerate() {
            let Some(gradient) = gradient else { continue };
            let parameter = &mut self.parameters[i];
            let part = |tensor: &Tensor| match (&parameter.partition, self.part) {
                (Some(partition), Some(rank)) => partition.part(tensor, rank),
                _ => Ok(tensor.shallow_clone()),
            };
            let (values, gradient) = (part(&parameter.tensor)?, part(gradient)?);
            let group = &self.groups[parameter.group];
            let needed = group.algorithm()?.state_count(group.rates);
            let first = parameter.state.is_empty() && needed > 0;
            if parameter.state.len() < needed {
                self.new_state.push((i, parameter.state.len()));
            }
            while parameter.state.len() < needed {
                parameter.state.push(values.f_zeros_like()?);
            }
            due.push((i, values, gradient, needed, first));
        }

        let mut updates: Vec<(usize, Kind, Update)> = Vec::new();
        for (i, parameter, gradient, needed, is_first) in &due {
            let &Parameter { group, kind, ref step, ref state, .. } = &self.parameters[*i];
            let fits = |update: &(usize, Kind, Update)| {
                (update.0, update.1, update.2.is_first) == (group, kind, *is_first)
            };
            let n = updates.iter().position(fits).unwrap_or_else(|| {
                let (slots, rates, is_first) = (Vec::new(), self.groups[group].rates, *is_first);
                updates.push((group, kind, Update { slots, rates, is_first, divisor, found_inf }));
                updates.len() - 1
            });
            updates[n].2.slots.push(Slot { parameter, gradient, step, state: &state[..*needed] });
        }
        updates
            .iter()
            .try_for_each(|(group, _, update)| self.groups[*group].algorithm()?.update(update))
    }

    /// Leaves each parameter with its gradient over `divisor`, or with none, and has Python step.
    pub fn update_in_python(
        &self,
        gradients: &mut [Option<Tensor>],
        divisor: Option<&Tensor>,
    ) -> Result<()> {
        let Foreign { optimizer, values } = self.foreign.as_ref().context("it is not in Python")?;
        for (parameter, gradient) in self.parameters.iter().zip(gradients) {
            match (gradient, divisor) {
                (Some(gradient), Some(divisor)) => drop(gradient.f_div_(divisor)?),
                (Some(_), None) => {}
                (None, _) => ops::clear_gradient(&parameter.tensor)?,
            }
        }
        optimizer.step(values)
    }

    /// The name of a group whose algorithm cannot work on parts of its parameters.
    pub fn indivisible_group(&self) -> Option<&str> {
        let is_whole = |group: &&PlannedGroup| group.algorithm().is_ok_and(|a| a.needs_matrices());
        self.groups.iter().find(is_whole).map(|group| group.name.as_str())
    }

    /// Drops the state that the latest update made, unless the device did apply that update.
    pub fn confirm_update(&mut self, was_applied: bool) {
        for (i, earlier) in self.new_state.drain(..).filter(|_| !was_applied) {
            self.parameters[i].state.truncate(earlier);
        }
    }

    /// Collective: after a divided update, gives every rank the parts that the others updated.
    pub fn all_gather_parameters(&self, group: &Group) -> Result<()> {
        for rank in (0..group.count()).filter(|_| self.part.is_some()) {
            let mut parts = Vec::new();
            for Parameter { tensor, partition, .. } in &self.parameters {
                if let Some(partition) =
                    partition.as_ref().filter(|partition| partition.has_part(rank))
                {
                    parts.push(partition.part(tensor, rank)?);
                }
            }
            group.broadcast_tensors(&parts, rank)?;
        }
        Ok(())
    }

    /// The bytes of state that this rank holds.
    pub fn state_size(&self) -> usize {
        let state = self.parameters.iter().flat_map(|parameter| &parameter.state);
        state.map(|tensor| tensor.numel() * tensor.kind().elt_size_in_bytes()).sum()
    }

    /// Restores its state. `take` gives the saved tensor of a name, if there is one.
    pub fn restore(&mut self, mut take: impl FnMut(String) -> Result<Option<Array>>) -> Result<()> {
        for parameter in &mut self.parameters {
            let name = &parameter.name;
            let step =
                take(format!("{name}.step"))?.and_then(|step| step.to_f64().first().copied());
            drop(parameter.step.f_fill_(step.unwrap_or(0.0))?);
            parameter.state.clear();
            for key in self.groups[parameter.group].algorithm()?.state_names() {
                let Some(array) = take(format!("{name}.{key}"))? else { break };
                let (found, needed) = (array.shape(), shape_of(&parameter.tensor));
                ensure!(found == needed, "{name}.{key} has shape {found:?}, not {needed:?}");
                let mut state = parameter.tensor.f_empty_like()?;
                state.f_copy_(&to_tensor(array)?)?;
                parameter.state.push(state);
            }
            self.part.map_or(Ok(()), |rank| parameter.keep_part(rank))?;
        }
        Ok(())
    }
}

/// The whole state of some optimizers, under torch's names. Reading a divided tensor is collective.
/// Ranks other than the main one are offered only those, and their own shards.
pub struct OptimizerState<'a> {
    /// Each tensor's parameter, and its position in that one's state; `None` for the count of steps.
    tensors: BTreeMap<String, (&'a Parameter, Option<usize>)>,
    group: Option<&'a Group>,
}

impl<'a> OptimizerState<'a> {
    pub fn of(optimizers: impl Iterator<Item = &'a Optimizer>, group: Option<&'a Group>) -> Self {
        let (mut tensors, is_main) = (BTreeMap::new(), group.is_none_or(|group| group.rank() == 0));
        for Optimizer { groups, parameters, part, .. } in optimizers {
            for parameter @ Parameter { name, state, shard, .. } in parameters {
                let Some(algorithm) = &groups[parameter.group].algorithm else { continue };
                if is_main && algorithm.counts_steps() && !state.is_empty() {
                    tensors.insert(format!("{name}.step"), (parameter, None));
                }
                let keys = algorithm.state_names().iter().take(state.len()).enumerate();
                let keys = keys.filter(|_| is_main || part.is_some() || shard.is_some());
                tensors
                    .extend(keys.map(|(i, key)| (format!("{name}.{key}"), (parameter, Some(i)))));
            }
        }
        Self { tensors, group }
    }

    fn find(&self, name: &str) -> Result<(&Parameter, Option<usize>)> {
        self.tensors.get(name).copied().with_context(|| format!("no optimizer has {name}"))
    }
}

impl TensorSource for OptimizerState<'_> {
    fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        let (parameter, position) = self.find(name)?;
        let like = if position.is_some() { &parameter.tensor } else { &parameter.step };
        Ok((dtype_of(like.f_kind()?)?, shape_of(like)))
    }

    fn read(&self, name: &str) -> Result<Array> {
        let array = match self.find(name)? {
            (parameter, Some(i)) => {
                parameter.gather(&parameter.state[i], self.group).and_then(|whole| download(&whole))
            }
            (parameter, None) => download(&parameter.step),
        };
        self.group.map_or(Ok(()), Group::check_collectives)?;
        array.map_err(readable)
    }
}

impl Parameter {
    fn keep_part(&mut self, rank: usize) -> Result<()> {
        let Some(partition) = &self.partition else { return Ok(()) };
        for state in &mut self.state {
            *state = partition.part(state, rank)?.f_to_dtype(self.kind, false, true)?;
        }
        Ok(())
    }

    /// Collective: the whole tensor of which `local` is this rank's part.
    fn gather(&self, local: &Tensor, group: Option<&Group>) -> Result<Tensor> {
        let (Some(partition), Some(group)) = (&self.partition, group) else {
            return Ok(local.shallow_clone());
        };
        let whole = self.tensor.f_empty_like()?;
        partition.part(&whole, group.rank())?.f_copy_(local)?;
        for rank in 1..group.count() {
            group.broadcast_tensors([&partition.part(&whole, rank)?], rank)?;
        }
        Ok(whole)
    }
}

impl PlannedGroup {
    fn algorithm(&self) -> Result<&dyn Algorithm> {
        self.algorithm.as_deref().context("the optimizer is in Python")
    }
}
