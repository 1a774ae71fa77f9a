//! From a whole dataset's tally to a metric's value, by scikit-learn's definitions.

use std::collections::BTreeMap;

use roundpen_core::data::Score;
use roundpen_core::tracking::Table;
use serde_json::json;

use super::metric::Metric;
use super::tally::Tally;
use crate::config::{Average, MetricKind};

/// With more classes, the confusion table lists the pairs that occur instead of a grid.
const MAX_GRID_CLASSES: usize = 100;

/// Scores a tally that has samples.
pub fn score(metric: &Metric, tally: &Tally, class_names: &[String]) -> Score {
    Score::Scalar(match metric.config.kind {
        MetricKind::Confusion => return Score::Table(confusion(metric, tally, class_names)),
        _ if tally.unscored > 0 => f64::NAN,
        MetricKind::Accuracy | MetricKind::TopK => tally.hits as f64 / tally.count as f64,
        MetricKind::Perplexity => tally.mean_loss().exp(),
        MetricKind::Precision => of_counts(metric, tally, |c| (c.right, c.predicted)),
        MetricKind::Recall => of_counts(metric, tally, |c| (c.right, c.actual)),
        MetricKind::F1 => of_counts(metric, tally, |c| (2 * c.right, c.predicted + c.actual)),
        MetricKind::Auc => {
            let mut support = BTreeMap::new();
            tally.truths.iter().for_each(|&class| *support.entry(class).or_default() += 1);
            average(metric, tally, support, |class| auc(tally, class))
        }
    })
}

/// Combines the scores of the classes that occur, each given with its number of true samples.
fn average(
    metric: &Metric,
    tally: &Tally,
    mut support: BTreeMap<usize, u64>,
    score: impl Fn(usize) -> f64,
) -> f64 {
    let binary = tally.classes <= 2 || metric.positive.is_some();
    let default = if binary { Average::Binary } else { Average::Macro };
    let weighted = match metric.config.average.unwrap_or(default) {
        Average::Binary => return score(metric.positive.unwrap_or(1)),
        Average::Macro => false,
        Average::Weighted => true,
    };
    // The ignored class has no true samples, but may have been predicted.
    support.retain(|&class, _| metric.config.ignore_index != Some(class as i64));
    let weight = |count: u64| if weighted { count as f64 } else { 1.0 };
    let total: f64 = support.iter().map(|(&class, &count)| score(class) * weight(count)).sum();
    total / support.into_values().map(weight).sum::<f64>()
}

#[derive(Clone, Copy, Default)]
struct Counts {
    right: u64,
    predicted: u64,
    actual: u64,
}

/// Averages a fraction of each class's counts. A fraction of nothing is 0.
fn of_counts(metric: &Metric, tally: &Tally, fraction: impl Fn(Counts) -> (u64, u64)) -> f64 {
    let mut classes = BTreeMap::<usize, Counts>::new();
    for (&(truth, predicted), &count) in &tally.pairs {
        classes.entry(predicted).or_default().predicted += count;
        let counts = classes.entry(truth).or_default();
        counts.actual += count;
        counts.right += if truth == predicted { count } else { 0 };
    }
    let support = classes.iter().map(|(&class, counts)| (class, counts.actual)).collect();
    average(metric, tally, support, |class| {
        let (part, whole) = fraction(classes.get(&class).copied().unwrap_or_default());
        part as f64 / whole.max(1) as f64
    })
}

/// How often a sample of `class` scores above one of another class, with a tie as one half.
fn auc(tally: &Tally, class: usize) -> f64 {
    let odds = tally.odds.iter().skip(class).step_by(tally.classes);
    let mut ranked: Vec<(f64, bool)> =
        odds.zip(&tally.truths).map(|(&odds, &truth)| (odds, truth == class)).collect();
    ranked.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let (mut positives, mut negatives, mut half_wins) = (0u128, 0u128, 0u128);
    for tied in ranked.chunk_by(|a, b| a.0 == b.0) {
        let members = tied.iter().filter(|(_, is_member)| *is_member).count() as u128;
        let others = tied.len() as u128 - members;
        half_wins += members * (2 * negatives + others);
        positives += members;
        negatives += others;
    }
    half_wins as f64 / (2 * positives * negatives) as f64
}

fn confusion(metric: &Metric, tally: &Tally, class_names: &[String]) -> Table {
    let name = metric.name.clone();
    let label = |class: usize| class_names.get(class).cloned().unwrap_or(class.to_string());
    if tally.classes > MAX_GRID_CLASSES {
        let row = |(&(a, b), count)| vec![json!(label(a)), json!(label(b)), json!(count)];
        let columns = ["actual", "predicted", "count"].map(String::from).into();
        return Table { name, columns, rows: tally.pairs.iter().map(row).collect() };
    }
    let classes = 0..tally.classes;
    let row = |truth| {
        let count = |predicted| json!(tally.pairs.get(&(truth, predicted)).unwrap_or(&0));
        [json!(label(truth))].into_iter().chain(classes.clone().map(count)).collect()
    };
    let columns = ["actual \\ predicted".into()].into_iter().chain(classes.clone().map(label));
    Table { name, columns: columns.collect(), rows: classes.clone().map(row).collect() }
}
