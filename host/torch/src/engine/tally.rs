//! Weighted sums of the model's scalars, kept on the device until they are asked for.

use anyhow::Result;
use roundpen_core::metrics::{Sum, Sums};

use super::number::Number;

#[derive(Default)]
pub struct Tally {
    /// Each name with its total and its weight.
    sums: Vec<(String, Number, Number)>,
}

impl Tally {
    pub fn add(&mut self, name: &str, value: &Number, weight: &Number) -> Result<()> {
        let weighted = value.weighted(weight)?;
        match self.sums.iter_mut().find(|(own, ..)| own == name) {
            Some((_, total, weights)) => {
                (*total, *weights) = (total.plus(&weighted)?, weights.plus(weight)?);
            }
            None => self.sums.push((name.into(), weighted, weight.clone())),
        }
        Ok(())
    }

    pub fn take(&mut self) -> Result<Sums> {
        let mut sums = Sums::default();
        for (name, total, weight) in self.sums.drain(..) {
            sums.add_sum(&name, Sum { total: total.read()?, weight: weight.read()? });
        }
        Ok(sums)
    }
}
