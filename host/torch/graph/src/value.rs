//! What flows along a graph's edges.

use anyhow::{Result, bail};
use tch::Tensor;

use crate::number::Number;

/// The content of one slot while a graph runs.
#[derive(Debug, Default)]
pub enum Value<'a> {
    #[default]
    None,
    Tensor(Tensor),
    /// A weight or an input, which costs nothing to pass in.
    Borrowed(&'a Tensor),
    Number(Number),
}

impl Value<'_> {
    pub fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Borrowed(tensor) => Some(tensor),
            Self::None | Self::Number(_) => None,
        }
    }

    pub fn number(&self) -> Result<Number> {
        match self {
            Self::Number(number) => Ok(*number),
            _ => bail!("a value is not the number that the graph takes it for"),
        }
    }

    /// The same value, with a reference of its own to any tensor.
    pub fn share(&self) -> Value<'static> {
        match self {
            Self::None => Value::None,
            Self::Number(number) => Value::Number(*number),
            Self::Tensor(tensor) => Value::Tensor(tensor.shallow_clone()),
            Self::Borrowed(tensor) => Value::Tensor(tensor.shallow_clone()),
        }
    }
}

/// Where a step finds one of its values.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    None,
    Number(Number),
    Slot(usize),
}

impl Operand {
    pub fn read(self, slots: &[Value]) -> Value<'static> {
        match self {
            Self::None => Value::None,
            Self::Number(number) => Value::Number(number),
            Self::Slot(slot) => slots[slot].share(),
        }
    }
}
