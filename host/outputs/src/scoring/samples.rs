//! Pairs a model's output with the true classes, whatever their shapes.

use anyhow::{Result, bail, ensure};
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Outputs, Statistic};

/// How an output and a target are to be understood.
#[derive(Clone, Copy)]
pub struct SampleOptions {
    /// Whether each position is scored against the next one's target.
    pub shift: bool,
    /// Whether the output holds probabilities rather than logits.
    pub probabilities: bool,
    /// The target that is left out.
    pub ignore_index: i64,
}

/// The samples of a batch: rows, or their tokens or pixels.
pub struct Samples<'a> {
    outputs: &'a dyn Outputs,
    name: &'a str,
    is_float: bool,
    targets: Vec<f64>,
    options: SampleOptions,
    /// Numbers in the output for each sample.
    width: usize,
    /// The dimension along which they lie.
    dimension: usize,
    /// How far apart they lie: 1 where the classes come last.
    stride: usize,
    /// The size of the target's last dimension.
    length: usize,
}

impl<'a> Samples<'a> {
    /// The output may have the target's shape, or a dimension of classes too: last, or second.
    pub fn new(
        outputs: &'a dyn Outputs,
        name: &'a str,
        (dtype, shape): (DType, Vec<usize>),
        target: &Array,
        options: SampleOptions,
    ) -> Result<Self> {
        let (found, mut wanted) = (&shape[..], target.shape());
        if matches!(wanted, [_, 1]) && found.len() <= 2 {
            wanted = &wanted[..1];
        }
        let (width, dimension, stride) = match found {
            _ if found == wanted => (1, 0, 1),
            [rest @ .., classes] if rest == wanted => (*classes, rest.len(), 1),
            [rows, classes, rest @ ..] if wanted.split_first() == Some((rows, rest)) => {
                (*classes, 1, rest.iter().product())
            }
            _ => bail!(
                "shapes {found:?} and {:?} do not fit; the output needs the target's shape and a \
                 last dimension of classes",
                target.shape()
            ),
        };
        ensure!(width > 0, "the output has no classes");
        ensure!(!options.shift || wanted.len() > 1, "shift needs sequences; set shift = false");
        let length = wanted.last().copied().unwrap_or(1);
        let (is_float, targets) = (dtype.is_float(), target.to_f64());
        Ok(Self { outputs, name, is_float, targets, options, width, dimension, stride, length })
    }

    /// How many classes the output scores, or `None` where it names classes.
    pub fn classes(&self) -> Option<usize> {
        (self.width > 1 || self.is_float).then_some(self.width.max(2))
    }

    /// For each sample that counts, its true class and `statistic` of its scores; NaN if they hold
    /// one. An output that names classes has only [`Statistic::BestClass`].
    pub fn summaries(&self, statistic: Statistic) -> Result<Vec<(usize, f64)>> {
        if self.width > 1 && !self.options.probabilities {
            // A language model's logits are far too many to copy from a GPU.
            let truths = self.truths()?;
            let classes: Vec<usize> = truths.iter().map(|truth| truth.unwrap_or(0)).collect();
            let values = self.outputs.summarize(self.name, self.dimension, statistic, &classes)?;
            return Ok(truths.into_iter().zip(values).filter_map(|(t, v)| Some((t?, v))).collect());
        }
        let mut summaries = Vec::new();
        self.for_each(|truth, scores| {
            let value = match self.classes() {
                Some(_) => summarize(scores, truth, statistic),
                None => self.class_of(scores[0], "output")? as f64,
            };
            summaries.push((truth, value));
            Ok(())
        })?;
        Ok(summaries)
    }

    /// Calls `each` for each sample that counts, with its true class and the logarithm of each
    /// class's probability, up to a constant; or with the class that the output names.
    pub fn for_each(&self, mut each: impl FnMut(usize, &[f64]) -> Result<()>) -> Result<()> {
        let output = self.outputs.copy(self.name)?.to_f64();
        let mut scores = Vec::with_capacity(self.width + 1);
        for (sample, truth) in self.truths()?.into_iter().enumerate() {
            let Some(truth) = truth else { continue };
            let first = sample / self.stride * self.stride * self.width + sample % self.stride;
            scores.clear();
            scores.extend(output[first..].iter().step_by(self.stride).take(self.width));
            if self.width == 1 && self.is_float {
                scores.insert(0, if self.options.probabilities { 1.0 - scores[0] } else { 0.0 });
            }
            if self.options.probabilities && self.classes().is_some() {
                let outside = scores.iter().any(|&score| score < 0.0);
                ensure!(!outside, "the output is not from 0 to 1; set probabilities = false");
                scores.iter_mut().for_each(|score| *score = score.ln());
            }
            each(truth, &scores)?;
        }
        Ok(())
    }

    /// The true class of each of the output's samples, or `None` where it does not count.
    fn truths(&self) -> Result<Vec<Option<usize>>> {
        let truth = |sample: usize| {
            let has_target = !self.options.shift || !(sample + 1).is_multiple_of(self.length);
            let target = has_target.then(|| self.targets[sample + usize::from(self.options.shift)]);
            let target = target.filter(|&target| target != self.options.ignore_index as f64);
            target.map(|target| self.class_of(target, "target")).transpose()
        };
        (0..self.targets.len()).map(truth).collect()
    }

    fn class_of(&self, value: f64, what: &str) -> Result<usize> {
        let classes = self.classes().unwrap_or(1 << 24);
        ensure!(
            value.fract() == 0.0 && (0.0..classes as f64).contains(&value),
            "the {what} holds {value}, which is no class from 0 to {}",
            classes - 1
        );
        Ok(value as usize)
    }
}

/// What [`Outputs::summarize`] gives for one sample.
pub fn summarize(logits: &[f64], truth: usize, statistic: Statistic) -> f64 {
    let of_truth = logits[truth];
    match statistic {
        _ if logits.iter().any(|logit| logit.is_nan()) => f64::NAN,
        Statistic::BestClass => best(logits) as f64,
        Statistic::RankOfTruth => {
            let earlier = logits[..truth].iter().filter(|&&other| other >= of_truth).count();
            (earlier + logits[truth..].iter().filter(|&&other| other > of_truth).count()) as f64
        }
        Statistic::Loss => log_sum_exp(logits.iter().copied()) - of_truth,
    }
}

/// The first class with the highest score.
pub fn best(logits: &[f64]) -> usize {
    (1..logits.len()).fold(0, |best, class| if logits[class] > logits[best] { class } else { best })
}

pub fn log_sum_exp(logits: impl Iterator<Item = f64> + Clone) -> f64 {
    let highest = logits.clone().fold(f64::NEG_INFINITY, f64::max);
    if highest.is_infinite() {
        return highest;
    }
    highest + logits.map(|logit| (logit - highest).exp()).sum::<f64>().ln()
}
