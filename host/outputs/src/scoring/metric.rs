//! Which output and which target a metric compares.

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
}

impl Metric {
    fn output(&self) -> &str {
        self.config.output.as_deref().unwrap_or("logits")
    }

    pub fn samples<'a>(&'a self, outputs: &'a dyn Outputs, batch: &Batch) -> Result<Samples<'a>> {
        let (config, output) = (&self.config, outputs.describe(self.output())?);
        let default = if batch.get("labels").is_some() { "labels" } else { "y" };
        let name = config.target.as_deref().unwrap_or(default);
        let target = batch.get(name).with_context(|| {
            let hint = suggest::hint(name, batch.tensors.iter().map(|(own, _)| own.as_str()));
            format!("the batch has no target \"{name}\"; {hint}")
        })?;
        // By the convention of `transformers`, labels equal the inputs and the model shifts them.
        let shifts = config.kind == MetricKind::Perplexity && name == "labels";
        let reading = Reading {
            shift: config.shift.unwrap_or(shifts),
            probabilities: config.probabilities.unwrap_or(self.output().contains("prob")),
            ignore_index: config.ignore_index.unwrap_or(-100),
        };
        Samples::new(outputs, self.output(), output, target, reading)
            .with_context(|| format!("output \"{}\" and target \"{name}\"", self.output()))
    }
}
