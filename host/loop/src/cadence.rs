//! When things are due, and how long a run will be: pure functions of settings and progress.

use anyhow::{Result, ensure};

use roundpen_core::config::{Amount, Interval, TrainerConfig, TrainingConfig, is_default};
use roundpen_core::data::{Field, Source, Sources};
use roundpen_core::plugin::Plan;
use roundpen_core::progress::Progress;
use serde::{Deserialize, Serialize};

use crate::batches::Batching;
use crate::splits;

pub(crate) fn training_batching(config: &TrainingConfig) -> Batching {
    let TrainingConfig { batch_size, shuffle, drop_last, .. } = *config;
    let (limit, stand_ins) = (config.trainer.limit_train_batches, config.model_is_python);
    Batching { batch_size, shuffle, drop_last, limit, stand_ins }
}

pub(crate) fn evaluation_batching(
    config: &TrainingConfig,
    set: &dyn Source,
    limit: Amount,
) -> Batching {
    let batch_size = set.batch_size().unwrap_or(config.batch_size);
    Batching { batch_size, shuffle: false, drop_last: false, limit, ..training_batching(config) }
}

pub(crate) fn is_zero(amount: Amount) -> bool {
    matches!(amount, Amount::Count(0) | Amount::Fraction(0.0))
}

/// Refuses settings under which a dataset would silently never be used.
pub fn check_cadence(config: &TrainingConfig, sources: &Sources) -> Result<()> {
    let trainer = &config.trainer;
    let train = sources.train.iter().map(|set| ("train", set, training_batching(config)));
    let val = sources.val.iter().map(|(_, set)| {
        ("val", set, evaluation_batching(config, &**set, trainer.limit_val_batches))
    });
    let test = sources
        .test
        .iter()
        .map(|set| ("test", set, evaluation_batching(config, &**set, trainer.limit_test_batches)));
    for (split, set, batching) in
        train.chain(val).chain(test).filter(|(.., batching)| !is_zero(batching.limit))
    {
        let Some(rows) = set.rows() else { continue };
        let all = Batching { limit: Amount::ALL, ..batching }.batches(rows);
        ensure!(rows > 0, "data.{split} has no rows");
        ensure!(
            all > 0,
            "data.{split} has {rows} rows, fewer than data.batch_size = {}, and data.drop_last leaves \
             them out; lower the batch size",
            batching.batch_size
        );
        ensure!(
            batching.batches(rows) > 0,
            "trainer.limit_{split}_batches leaves none of the set's {all} batches; raise it, or write 0"
        );
    }

    let Some(train) = &sources.train else { return Ok(()) };
    if sources.val.is_empty() || is_zero(trainer.limit_val_batches) {
        return Ok(());
    }
    match (
        trainer.val_check_interval,
        train.rows().map(|rows| training_batching(config).batches(rows)),
    ) {
        (Amount::Count(interval), Some(batches @ 1..)) => ensure!(
            interval <= batches || trainer.check_val_every_n_epoch == 0,
            "trainer.val_check_interval = {interval} is more than the {batches} batches of an epoch; \
             lower it, or set check_val_every_n_epoch = 0 to count across epochs"
        ),
        (Amount::Fraction(share), None) => ensure!(
            share == 1.0,
            "a stream has no length to take {share} of; set trainer.val_check_interval to a whole number"
        ),
        _ => {}
    }
    Ok(())
}

/// The updates of a whole run, if they are known beforehand. `samples` is `None` for a stream.
pub fn planned_updates(config: &TrainingConfig, samples: Option<usize>) -> Option<u64> {
    RunLength::of_run(config, samples, None).updates
}

/// The positions of the optimizers that take part in the step after `step` steps.
pub(crate) fn optimizers_due(config: &TrainingConfig, step: u64) -> impl Iterator<Item = usize> {
    let is_due =
        move |&i: &usize| (step + 1).is_multiple_of(config.optimizer[i].frequency.unwrap_or(1));
    (0..config.optimizer.len()).filter(is_due)
}

pub(crate) fn is_validation_epoch(trainer: &TrainerConfig, epoch: u64) -> bool {
    (epoch + 1).is_multiple_of(trainer.check_val_every_n_epoch.max(1))
}

/// The batches between validations; `None` for one validation at the end of the epoch.
fn validation_period(trainer: &TrainerConfig, epoch_length: Option<u64>) -> Option<u64> {
    match trainer.val_check_interval {
        Amount::Count(count) => Some(count),
        Amount::Fraction(1.0) => None,
        share => Some(share.of(epoch_length?).max(1)),
    }
}

/// Where an epoch stands after a batch, or after a hook has ended it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct EpochPosition {
    /// How many of its batches have been trained on.
    pub batches: u64,
    pub length: Option<u64>,
    pub ends: bool,
    /// Whether the latest batch has splits that are yet to come.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_inside_batch: bool,
}

