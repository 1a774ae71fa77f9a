use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Outputs, Score, Statistic};
use serde_json::{Value, json};

use crate::config::MetricConfig;

/// One output under every name.
struct OnHost<'a>(&'a Array);

impl Outputs for OnHost<'_> {
    fn describe(&self, _: &str) -> Result<(DType, Vec<usize>)> {
        Ok((self.0.dtype(), self.0.shape().to_vec()))
    }

    fn copy(&self, _: &str) -> Result<Array> {
        Ok(self.0.clone())
    }

    fn summarize(
        &self,
        _: &str,
        dimension: usize,
        statistic: Statistic,
        truths: &[usize],
    ) -> Result<Vec<f64>> {
        let (all, width) = (self.0.to_f64(), self.0.shape()[dimension]);
        let stride: usize = self.0.shape()[dimension + 1..].iter().product();
        let one = |(sample, &truth): (usize, &usize)| {
            let first = sample / stride * stride * width + sample % stride;
            let logits: Vec<f64> =
                all[first..].iter().step_by(stride).take(width).copied().collect();
            crate::scoring::summarize(&logits, truth, statistic)
        };
        Ok(truths.iter().enumerate().map(one).collect())
    }
}

/// Scores `(output, target)` pairs, each as the share of another rank.
fn score(metrics: Value, shares: &[(Array, Array)]) -> Result<Vec<Score>> {
    let metrics: Vec<MetricConfig> = serde_json::from_value(metrics)?;
    let mut scorer = crate::scorer(&metrics, None)?;
    let mut parts = vec![scorer.take()?];
    for (output, target) in shares {
        let batch =
            Batch { rows: target.shape()[0], tensors: vec![("labels".into(), target.clone())] };
        scorer.observe(&batch, &OnHost(output))?;
        parts.push(scorer.take()?);
    }
    Ok(scorer.score(&parts)?.into_iter().map(|(_, score)| score).collect())
}

fn share(
    shape: &[usize],
    output: &[f32],
    target_shape: &[usize],
    target: &[i64],
) -> (Array, Array) {
    let output = Array::from_f32(shape.to_vec(), output).unwrap();
    (output, Array::from_i64(target_shape.to_vec(), target).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_division_of_the_rows_changes_a_bit(
        rows in prop::collection::vec((prop::array::uniform3(-3.0..3f32), 0..3i64), 1..30),
        size in 1..9usize,
    ) {
        let kinds = ["accuracy", "top-k", "precision", "recall", "f1", "auc", "perplexity", "confusion"];
        let metrics = json!(kinds.map(|kind| json!({ "kind": kind, "shift": false })));
        let cut = |size| {
            let shares = rows.chunks(size).map(|rows| {
                let (logits, targets): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
                share(&[rows.len(), 3], logits.as_flattened(), &[rows.len()], &targets)
            });
            format!("{:?}", score(metrics.clone(), &shares.collect::<Vec<_>>()).unwrap())
        };
        prop_assert_eq!(cut(size), cut(rows.len()));
    }
}

#[test]
fn outputs_are_read_by_their_shape() {
    let table = [
        (json!({}), share(&[4], &[2.0, -1.0, 0.3, 0.3], &[4, 1], &[1, 0, 1, 0]), 0.75),
        (json!({ "output": "prob" }), share(&[2, 1], &[0.3, 0.8], &[2], &[0, 1]), 1.0),
        (json!({}), share(&[1, 3, 2], &[0., 1., 0., 1., 0., 1.], &[1, 3], &[1, -100, 0]), 0.5),
        (json!({}), share(&[1, 2, 3], &[0., 0., 1., 1., 1., 0.], &[1, 3], &[1, 1, 0]), 1.0),
        (
            json!({ "shift": true }),
            share(&[1, 3, 2], &[0., 1., 1., 0., 0., 1.], &[1, 3], &[0, 1, 0]),
            1.0,
        ),
    ];
    for (mut metric, share, accuracy) in table {
        metric["kind"] = json!("accuracy");
        assert_eq!(score(json!([metric]), &[share]).unwrap(), [Score::Scalar(accuracy)]);
    }
}

#[test]
fn the_ignored_class_is_in_no_mean() {
    let logits = [0, 0, 0, 1, 1, 1, 2, 2].map(|guess| [0, 1, 2].map(|c| f32::from(c == guess)));
    let rows = share(&[8, 3], logits.as_flattened(), &[8], &[0, 0, 1, 1, 1, 1, 2, 2]);
    let metrics =
        ["recall", "precision", "f1"].map(|kind| json!({ "kind": kind, "ignore_index": 0 }));
    // From scikit-learn, with labels = [1, 2].
    let expected = [0.875, 1.0, (6.0 / 7.0 + 1.0) / 2.0].map(Score::Scalar);
    assert_eq!(score(json!(metrics), &[rows]).unwrap(), expected);
}

#[test]
fn a_nan_output_is_no_lucky_guess() {
    let scores = score(json!([{ "kind": "f1" }]), &[share(&[1, 2], &[f32::NAN; 2], &[1], &[0])]);
    assert!(matches!(scores.unwrap()[..], [Score::Scalar(value)] if value.is_nan()));
}

#[test]
fn what_does_not_fit_is_refused() {
    let three = || share(&[1, 3], &[0.0; 3], &[1], &[2]);
    let table = [
        (json!([{ "kind": "f1" }, { "kind": "f1" }]), three(), "two metrics are named \"f1\""),
        (json!([{ "kind": "f1", "average": "binary" }]), three(), "there are 3 classes"),
        (json!([{ "kind": "f1", "target": "label" }]), three(), "did you mean \"labels\""),
        (json!([{ "kind": "f1", "positive": "cat" }]), three(), "no class is named \"cat\""),
        (json!([{ "kind": "auc" }]), share(&[1, 2], &[0.0; 2], &[1], &[2]), "no class from 0 to 1"),
        (json!([{ "kind": "auc" }]), share(&[1, 2, 2], &[0.0; 4], &[1], &[0]), "do not fit"),
    ];
    for (metrics, share, cause) in table {
        let message = format!("{:#}", score(metrics, &[share]).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
}
