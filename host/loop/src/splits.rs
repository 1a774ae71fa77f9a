//! Truncated backpropagation through time: each training batch becomes several, along dimension 1.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use roundpen_core::config::{TrainerConfig, TrainingConfig};
use roundpen_core::data::{Batch, Field, Staged};
use roundpen_core::engine::Listener;
use roundpen_core::ranks::Ranks;
use roundpen_core::suggest;

use crate::batches::IndexedBatch;
use crate::peers::all_gather_json;

/// The batch whose splits are being trained on.
#[derive(Default)]
pub(crate) struct Splits {
    /// How many of them have been handed out; 0 between batches.
    pub used: u64,
    left: VecDeque<IndexedBatch>,
    /// The training set's state before the batch. A resumed run reads the batch again.
    pub data_state: Option<Vec<u8>>,
}

impl Splits {
    pub fn has_more(&self) -> bool {
        !self.left.is_empty()
    }

    /// Collective: splits a batch. A resumed run leaves out the splits that it has `used` already.
    pub fn fill(
        &mut self,
        IndexedBatch { data, index, is_last }: IndexedBatch,
        config: &TrainingConfig,
        model: Option<&dyn Listener>,
        ranks: &dyn Ranks,
    ) -> Result<()> {
        let own = split(data, &config.trainer, model)
            .with_context(|| format!("trainer.truncated_bptt_steps, batch {index}"))?;
        // Each rank pads its share to its own longest sequence, so their numbers of splits may differ.
        let count = all_gather_json(ranks, &own.len())?.into_iter().max().unwrap_or(1);
        let filler = match &own[0] {
            _ if own.len() == count || !config.model_is_python => Staged::default(),
            first if first.stand_in.is_some() => first.duplicate(),
            first => Staged::standing_in(first.duplicate()),
        };
        let all = own.into_iter().chain(std::iter::repeat_with(|| filler.duplicate()));
        let all = all.take(count).enumerate().skip(self.used as usize);
        let numbered = |(n, data)| IndexedBatch { data, index, is_last: is_last && n + 1 == count };
        self.left = all.map(numbered).collect();
        Ok(())
    }

    /// The next split, with its number in the batch.
    pub fn pop(&mut self) -> Result<(IndexedBatch, u64)> {
        let next =
            self.left.pop_front().context("the batch is shorter than the checkpoint found it")?;
        self.used += 1;
        Ok((next, self.used - 1))
    }
}

/// The parts of one rank's batch. There is at least one.
fn split(
    data: Staged,
    trainer: &TrainerConfig,
    model: Option<&dyn Listener>,
) -> Result<Vec<Staged>> {
    if let Some(stand_in) = data.stand_in {
        return Ok(split(*stand_in, trainer, model)?
            .into_iter()
            .map(Staged::standing_in)
            .collect());
    }
    let rows = data.batch.rows;
    let (Some(object), Some(model)) = (&data.object, model) else {
        return if rows == 0 { Ok(vec![data]) } else { split_tensors(&data.batch, trainer) };
    };
    // The host has tensors of such a batch only for hooks, and the model may split it in its own way.
    let mut for_hooks = split_tensors(&data.batch, trainer).unwrap_or_default().into_iter();
    let part = |(object, length)| {
        let batch = for_hooks.next().map_or(Batch { rows, ..Batch::default() }, |own| own.batch);
        Staged { object: Some(object), time_steps: Some(length), ..batch.into() }
    };
    let parts: Vec<_> = model.split_batch(object)?.into_iter().map(part).collect();
    ensure!(!parts.is_empty(), "the batch has no time steps");
    Ok(parts)
}

