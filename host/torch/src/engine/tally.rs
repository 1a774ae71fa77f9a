//! Weighted sums of the model's scalars, kept on the device.

use anyhow::Result;
use roundpen_core::metrics::{Sum, Sums, number};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::foreign::MANUAL_OUTCOME;

/// What the numbers of a [`Tally`] mean: the total weight, and then one total for each name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout(Vec<Column>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Column {
    name: String,
    /// The weight of the batches for which the model did not return it.
    #[serde(with = "number")]
    absent_weight: f64,
}

impl Layout {
    pub fn len(&self) -> usize {
        1 + self.0.len()
    }

    pub fn add_to(&self, sums: &mut Sums, numbers: &[f64]) {
        let Some((&weight, totals)) = numbers.split_first().filter(|(weight, _)| **weight != 0.0)
        else {
            return;
        };
        for (Column { name, absent_weight }, &total) in self.0.iter().zip(totals) {
            if name != MANUAL_OUTCOME {
                sums.add_sum(name, Sum { total, weight: weight - absent_weight });
            }
        }
    }
}

/// All scalars share one vector, so that a batch costs three kernels however many there are.
pub struct Tally {
    layout: Layout,
    /// `float64`, and never changed in place.
    numbers: Option<Tensor>,
    weight: f64,
    one: Tensor,
}

impl Tally {
    pub fn new(device: Device) -> Result<Self> {
        let one = Tensor::f_scalar_tensor(1.0, (Kind::Double, device))?;
        Ok(Self { layout: Layout::default(), numbers: None, weight: 0.0, one })
    }

    /// Adds one batch's tensors without dimensions. Without weight they count for nothing, even NaN.
    pub fn add(&mut self, scalars: &[(String, Tensor)], weight: f64) -> Result<()> {
        if weight == 0.0 {
            return Ok(());
        }
        let (columns, options) = (&mut self.layout.0, (Kind::Double, self.one.device()));
        let known = columns.len();
        for (name, _) in scalars {
            if !columns.iter().any(|column| column.name == *name) {
                columns.push(Column { name: name.clone(), absent_weight: self.weight });
            }
        }
        let mut values = vec![self.one.shallow_clone()];
        for column in columns.iter_mut() {
            values.push(match scalars.iter().find(|(name, _)| *name == column.name) {
                Some((_, value)) => value.shallow_clone(),
                None => {
                    column.absent_weight += weight;
                    self.one.f_zeros_like()?
                }
            });
        }
        let weighted = Tensor::f_stack(&values, 0)?.f_mul_scalar(weight)?;
        self.weight += weight;
        self.numbers = Some(match (self.numbers.take(), (columns.len() - known) as i64) {
            (None, _) => weighted,
            (Some(earlier), 0) => earlier.f_add(&weighted)?,
            (Some(earlier), new) => {
                Tensor::f_cat(&[earlier, Tensor::f_zeros([new], options)?], 0)?.f_add(&weighted)?
            }
        });
        Ok(())
    }

    /// Starts afresh, and gives what there was unless no batch had any weight.
    pub fn take(&mut self) -> Option<(Layout, Tensor)> {
        self.weight = 0.0;
        Some((std::mem::take(&mut self.layout), self.numbers.take()?))
    }

    /// The same as sums by name, which waits for the device.
    pub fn take_sums(&mut self) -> Result<Sums> {
        let mut sums = Sums::default();
        if let Some((layout, numbers)) = self.take() {
            layout.add_to(&mut sums, &Vec::try_from(&numbers)?);
        }
        Ok(sums)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mean_is_over_the_batches_that_have_its_name() {
        let mut tally = Tally::new(Device::Cpu).unwrap();
        for (scalars, weight) in [
            (&[("a", 1.0), ("b", 2.0)][..], 1.0),
            (&[("a", f64::NAN), ("d", 1.0)], 0.0),
            (&[("c", 7.0), ("a", 5.0)], 3.0),
        ] {
            let tensor = |value| Tensor::scalar_tensor(value, (Kind::Float, Device::Cpu));
            let scalars: Vec<_> =
                scalars.iter().map(|&(name, value)| (name.into(), tensor(value))).collect();
            tally.add(&scalars, weight).unwrap();
        }
        assert!(tally.take_sums().unwrap().means().eq([("a", 4.0), ("b", 2.0), ("c", 7.0)]));
        assert!(tally.take_sums().unwrap().is_empty());
    }
}