/// After a batch, which may be the last of its step.
pub(crate) fn validation_is_due(
    trainer: &TrainerConfig,
    progress: &Progress,
    (at, ends_step): (EpochPosition, bool),
) -> bool {
    if let Some(period) = trainer.val_every_n_steps {
        return ends_step && progress.step > 0 && progress.step.is_multiple_of(period);
    }
    if at.is_inside_batch && !at.ends {
        return false;
    }
    let across_epochs = trainer.check_val_every_n_epoch == 0;
    let batches = if across_epochs { progress.batches.total.completed } else { at.batches };
    let period = validation_period(trainer, at.length);
    is_validation_epoch(trainer, progress.epoch)
        && period.map_or(at.ends, |period| batches > 0 && batches.is_multiple_of(period))
}

/// Whether a validation falls between two batches of the step that begins after the epoch's first
/// `batches`.
pub(crate) fn validates_inside_step(
    trainer: &TrainerConfig,
    progress: &Progress,
    (batches, length): (u64, Option<u64>),
) -> bool {
    let across_epochs = trainer.check_val_every_n_epoch == 0;
    let batches = if across_epochs { progress.batches.total.completed } else { batches };
    is_validation_epoch(trainer, progress.epoch)
        && validation_period(trainer, length)
            .is_some_and(|period| period - batches % period < trainer.accumulate_grad_batches)
}

/// The length of a run, as far as it is known beforehand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RunLength {
    pub updates: Option<u64>,
    updates_per_epoch: Option<u64>,
    epochs: Option<u64>,
    validations: Option<u64>,
}

impl RunLength {
    /// `samples` is `None` for a stream.
    pub fn of_run(
        config: &TrainingConfig,
        samples: Option<usize>,
        fields: Option<&[Field]>,
    ) -> Self {
        let (trainer, batches) =
            (&config.trainer, samples.map(|n| training_batching(config).batches(n)));
        let length = Self::of(trainer, batches.zip(splits::per_batch(trainer, fields)));
        match trainer.val_every_n_steps {
            Some(period) => Self { validations: length.updates.map(|all| all / period), ..length },
            None => length,
        }
    }

    /// `epoch` has the batches of an epoch, and the splits of each.
    fn of(trainer: &TrainerConfig, epoch: Option<(u64, u64)>) -> Self {
        let Some((batches, splits)) = epoch.filter(|&(batches, _)| batches > 0) else {
            return Self {
                updates: trainer.step_limit(),
                epochs: trainer.epoch_limit(),
                ..Self::default()
            };
        };
        let per_epoch = batches.saturating_mul(splits).div_ceil(trainer.accumulate_grad_batches);
        let by_epochs = trainer.epoch_limit().map(|epochs| epochs.saturating_mul(per_epoch));
        let updates = by_epochs.into_iter().chain(trainer.step_limit()).min();
        let validations = updates.map(|updates| {
            let (epochs, rest) = (
                updates / per_epoch,
                updates % per_epoch * trainer.accumulate_grad_batches / splits,
            );
            let period = validation_period(trainer, Some(batches)).unwrap_or(batches);
            match trainer.check_val_every_n_epoch {
                0 => epochs.saturating_mul(batches).saturating_add(rest) / period,
                n if is_validation_epoch(trainer, epochs) => {
                    (epochs / n).saturating_mul(batches / period).saturating_add(rest / period)
                }
                n => (epochs / n).saturating_mul(batches / period),
            }
        });
        let epochs = updates.map(|updates| updates.div_ceil(per_epoch));
        Self { updates, updates_per_epoch: Some(per_epoch), epochs, validations }
    }

    /// The plan for a scheduler that moves once in `period` of its `interval`.
    pub fn plan(&self, interval: Interval, period: u64) -> Plan {
        let count = match interval {
            Interval::Step => self.updates,
            Interval::Epoch => self.epochs,
            Interval::Validation => self.validations,
        };
        let scheduler_steps = count.map(|count| count / period);
        Plan { scheduler_steps, updates: self.updates, updates_per_epoch: self.updates_per_epoch }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runs_length_is_known_beforehand() {
        for (settings, batches, [updates, epochs, validations]) in [
            ("max_epochs = 3", Some(5), [Some(15), Some(3), Some(3)]),
            ("max_epochs = 3\naccumulate_grad_batches = 2", Some(5), [Some(9), Some(3), Some(3)]),
            ("max_steps = 7\nval_check_interval = 2", Some(5), [Some(7), Some(2), Some(3)]),
            ("max_epochs = 5\ncheck_val_every_n_epoch = 2", Some(2), [Some(10), Some(5), Some(2)]),
            (
                "max_epochs = 4\ncheck_val_every_n_epoch = 0\nval_check_interval = 4",
                Some(3),
                [Some(12), Some(4), Some(3)],
            ),
            ("max_steps = 7", None, [Some(7), None, None]),
            ("max_time = 60", Some(5), [None, None, None]),
        ] {
            let length = RunLength::of(&toml::from_str(settings).unwrap(), batches.map(|n| (n, 1)));
            assert_eq!(
                [length.updates, length.epochs, length.validations],
                [updates, epochs, validations],
                "{settings}"
            );
        }
    }
}
