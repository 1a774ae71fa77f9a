//! What hooks, metrics and predictions may read of the engine's tensors.

use anyhow::{Result, bail};
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Outputs, Statistic};
use roundpen_core::engine::{TensorKind, Tensors};
use roundpen_core::suggest::closest;
use tch::Tensor;

use super::window::Window;
use super::{TorchEngine, attempt, plan, scoring};
use crate::arrays::{dtype_of, shape_of, to_array};

impl TorchEngine {
    fn family(&self, kind: TensorKind) -> Vec<(&str, &Tensor)> {
        match kind {
            TensorKind::Input => self.runner.inputs.iter().collect(),
            TensorKind::Output => self.runner.outputs.iter().collect(),
            TensorKind::Weight => self.weights.all.iter().map(|w| (&*w.name, &w.tensor)).collect(),
            TensorKind::Gradient => self.windows.iter().flat_map(Window::named_gradients).collect(),
        }
    }

    /// One tensor of a family, under the first of its names.
    fn find<'a>(&'a self, kind: TensorKind, name: &str) -> Result<(&'a str, &'a Tensor)> {
        let is_parameter = matches!(kind, TensorKind::Weight | TensorKind::Gradient);
        let tied = self.weights.find(name).filter(|_| is_parameter);
        let name = tied.map_or(name, |weight| &weight.name);
        let family = self.family(kind);
        let Some(&found) = family.iter().find(|(own, _)| *own == name) else {
            let names: Vec<_> = family.iter().map(|(name, _)| *name).collect();
            let meant = closest(name, names.iter().copied());
            let meant =
                meant.map(|meant| format!("; did you mean \"{meant}\"?")).unwrap_or_default();
            let known = if names.is_empty() { "none now".into() } else { plan::some_of(&names) };
            bail!(
                "no {} \"{name}\" (there are {known}){meant}",
                format!("{kind:?}").to_lowercase()
            );
        };
        Ok(found)
    }
}

impl Outputs for TorchEngine {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        let (_, output) = self.find(TensorKind::Output, name)?;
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
        let (_, logits) = self.find(TensorKind::Output, name)?;
        attempt(|| scoring::summarize(logits, dimension, statistic, truths))
    }
}

impl Tensors for TorchEngine {
    fn list(&self, kind: TensorKind) -> Vec<(String, Vec<usize>)> {
        self.family(kind)
            .into_iter()
            .map(|(name, tensor)| (name.into(), shape_of(tensor)))
            .collect()
    }

    fn read(&self, kind: TensorKind, name: &str) -> Result<Array> {
        let (name, tensor) = self.find(kind, name)?;
        let owns = |window: &&Window| window.named_gradients().any(|(own, _)| own == name);
        attempt(|| match self.windows.iter().find(owns).filter(|_| kind == TensorKind::Gradient) {
            Some(window) => to_array(&window.mean_of(tensor)?),
            None => to_array(tensor),
        })
    }

    fn gradient_norm(&self) -> Result<Option<f64>> {
        let norms = self.windows.iter().filter_map(|window| window.mean_norm().transpose());
        attempt(|| Ok(norms.collect::<Result<Vec<_>>>()?.into_iter().reduce(f64::hypot)))
    }
}