fn split_tensors(batch: &Batch, trainer: &TrainerConfig) -> Result<Vec<Staged>> {
    let sizes = batch.tensors.iter().map(|(name, array)| (&**name, array.shape().get(1).copied()));
    let (names, length) = along_time(&sizes.collect::<Vec<_>>(), trainer)?;
    let steps = trainer.truncated_bptt_steps.unwrap_or(length);
    let part = |start: usize| {
        let range = start..length.min(start.saturating_add(steps));
        let tensors = batch.tensors.iter().map(|(name, array)| {
            let is_split = names.contains(&name.as_str());
            Ok((
                name.clone(),
                if is_split { array.narrow(1, range.clone())? } else { array.clone() },
            ))
        });
        let batch = Batch { tensors: tensors.collect::<Result<_>>()?, rows: batch.rows };
        Ok(Staged { time_steps: Some(range.len()), ..batch.into() })
    };
    (0..length).step_by(steps).map(part).collect()
}

/// The tensors that are split and their length, given each one's size in dimension 1.
fn along_time<'a>(
    sizes: &[(&'a str, Option<usize>)],
    trainer: &TrainerConfig,
) -> Result<(Vec<&'a str>, usize)> {
    let named = &trainer.truncated_bptt_inputs;
    for name in named {
        let hint = || suggest::hint(name, sizes.iter().map(|(own, _)| *own));
        let found = sizes.iter().find(|(own, _)| own == name);
        let found =
            found.with_context(|| format!("the batch has no tensor \"{name}\"; {}", hint()))?;
        ensure!(found.1.is_some(), "\"{name}\" has no dimension 1 to be split along");
    }
    let all = sizes.iter().filter_map(|&(name, size)| Some((name, size?)));
    let longest = all.clone().map(|(_, size)| size).max().unwrap_or(0);
    let is_split = |&(name, size): &(&str, usize)| match named.is_empty() {
        true => size > 1 || longest == 1,
        false => named.iter().any(|own| own == name),
    };
    let (names, lengths): (Vec<_>, Vec<_>) = all.filter(is_split).unzip();
    ensure!(lengths.first() > Some(&0), "no tensor has time steps; those lie along dimension 1");
    ensure!(
        lengths.iter().all(|&own| own == lengths[0]),
        "the tensors {names:?} have the lengths {lengths:?} in dimension 1; list those that run along \
         time in trainer.truncated_bptt_inputs"
    );
    Ok((names, lengths[0]))
}

/// How many splits each batch has, if that is known beforehand.
pub(crate) fn per_batch(trainer: &TrainerConfig, fields: Option<&[Field]>) -> Option<u64> {
    let Some(steps) = trainer.truncated_bptt_steps else { return Some(1) };
    let size = |field: &Field| field.row_shape.first().map_or(Some(None), |own| own.map(Some));
    let sizes = fields?.iter().map(|field| Some((field.name.as_str(), size(field)?)));
    let (_, length) = along_time(&sizes.collect::<Option<Vec<_>>>()?, trainer).ok()?;
    Some(length.div_ceil(steps) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_that_run_along_time_are_found_or_asked_for() {
        let (x, y) = (("x", Some(9)), ("y", Some(9)));
        for (sizes, named, expected) in [
            (&[x, y, ("label", None), ("target", Some(1))][..], "[]", Ok("x y")),
            (&[("x", Some(1)), ("label", None)], "[]", Ok("x")),
            (&[x, ("static", Some(4))], "[]", Err("truncated_bptt_inputs")),
            (&[x, ("static", Some(4))], "['x']", Ok("x")),
            (&[x], "['X']", Err("did you mean")),
            (&[("label", None)], "[]", Err("no tensor has time steps")),
        ] {
            let trainer = toml::from_str(&format!("truncated_bptt_inputs = {named}")).unwrap();
            match (along_time(sizes, &trainer), expected) {
                (Ok((names, _)), Ok(expected)) => assert_eq!(names.join(" "), expected),
                (Err(error), Err(cause)) => assert!(error.to_string().contains(cause), "{error}"),
                (found, _) => panic!("{sizes:?}: {found:?}"),
            }
        }
    }
}
