//! The made-up tensors that a hook may read during a check.

use anyhow::{Result, bail};
use roundpen_core::array::Array;
use roundpen_core::engine::{TensorKind, Tensors};

/// A linear classifier with a batch of four images.
pub struct Model {
    pub has_gradients: bool,
    /// If set, every floating-point element has this value.
    pub forced_value: Option<f64>,
}

impl Tensors for Model {
    fn list(&self, kind: TensorKind) -> Vec<(String, Vec<usize>)> {
        match kind {
            TensorKind::Input => vec![("x".into(), vec![4, 1, 8, 8]), ("y".into(), vec![4])],
            TensorKind::Output => vec![("logits".into(), vec![4, 3])],
            TensorKind::Gradient if !self.has_gradients => Vec::new(),
            _ => vec![("head.weight".into(), vec![3, 64]), ("head.bias".into(), vec![3])],
        }
    }

    fn read(&self, kind: TensorKind, name: &str) -> Result<Array> {
        let known = self.list(kind);
        let Some((_, shape)) = known.iter().find(|(listed, _)| listed == name) else {
            let names: Vec<&str> = known.iter().map(|(name, _)| name.as_str()).collect();
            bail!("no tensor \"{name}\"; the check's model has {}", names.join(", "));
        };
        if name == "y" {
            return Array::from_i64(shape.clone(), &[0, 1, 2, 0]);
        }
        let value = |index| self.forced_value.unwrap_or((index as f64).sin()) as f32;
        let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(value).collect();
        Array::from_f32(shape.clone(), &values)
    }

    fn gradient_norm(&self) -> Result<Option<f64>> {
        Ok(self.has_gradients.then(|| self.forced_value.map_or(1.0, f64::abs)))
    }
}
