//! What a plugin keeps across a checkpoint or a restart.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Context, Result};

/// Anything that serde can write and read is a state.
///
/// It is stored as MessagePack with field names, so every `f64` comes back bit for bit, NaN and the
/// infinities included, and a later version of a plugin can add fields under `#[serde(default)]`.
pub trait State {
    /// The state as bytes.
    fn save(&self) -> Result<Vec<u8>>;

    /// Replaces the state with one that [`State::save`] gave.
    fn restore(&mut self, bytes: &[u8]) -> Result;
}

impl<T: Serialize + DeserializeOwned> State for T {
    fn save(&self) -> Result<Vec<u8>> {
        rmp_serde::to_vec_named(self).context("cannot save the state")
    }

    fn restore(&mut self, bytes: &[u8]) -> Result {
        *self = rmp_serde::from_slice(bytes).context("cannot read the saved state")?;
        Ok(())
    }
}

pub(crate) fn save(state: Option<&mut dyn State>) -> Result<Vec<u8>> {
    state.map_or(Ok(Vec::new()), |state| state.save())
}

/// Empty `bytes` come from a version of the plugin without state, and leave the state as it is.
pub(crate) fn restore(state: Option<&mut dyn State>, bytes: &[u8]) -> Result {
    state.filter(|_| !bytes.is_empty()).map_or(Ok(()), |state| state.restore(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_float_comes_back_bit_for_bit() {
        let values = vec![f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 5e-324, 0.1 + 0.2];
        let mut restored = Vec::<f64>::new();
        restored.restore(&values.save().unwrap()).unwrap();
        let bits = |values: &[f64]| values.iter().map(|v| v.to_bits()).collect::<Vec<_>>();
        assert_eq!(bits(&restored), bits(&values));
    }

    #[test]
    fn damaged_bytes_are_an_error() {
        let error = vec![1.0].restore(b"\xc1").unwrap_err();
        assert!(error.to_string().starts_with("cannot read the saved state"));
    }
}
