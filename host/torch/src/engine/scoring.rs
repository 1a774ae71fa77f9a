//! Reduces logits to one number for each sample, on the device that holds them.

use anyhow::Result;
use roundpen_core::data::Statistic;
use tch::{Kind, Tensor};

/// How many logits are widened to `float64` at a time.
const CHUNK: i64 = 1 << 23;

/// See [`roundpen_core::data::Outputs::summarize`].
pub fn summarize(
    logits: &Tensor,
    dimension: usize,
    statistic: Statistic,
    truths: &[usize],
) -> Result<Vec<f64>> {
    if truths.is_empty() {
        return Ok(Vec::new());
    }
    let classes = logits.size()[dimension];
    let logits =
        logits.f_detach()?.f_movedim([dimension as i64], [-1])?.f_reshape([-1, classes])?;
    let truths: Vec<i64> = truths.iter().map(|&class| class as i64).collect();
    let truths = Tensor::f_from_slice(&truths)?.f_to_device(logits.device())?.f_view([-1, 1])?;
    let samples = (CHUNK / classes).max(1);
    let chunks = logits.f_split(samples, 0)?.into_iter().zip(truths.f_split(samples, 0)?);
    let values = chunks.map(|(logits, truths)| summarize_chunk(&logits, statistic, &truths));
    Ok(Vec::try_from(&Tensor::f_cat(&values.collect::<Result<Vec<_>>>()?, 0)?)?)
}

fn summarize_chunk(logits: &Tensor, statistic: Statistic, truths: &Tensor) -> Result<Tensor> {
    let logits = logits.f_to_kind(Kind::Double)?;
    let true_logit = logits.f_gather(1, truths, false)?;
    let values = match statistic {
        Statistic::BestClass => logits.f_argmax(1, false)?,
        Statistic::RankOfTruth => {
            let classes = Tensor::f_arange(logits.size()[1], (Kind::Int64, logits.device()))?;
            let wins_tie =
                logits.f_eq_tensor(&true_logit)?.f_logical_and(&truths.f_gt_tensor(&classes)?)?;
            let is_before = logits.f_gt_tensor(&true_logit)?.f_logical_or(&wins_tie)?;
            is_before.f_sum_dim_intlist(1, false, Kind::Int64)?
        }
        Statistic::Loss => logits.f_logsumexp([1], false)?.f_sub(&true_logit.f_view([-1])?)?,
    };
    let has_nan = logits.f_isnan()?.f_any_dim(1, false)?;
    Ok(values.f_to_kind(Kind::Double)?.f_masked_fill(&has_nan, f64::NAN)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lower_class_and_a_nan_spoils_only_its_sample() {
        let rows = [[1.0, 3.0, 3.0], [0.0, f32::NAN, 1.0], [0.0, 0.0, f32::NEG_INFINITY]];
        let logits = Tensor::from_slice(rows.as_flattened()).view([1, 3, 3]);
        for (logits, dimension) in [(logits.transpose(1, 2), 1), (logits, 2)] {
            for (statistic, expected) in [
                (Statistic::BestClass, [1.0, 0.0]),
                (Statistic::RankOfTruth, [1.0, 1.0]),
                (Statistic::Loss, [(2.0 + (-2.0f64).exp()).ln(), 2.0f64.ln()]),
            ] {
                let found = summarize(&logits, dimension, statistic, &[2, 0, 1]).unwrap();
                assert!(found[1].is_nan());
                assert!((found[0] - expected[0]).abs() + (found[2] - expected[1]).abs() < 1e-12);
            }
        }
    }
}
