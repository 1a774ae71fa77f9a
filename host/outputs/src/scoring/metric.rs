//! Which output and which target a metric compares.

use std::sync::Once;

use anyhow::{Context, Result};
use roundpen_core::data::{Batch, Outputs};
use roundpen_core::suggest;

use super::samples::{SampleOptions, Samples};
use crate::config::{MetricConfig, MetricKind};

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

    /// `Some` if it must be inferred from the model's loss whether targets are shifted. The value is
    /// the fallback in case the loss does not tell.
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
            let hint = suggest::hint(name, batch.tensors.iter().map(|(key, _)| key.as_str()));
            format!("the batch has no target \"{name}\"; {hint}")
        })?;
        let options = SampleOptions {
            shift,
            probabilities: config.probabilities.unwrap_or(self.output().contains("prob")),
            ignore_index: config.ignore_index.unwrap_or(-100),
        };
        Samples::new(outputs, self.output(), output, target, options)
            .with_context(|| format!("output \"{}\" and target \"{name}\"", self.output()))
    }
}
