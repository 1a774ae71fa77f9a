//! The names of the values in a graph, as its nodes are compiled in order.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail};

use crate::number::Number;
use crate::schema::Argument;
use crate::value::Operand;

/// The top graph's inputs, by position, whose memory a value may share.
pub type Origins = BTreeSet<usize>;

/// Gives each value a slot, and notes the step that needs it last.
#[derive(Default)]
pub struct Names<'a> {
    by_name: HashMap<&'a str, usize>,
    pub slots: Vec<Slot>,
    /// The position of the step that is being compiled.
    pub step: usize,
}

pub struct Slot {
    pub origins: Origins,
    is_tensor: bool,
    /// The step that reads it last.
    pub last_read: Option<usize>,
}

impl<'a> Names<'a> {
    /// Adds a slot, which has a name if `argument` gives it one.
    pub fn define(&mut self, argument: &'a Argument, origins: Origins) {
        let argument = argument.plain();
        if let Argument::Tensor(name) | Argument::Symbol(name) = argument {
            self.by_name.insert(name, self.slots.len());
        }
        let is_tensor = matches!(argument, Argument::Tensor(_));
        self.slots.push(Slot { origins, is_tensor, last_read: None });
    }

    /// Where the current step finds `argument`.
    pub fn read(&mut self, argument: &Argument) -> Result<Operand> {
        Ok(match argument.plain() {
            Argument::None(_) => Operand::None,
            Argument::Int(n) => Operand::Number(Number::Int(*n)),
            Argument::Float(x) => Operand::Number(Number::Float(x.0)),
            Argument::Bool(flag) => Operand::Number(Number::Bool(*flag)),
            Argument::Tensor(name) | Argument::Symbol(name) => {
                let slot = self.by_name.get(name.as_str());
                let &slot =
                    slot.with_context(|| format!("\"{name}\" is used but never computed"))?;
                self.slots[slot].last_read = Some(self.step);
                Operand::Slot(slot)
            }
            _ => bail!("it is given something that is neither a tensor nor a number"),
        })
    }

    pub fn is_tensor(&self, operand: Operand) -> bool {
        matches!(operand, Operand::Slot(slot) if self.slots[slot].is_tensor)
    }

    pub fn origins(&self, operand: Operand) -> Origins {
        match operand {
            Operand::Slot(slot) => self.slots[slot].origins.clone(),
            _ => Origins::new(),
        }
    }

    /// The origins of all tensors in `argument`.
    pub fn origins_in(&self, argument: &Argument) -> Origins {
        let slot = |item: &Argument| match item {
            Argument::Tensor(name) => self.by_name.get(name.as_str()).copied(),
            _ => None,
        };
        argument
            .flat()
            .filter_map(slot)
            .flat_map(|slot| &self.slots[slot].origins)
            .copied()
            .collect()
    }
}
