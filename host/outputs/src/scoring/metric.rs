//! Which output and which target a metric compares.

use std::sync::Once;

use crate::config::{MetricConfig, MetricKind};
use anyhow::{Context, Result};
use roundpen_core::data::{Batch, Outputs};
use roundpen_core::suggest;

use super::samples::{Reading, Samples};

/// One `[[metric]]`.
pub struct Metric {
    pub name: String,
    /// The class that the run file names as positive.
    pub positive: Option<usize>,
    pub config: MetricConfig,
    /// Done once the log has said whether the targets are shifted, for sure or as a guess.
    pub shift_is_logged: Once,
    pub guess_is_logged: Once,
}

impl Metric {
    fn output(&self) -> &str {
        self.config.output.as_deref().unwrap_or("logits")
    }

    fn target(&self, batch: &Batch) -> &str {
        let default = if batch.get("labels").is_some() { "labels" } else { "y" };
        self.config.target.as_deref().unwrap_or(default)
    }

    /// `None` unless the model's loss is to show whether it shifts its targets; otherwise whether it
    /// is taken to, if the loss does not.
    pub fn assumed_shift(&self, batch: &Batch) -> Option<bool> {
        let (config, name) = (&self.config, self.target(batch));
        let has_sequences = matches!(batch.get(name)?.shape(), [_, .., length] if *length > 1);
        // The causal models of `transformers` get their inputs as `labels`, and shift them.
        (config.kind == MetricKind::Perplexity && config.shift.is_none() && has_sequences)
            .then_some(name == "labels")
    }

    pub fn samples<'a>(
        &'a self,
        outputs: &'a dyn Outputs,
        batch: &Batch,
        shift: bool,
    ) -> Result<Samples<'a>> {
        let (config, name, output) =
            (&self.config, self.target(batch), outputs.describe(self.output())?);
        let target = batch.get(name).with_context(|| {
            let hint = suggest::hint(name, batch.tensors.iter().map(|(own, _)| own.as_str()));
            format!("the batch has no target \"{name}\"; {hint}")
        })?;
        let reading = Reading {
            shift,
            probabilities: config.probabilities.unwrap_or(self.output().contains("prob")),
            ignore_index: config.ignore_index.unwrap_or(-100),
        };
        Samples::new(outputs, self.output(), output, target, reading)
            .with_context(|| format!("output \"{}\" and target \"{name}\"", self.output()))
    }
}
