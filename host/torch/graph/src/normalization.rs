//! What batch and instance norm do beyond their schemas.

use anyhow::{Result, ensure};

use crate::names::Names;
use crate::schema::{Argument, Graph, Node, SymInt};
use crate::value::{Operand, Value};

/// A normalization that takes its statistics from its input.
#[derive(Debug)]
pub struct Normalization {
    input: usize,
    /// Otherwise it is instance norm, whose statistics are over one sample.
    is_batch_norm: bool,
}

impl Normalization {
    /// Whether `node` is a normalization, and if so whether it takes statistics from its input.
    pub fn uses_input_stats(node: &Node) -> Option<bool> {
        let operator = node.operator();
        let off = |flag| matches!(node.input(flag), Some(Argument::Bool(false)));
        let uses_input_stats =
            !(off("training") || off("use_input_stats") || operator.contains("_no_"));
        (operator.contains("batch_norm") || operator.contains("instance_norm"))
            .then_some(uses_input_stats)
    }

    /// If `node` is a batch norm in training mode whose input has only samples and channels: the
    /// formula of the number of samples.
    pub fn flat_batch_size<'a>(node: &Node, graph: &'a Graph) -> Option<&'a str> {
        let uses_input_stats =
            Self::uses_input_stats(node)? && node.operator().contains("batch_norm");
        let Argument::Tensor(input) = node.input("input")? else { return None };
        let sizes = &graph.tensor_values.get(input)?.sizes;
        let [SymInt::Expression { expr_str }, _channels, rest @ ..] = &sizes[..] else {
            return None;
        };
        (uses_input_stats && rest.iter().all(|size| matches!(size, SymInt::Int(1))))
            .then_some(expr_str)
    }

    pub fn of(node: &Node, names: &mut Names) -> Result<Option<Self>> {
        let (Some(true), Some(input)) = (Self::uses_input_stats(node), node.input("input")) else {
            return Ok(None);
        };
        let Operand::Slot(input) = names.read(input)? else { return Ok(None) };
        Ok(Some(Self { input, is_batch_norm: node.operator().contains("batch_norm") }))
    }

    /// PyTorch makes this check in Python. The operator itself would store NaN as the variance.
    pub fn check(&self, slots: &[Value]) -> Result<()> {
        let shape = slots[self.input].tensor().map(tch::Tensor::size).unwrap_or_default();
        let [rows, _channels, rest @ ..] = &shape[..] else { return Ok(()) };
        let one_value = rest.iter().all(|&size| size == 1);
        if self.is_batch_norm {
            ensure!(
                !one_value || *rows != 1,
                "batch norm needs more than one value per channel, but its input has shape \
                 {shape:?}. Give each rank two rows or more: set data.drop_last = true, or raise \
                 data.batch_size"
            );
        } else {
            ensure!(
                !one_value,
                "instance norm needs more than one value per channel, but its input has shape \
                 {shape:?}"
            );
        }
        Ok(())
    }
}
