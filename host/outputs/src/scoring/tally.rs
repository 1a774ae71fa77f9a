//! What a metric remembers of the samples that it has seen.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use roundpen_core::data::Statistic;

use super::metric::Metric;
use super::samples::{Samples, best, log_sum_exp};
use crate::config::{Average, MetricKind};

/// Losses are summed as integers of this unit, so that no order of adding rounds differently.
const LOSS_UNIT: f64 = (1u64 << 40) as f64;
/// The exponential of any mean with a larger loss in it overflows anyway.
const MAX_LOSS: f64 = 1e14;

/// Sums over samples. Each kind of metric fills the fields that it needs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    /// Samples seen.
    pub count: u64,
    /// How many classes there are, as far as is known.
    pub classes: usize,
    /// Samples whose scores hold a NaN.
    pub unscored: u64,
    /// Samples whose class was among the best.
    pub hits: u64,
    /// The sum of negative log-likelihoods, in units of `1 / LOSS_UNIT`.
    loss: u128,
    /// Samples by true and predicted class.
    pub pairs: BTreeMap<(usize, usize), u64>,
    /// For AUC, which alone needs memory for each sample: its true class.
    pub truths: Vec<usize>,
    /// For AUC: each sample's log-odds of each class.
    pub odds: Vec<f64>,
}

impl Tally {
    /// Takes in one batch.
    pub fn add(&mut self, metric: &Metric, samples: &Samples) -> Result<()> {
        let config = &metric.config;
        if let Some(classes) = samples.classes() {
            ensure!(self.classes == 0 || self.classes == classes, "the number of classes changed");
            let positive = metric.positive.unwrap_or(1);
            ensure!(positive < classes, "positive is {positive}, but there are {classes} classes");
            ensure!(
                config.average != Some(Average::Binary)
                    || classes == 2
                    || metric.positive.is_some(),
                "there are {classes} classes; set average = \"macro\", or name the positive class"
            );
            self.classes = classes;
        }
        let statistic = match config.kind {
            MetricKind::TopK => Some(Statistic::RankOfTruth),
            MetricKind::Perplexity => Some(Statistic::Loss),
            MetricKind::Auc => None,
            _ => Some(Statistic::BestClass),
        };
        ensure!(
            samples.classes().is_some() || statistic == Some(Statistic::BestClass),
            "it needs scores, but the output holds integers"
        );
        let Some(statistic) = statistic else { return self.add_for_auc(samples) };
        for (truth, value) in samples.summaries(statistic)? {
            self.count += 1;
            match statistic {
                _ if value.is_nan() => self.unscored += 1,
                Statistic::RankOfTruth => self.hits += u64::from(value < config.k() as f64),
                Statistic::Loss => self.loss += (value.min(MAX_LOSS) * LOSS_UNIT).round() as u128,
                Statistic::BestClass => self.add_pair(config.kind, truth, value as usize),
            }
        }
        Ok(())
    }

    fn add_pair(&mut self, kind: MetricKind, truth: usize, predicted: usize) {
        match kind {
            MetricKind::Accuracy => self.hits += u64::from(truth == predicted),
            _ => *self.pairs.entry((truth, predicted)).or_default() += 1,
        }
        self.classes = self.classes.max(truth.max(predicted) + 1);
    }

    fn add_for_auc(&mut self, samples: &Samples) -> Result<()> {
        samples.for_each(|truth, logits| {
            self.count += 1;
            if logits.iter().any(|logit| logit.is_nan()) {
                self.unscored += 1;
            } else {
                self.truths.push(truth);
                self.add_odds(logits);
            }
            Ok(())
        })
    }

    /// Log-odds order samples as probabilities do, and do not round to a tie near 1.
    fn add_odds(&mut self, logits: &[f64]) {
        let (best, total) = (best(logits), log_sum_exp(logits.iter().copied()));
        for (class, logit) in logits.iter().enumerate() {
            let rest = if class == best || logits.len() == 2 {
                log_sum_exp(logits[..class].iter().chain(&logits[class + 1..]).copied())
            } else {
                total + (-(logit - total).exp()).ln_1p()
            };
            self.odds.push(logit - rest);
        }
    }

    /// The mean negative log-likelihood.
    pub fn mean_loss(&self) -> f64 {
        self.mean_loss_since(&Self::default())
    }

    /// The same, over the samples that it has taken since it was `earlier`.
    pub fn mean_loss_since(&self, earlier: &Self) -> f64 {
        (self.loss - earlier.loss) as f64 / LOSS_UNIT / (self.count - earlier.count) as f64
    }

    /// Appends the tally, for [`Self::merge_from`] on another rank.
    pub fn write(&self, out: &mut Vec<u8>) {
        let sums =
            [self.count, self.unscored, self.hits, (self.loss >> 64) as u64, self.loss as u64];
        let sizes = [self.classes, self.pairs.len(), self.truths.len()].map(|size| size as u64);
        let pairs = self.pairs.iter().flat_map(|(&(a, b), &count)| [a as u64, b as u64, count]);
        let truths = self.truths.iter().map(|&class| class as u64);
        let odds = self.odds.iter().map(|odds| odds.to_bits());
        let words = sums.into_iter().chain(sizes).chain(pairs).chain(truths).chain(odds);
        out.extend(words.flat_map(u64::to_le_bytes));
    }

    /// Adds the tally at the start of `bytes`, and moves past it.
    pub fn merge_from(&mut self, bytes: &mut &[u8]) -> Option<()> {
        let mut next = || take_u64(bytes);
        self.count += next()?;
        self.unscored += next()?;
        self.hits += next()?;
        self.loss += u128::from(next()?) << 64 | u128::from(next()?);
        let (classes, pairs, truths) = (next()?, next()?, next()?);
        self.classes = self.classes.max(classes as usize);
        for _ in 0..pairs {
            let pair = (next()? as usize, next()? as usize);
            *self.pairs.entry(pair).or_default() += next()?;
        }
        for _ in 0..truths {
            self.truths.push(next()? as usize);
        }
        for _ in 0..truths.checked_mul(classes)? {
            self.odds.push(f64::from_bits(next()?));
        }
        Some(())
    }
}

/// Reads a little-endian `u64` from the start of `bytes`, and moves past it.
pub fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    let (word, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u64::from_le_bytes(*word))
}
