//! A compiled graph, and the loop that runs it.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tch::Device;

use crate::bridge::{Autocast, Token};
use crate::call::Call;
use crate::normalization::Normalization;
use crate::number::{Function, Number};
use crate::value::{Operand, Value};

/// Steps over numbered slots, of which the first are the inputs.
#[derive(Debug)]
pub struct Block {
    pub slots: usize,
    pub steps: Vec<Step>,
    pub outputs: Vec<Operand>,
}

#[derive(Debug)]
pub struct Step {
    pub action: Action,
    pub results: Range<usize>,
    /// The slots that no later step reads.
    pub frees: Vec<usize>,
    /// The operator and its source line, for errors.
    pub call_site: String,
}

#[derive(Debug)]
pub enum Action {
    Call(Call, Option<Normalization>),
    /// Under autocast, libtorch hands an LSTM to oneDNN in 16 bits even on a CPU that lacks them,
    /// and fails. So on the CPU it keeps full precision.
    Lstm(Call),
    Arithmetic(Function, Vec<Operand>),
    Region(Scope, Block, Vec<Operand>),
    Branch {
        test: Operand,
        yes: Block,
        no: Block,
        operands: Vec<Operand>,
    },
}

/// The Python `with` block around a region.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    Gradients(bool),
    Autocast(Autocast),
}

impl Block {
    pub fn run(&self, mut slots: Vec<Value>, device: Device) -> Result<Vec<Value<'static>>> {
        slots.resize_with(self.slots, Value::default);
        let (mut tokens, mut results) = (Vec::with_capacity(32), Vec::with_capacity(4));
        for step in &self.steps {
            step.run(&slots, device, &mut tokens, &mut results)
                .with_context(|| step.call_site.clone())?;
            for (slot, result) in step.results.clone().zip(results.drain(..)) {
                slots[slot] = result;
            }
            for &slot in &step.frees {
                slots[slot] = Value::None;
            }
        }
        Ok(read(&self.outputs, &slots))
    }
}

impl Step {
    fn run(
        &self,
        slots: &[Value],
        device: Device,
        tokens: &mut Vec<Token>,
        results: &mut Vec<Value<'static>>,
    ) -> Result<()> {
        match &self.action {
            Action::Call(call, normalization) => {
                normalization.iter().try_for_each(|normalization| normalization.check(slots))?;
                call.run(slots, device, tokens, results)?;
            }
            Action::Lstm(call) if device == Device::Cpu => {
                Autocast::OFF.around(device, |outer| {
                    let widened = outer.enabled.then(|| call.widened(slots)).transpose()?;
                    call.run(widened.as_deref().unwrap_or(slots), device, tokens, results)
                })?
            }
            Action::Lstm(call) => call.run(slots, device, tokens, results)?,
            Action::Arithmetic(function, operands) => {
                let mut numbers = [Number::Int(0); 3];
                for (number, operand) in numbers.iter_mut().zip(operands) {
                    *number = operand.read(slots).number()?;
                }
                results.push(Value::Number(function.apply(&numbers[..operands.len()])?));
            }
            Action::Region(scope, block, operands) => {
                let body = || block.run(read(operands, slots), device);
                results.extend(match scope {
                    Scope::Gradients(true) => tch::with_grad(body),
                    Scope::Gradients(false) => tch::no_grad(body),
                    Scope::Autocast(settings) => settings.around(device, |_| body()),
                }?);
            }
            Action::Branch { test, yes, no, operands } => {
                let block = if is_true(&test.read(slots))? { yes } else { no };
                results.extend(block.run(read(operands, slots), device)?);
            }
        }
        let (given, traced) = (results.len(), self.results.len());
        ensure!(
            given == traced,
            "it gave {given} results for this batch, and {traced} when traced"
        );
        Ok(())
    }
}

fn read(operands: &[Operand], slots: &[Value]) -> Vec<Value<'static>> {
    operands.iter().map(|operand| operand.read(slots)).collect()
}

fn is_true(value: &Value) -> Result<bool> {
    match value.tensor() {
        Some(tensor) => Ok(tensor.f_is_nonzero()?),
        None => Ok(value.number()?.is_true()),
    }
}
