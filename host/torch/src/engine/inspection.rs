//! What hooks, metrics and predictions may read of the engine's tensors.

use anyhow::{Result, bail, ensure};
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Outputs, Statistic};
use roundpen_core::engine::{TensorKind, Tensors};
use roundpen_core::suggest::closest;
use tch::Tensor;

use super::accumulator::Reduced;
use super::optimizer::Optimizer;
use super::runner::Runner;
use super::weights::Weights;
use super::{plan, scoring};
use crate::arrays::{dtype_of, shape_of, to_array};
use crate::errors::attempt;

pub struct View<'a> {
    pub runner: &'a Runner,
    pub weights: &'a Weights,
    /// Between a reduction and its update.
    pub gradients: Option<(&'a Optimizer, &'a Reduced)>,
}

impl View<'_> {
    fn tensors_of(&self, kind: TensorKind) -> Vec<(&str, &Tensor)> {
        match (kind, self.gradients) {
            (TensorKind::Input, _) => self.runner.inputs.iter().collect(),
            (TensorKind::Output, _) => self.runner.outputs.iter().collect(),
            (TensorKind::Weight, _) => {
                self.weights.all.iter().map(|w| (&*w.name, &w.tensor)).collect()
            }
            (TensorKind::Gradient, None) => Vec::new(),
            (TensorKind::Gradient, Some((optimizer, reduced))) => {
                let named = optimizer.parameters.iter().zip(&reduced.gradients);
                named
                    .filter_map(|(parameter, gradient)| {
                        Some((parameter.name.as_str(), gradient.as_ref()?))
                    })
                    .collect()
            }
        }
    }

    fn find(&self, kind: TensorKind, name: &str) -> Result<&Tensor> {
        let is_parameter = matches!(kind, TensorKind::Weight | TensorKind::Gradient);
        let tied = self.weights.find(name).filter(|_| is_parameter);
        let name = tied.map_or(name, |weight| &weight.name);
        let tensors = self.tensors_of(kind);
        let Some(&(_, tensor)) = tensors.iter().find(|(other, _)| *other == name) else {
            let names: Vec<_> = tensors.iter().map(|(name, _)| *name).collect();
            let meant = closest(name, names.iter().copied());
            let meant =
                meant.map(|meant| format!("; did you mean \"{meant}\"?")).unwrap_or_default();
            let known = if names.is_empty() { "none now".into() } else { plan::some_of(&names) };
            bail!(
                "no {} \"{name}\" (there are {known}){meant}",
                format!("{kind:?}").to_lowercase()
            );
        };
        Ok(tensor)
    }
}

impl Outputs for View<'_> {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        let output = self.find(TensorKind::Output, name)?;
        Ok((dtype_of(output.f_kind()?)?, shape_of(output)))
    }

    fn copy(&self, name: &str) -> Result<Array> {
        self.read(TensorKind::Output, name)
    }

    fn summarize(
        &self,
        name: &str,
        dimension: usize,
        statistic: Statistic,
        truths: &[usize],
    ) -> Result<Vec<f64>> {
        attempt(|| {
            scoring::summarize(self.find(TensorKind::Output, name)?, dimension, statistic, truths)
        })
    }
}

impl Tensors for View<'_> {
    fn check(&self, kind: TensorKind) -> Result<()> {
        let is_parameter = matches!(kind, TensorKind::Weight | TensorKind::Gradient);
        ensure!(
            !(is_parameter && self.weights.are_sharded()),
            "with trainer.strategy = \"fsdp\" no rank holds whole weights or gradients to read"
        );
        Ok(())
    }

    fn list(&self, kind: TensorKind) -> Vec<(String, Vec<usize>)> {
        self.tensors_of(kind)
            .into_iter()
            .map(|(name, tensor)| (name.into(), shape_of(tensor)))
            .collect()
    }

    fn read(&self, kind: TensorKind, name: &str) -> Result<Array> {
        let tensor = self.find(kind, name)?;
        attempt(|| match self.gradients.filter(|_| kind == TensorKind::Gradient) {
            Some((_, reduced)) => to_array(&reduced.mean_of(tensor)?),
            None => to_array(tensor),
        })
    }

    fn gradient_norm(&self) -> Result<Option<f64>> {
        attempt(|| self.gradients.map(|(_, reduced)| reduced.mean_norm()).transpose())
    }
}
