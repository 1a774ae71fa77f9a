//! What goes wrong for some models when batches are shared among ranks or accumulated.

use std::cell::Cell;

use anyhow::{Result, bail};
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Batch;
use roundpen_graph::{Mode, Module};

/// Refuses a run in which some rank would give batch norm a single sample.
pub fn check_batch_norm(
    module: &Module,
    config: &TrainingConfig,
    samples: usize,
    ranks: usize,
) -> Result<()> {
    let Some(call_site) = module.batch_norm_over_samples() else { return Ok(()) };
    let Some(batch) = batch_with_lone_sample(config, samples, ranks) else { return Ok(()) };
    let (which, fix) = if batch == config.batch_size {
        ("each batch".into(), format!("set data.batch_size to {} or more", 2 * ranks))
    } else {
        let which = format!("the last batch of the training set's {samples} samples");
        (which, "set data.drop_last = true, or change data.batch_size".into())
    };
    let on_ranks =
        if ranks == 1 { "".into() } else { format!(", which leaves one of {ranks} ranks 1") };
    bail!(
        "batch norm needs more than one value per channel, but {which} has {batch}{on_ranks}; \
         {fix}. The batch norm is {call_site}"
    )
}

/// The size of the first batch that the run reaches in which some rank has exactly one sample.
fn batch_with_lone_sample(config: &TrainingConfig, samples: usize, ranks: usize) -> Option<usize> {
    let (trainer, size) = (&config.trainer, config.batch_size);
    let (whole, rest) = (samples.checked_div(size)?, samples % size);
    let batches = whole + usize::from(rest > 0 && !config.drop_last);
    let by_steps = u64::try_from(trainer.max_steps)
        .map_or(u64::MAX, |steps| steps.saturating_mul(trainer.accumulate_grad_batches));
    let reached = trainer.limit_train_batches.of(batches as u64).min(batches as u64).min(by_steps);
    let first = (reached > 0 && whole > 0).then_some(size);
    let last = (reached > whole as u64).then_some(rest);
    // Shares differ by one at most.
    let lone = first.into_iter().chain(last).find(|&batch| batch < 2 * ranks);
    lone.filter(|_| trainer.max_epochs != Some(0))
}

/// Warns if the forward pass changes a parameter that trains, since only buffers are exchanged.
pub fn warn_of_written_parameters(module: &Module) {
    let written = module.weights().iter().find(|w| w.parameter && w.requires_grad && w.written);
    if let Some(name) = written.and_then(|weight| weight.names.first()) {
        tracing::warn!(
            "the forward pass changes the parameter \"{name}\" on each rank alone, as it would \
             under DistributedDataParallel; the ranks drift apart if the change depends on the \
             samples, or if a batch leaves a rank none"
        );
    }
}

/// Warns once if a loss is weighted by samples although it is a mean over something else.
#[derive(Default)]
pub struct WeightWarning {
    is_due: Cell<bool>,
}

impl WeightWarning {
    /// For a run whose updates combine several batches or shares of one.
    pub fn for_combined_batches(module: &Module) -> Self {
        let has_weight = module.output_names(Mode::Training).any(|name| name == "weight");
        Self { is_due: Cell::new(!has_weight) }
    }

    pub fn check(&self, module: &Module, batch: &Batch) {
        if !self.is_due.get() {
            return;
        }
        for mean in module.label_means() {
            let ignored = mean.ignore_index;
            let mut labels = mean.labels.iter().filter_map(|name| batch.get(name));
            let over = if mean.has_class_weights {
                "the class weights of its labels".into()
            } else if labels.any(|labels| labels.to_f64().contains(&(ignored as f64))) {
                format!("the labels other than {ignored}")
            } else {
                continue;
            };
            tracing::warn!(
                audience = "all",
                "{} is a mean over {over}, but ranks and accumulated batches are weighted by their \
                 samples, so the updates differ from those of whole batches; return what the loss \
                 is divided by as the output \"weight\"",
                mean.call_site
            );
            return self.is_due.set(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use roundpen_core::config::Amount;

    use super::*;

    #[test]
    fn a_lone_sample_is_foreseen_only_in_batches_that_the_run_reaches() {
        type Change = fn(&mut TrainingConfig);
        let table: [(usize, usize, Change, Option<usize>); 11] = [
            (35, 2, |_| (), Some(3)),
            (35, 1, |_| (), None),
            (33, 1, |_| (), Some(1)),
            (36, 2, |_| (), None),
            (32, 5, |_| (), Some(8)),
            (3, 2, |_| (), Some(3)),
            (35, 2, |c| c.drop_last = true, None),
            (35, 2, |c| c.trainer.max_steps = 4, None),
            (35, 2, |c| c.trainer.max_steps = 5, Some(3)),
            (35, 2, |c| (c.trainer.max_steps, c.trainer.accumulate_grad_batches) = (3, 2), Some(3)),
            (35, 2, |c| c.trainer.limit_train_batches = Amount::Fraction(0.9), None),
        ];
        for (case, (samples, ranks, change, expected)) in table.into_iter().enumerate() {
            let mut config = TrainingConfig { batch_size: 8, ..Default::default() };
            change(&mut config);
            assert_eq!(batch_with_lone_sample(&config, samples, ranks), expected, "case {case}");
        }
    }
}
