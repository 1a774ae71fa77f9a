//! Scalars that need not be read: on a GPU, reading one waits for all the work before it.

use anyhow::Result;
use tch::{Device, Kind, TchError, Tensor};

/// Where an engine computes.
#[derive(Clone, Copy)]
pub struct Placement {
    pub device: Device,
    /// Whether work is queued there, so that reading a number waits for it.
    pub is_asynchronous: bool,
}

impl Placement {
    /// The device, if reading from it would wait.
    pub fn queued(self) -> Option<Device> {
        self.is_asynchronous.then_some(self.device)
    }
}

/// A number that the host knows, or one that a device will compute. The engine's arithmetic is
/// written once, for both.
#[derive(Debug)]
pub enum Number {
    Known(f64),
    /// A `float64` tensor without dimensions, which nothing changes in place.
    Queued(Tensor),
}

impl Clone for Number {
    fn clone(&self) -> Self {
        match self {
            Self::Known(value) => Self::Known(*value),
            Self::Queued(tensor) => Self::Queued(tensor.shallow_clone()),
        }
    }
}

impl Default for Number {
    fn default() -> Self {
        Self::ZERO
    }
}

impl Number {
    pub const ZERO: Self = Self::Known(0.0);
    pub const ONE: Self = Self::Known(1.0);

    /// The value that a tensor without dimensions has now. If `queued`, it stays on its device.
    pub fn of(tensor: &Tensor, queued: Option<Device>) -> Result<Self> {
        Ok(match queued {
            Some(device) if tensor.device() == device => {
                Self::Queued(tensor.f_detach()?.f_to_dtype(Kind::Double, false, true)?)
            }
            _ => Self::Known(tensor.f_double_value(&[])?),
        })
    }

    /// The value, which may mean waiting for the device.
    pub fn read(&self) -> Result<f64> {
        match self {
            Self::Known(value) => Ok(*value),
            Self::Queued(tensor) => Ok(tensor.f_double_value(&[])?),
        }
    }

    /// Whether the host knows it to be `value`.
    pub fn is(&self, value: f64) -> bool {
        matches!(self, Self::Known(own) if *own == value)
    }

    pub fn tensor(&self, kind: Kind, device: Device) -> Result<Tensor> {
        Ok(match self {
            Self::Known(value) => Tensor::f_scalar_tensor(*value, (kind, device))?,
            Self::Queued(tensor) => tensor.f_to_kind(kind)?,
        })
    }

    pub fn plus(&self, other: &Self) -> Result<Self> {
        self.with(other, |a, b| a + b, Tensor::f_add)
    }

    pub fn times(&self, other: &Self) -> Result<Self> {
        self.with(other, |a, b| a * b, Tensor::f_mul)
    }

    pub fn over(&self, other: &Self) -> Result<Self> {
        self.with(other, |a, b| a / b, Tensor::f_div)
    }

    /// The larger of the two; if one is NaN, the other.
    pub fn max(&self, other: &Self) -> Result<Self> {
        self.with(other, f64::max, Tensor::f_fmax)
    }

    /// The product, except that it is 0 where `weight` is, even for NaN.
    pub fn weighted(&self, weight: &Self) -> Result<Self> {
        let queued = |value: &Tensor, weight: &Tensor| {
            value.f_mul(weight)?.f_masked_fill(&weight.f_eq(0)?, 0)
        };
        self.with(weight, |value, weight| if weight == 0.0 { 0.0 } else { value * weight }, queued)
    }

    /// 1 if it is NaN or infinite, and otherwise 0.
    pub fn non_finite(&self) -> Result<Self> {
        self.flag(|value| !value.is_finite(), |tensor| tensor.f_isfinite()?.f_logical_not())
    }

    /// 1 if it is 0, and otherwise 0.
    pub fn zero(&self) -> Result<Self> {
        self.flag(|value| value == 0.0, |tensor| tensor.f_eq(0))
    }

    fn flag(
        &self,
        known: fn(f64) -> bool,
        queued: fn(&Tensor) -> Result<Tensor, TchError>,
    ) -> Result<Self> {
        Ok(match self {
            Self::Known(value) => Self::Known(known(*value).into()),
            Self::Queued(tensor) => Self::Queued(queued(tensor)?.f_to_kind(Kind::Double)?),
        })
    }

    fn with(
        &self,
        other: &Self,
        known: fn(f64, f64) -> f64,
        queued: fn(&Tensor, &Tensor) -> Result<Tensor, TchError>,
    ) -> Result<Self> {
        Ok(match (self, other) {
            (Self::Known(a), Self::Known(b)) => Self::Known(known(*a, *b)),
            (Self::Queued(tensor), _) | (_, Self::Queued(tensor)) => {
                let side = |number: &Self| number.tensor(Kind::Double, tensor.device());
                Self::Queued(queued(&side(self)?, &side(other)?)?)
            }
        })
    }
}
