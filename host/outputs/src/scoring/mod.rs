//! `[[metric]]`: metrics that are exact over a whole dataset, however ranks and batches divide it.
//!
//! Each rank keeps a [`Tally`](tally::Tally) for each metric. Tallies add up, and only their sum is scored.

mod formulas;
mod metric;
mod samples;
mod shift;
mod tally;

use std::sync::Once;

use anyhow::{Context, Result, ensure};
use metric::Metric;
use roundpen_core::data::{Batch, Outputs, Score, Scorer};
use roundpen_core::suggest;
#[cfg(test)]
pub(crate) use samples::summarize;
use shift::ShiftTallies;

use crate::config::{Class, MetricConfig};

/// Makes the scorer of `metrics`. `class_names` label the confusion table, and name `positive`.
pub fn scorer(metrics: &[MetricConfig], class_names: Option<&[String]>) -> Result<Box<dyn Scorer>> {
    let class_names = class_names.unwrap_or_default();
    let mut resolved: Vec<Metric> = Vec::new();
    for config in metrics {
        let name = config.name();
        let taken = resolved.iter().any(|other| other.name == name);
        ensure!(!taken, "two metrics are named \"{name}\"; give one of them another name");
        let positive = match &config.positive {
            None => None,
            Some(Class::Number(number)) => Some(*number),
            Some(Class::Name(class)) => {
                Some(class_names.iter().position(|known| known == class).with_context(|| {
                    let hint = suggest::hint(class, class_names.iter().map(String::as_str));
                    format!("metric \"{name}\": no class is named \"{class}\"; {hint}")
                })?)
            }
        };
        resolved.push(Metric {
            name,
            positive,
            config: config.clone(),
            shift_is_logged: Once::new(),
            guess_is_logged: Once::new(),
        });
    }
    let tallies = vec![ShiftTallies::default(); resolved.len()];
    Ok(Box::new(MetricScorer { metrics: resolved, tallies, class_names: class_names.to_vec() }))
}

struct MetricScorer {
    metrics: Vec<Metric>,
    tallies: Vec<ShiftTallies>,
    class_names: Vec<String>,
}

impl Scorer for MetricScorer {
    fn observe(&mut self, batch: &Batch, outputs: &dyn Outputs) -> Result<()> {
        if batch.rows == 0 {
            return Ok(());
        }
        for (metric, tally) in self.metrics.iter().zip(&mut self.tallies) {
            tally
                .add(metric, outputs, batch)
                .with_context(|| format!("metric \"{}\"", metric.name))?;
        }
        Ok(())
    }

    fn take(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for tally in &mut self.tallies {
            std::mem::take(tally).write(&mut bytes);
        }
        Ok(bytes)
    }

    fn score(&self, parts: &[Vec<u8>]) -> Result<Vec<(String, Score)>> {
        let mut totals = vec![ShiftTallies::default(); self.metrics.len()];
        for part in parts {
            let mut rest = &part[..];
            for total in &mut totals {
                total.merge_from(&mut rest).context("a rank's share of the metrics is damaged")?;
            }
        }
        let chosen =
            self.metrics.iter().zip(totals).map(|(metric, all)| (metric, all.choose(metric)));
        let scored = chosen.filter(|(_, total)| total.count > 0);
        let score = |metric, total| formulas::score(metric, &total, &self.class_names);
        Ok(scored.map(|(metric, total)| (metric.name.clone(), score(metric, total))).collect())
    }
}
