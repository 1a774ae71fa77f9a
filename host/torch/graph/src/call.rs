//! One call of an operator, with its arguments matched to the schema once.

use std::ffi::CString;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tch::{Device, Kind};

use crate::bridge::{Operator, Parameter, Tag, Token};
use crate::names::Names;
use crate::number::Number;
use crate::schema::{Argument, Node};
use crate::value::{Operand, Value};

#[derive(Debug)]
pub struct Call {
    operator: Rc<Operator>,
    /// One whole argument for each parameter.
    tokens: Vec<Token>,
    placeholders: Vec<Placeholder>,
    /// What the string tokens point to.
    strings: Vec<CString>,
}

/// A token that is known only when the graph runs.
#[derive(Debug)]
struct Placeholder {
    token: usize,
    slot: usize,
    /// What a number must become; `None` for a tensor.
    number: Option<Numeric>,
}

#[derive(Clone, Copy, Debug)]
enum Numeric {
    Int,
    Float,
    Bool,
    Any,
}

impl Numeric {
    fn convert(self, number: Number) -> Result<Number> {
        Ok(match self {
            Self::Int => Number::Int(number.int().context("it is a float, not an integer")?),
            Self::Float => Number::Float(number.float()),
            Self::Bool => Number::Bool(number.is_true()),
            Self::Any => number,
        })
    }
}

impl Call {
    /// Matches the inputs of `node` to `parameters`, which have the types of the operator's own.
    pub fn new(
        operator: Rc<Operator>,
        parameters: &[Parameter],
        node: &Node,
        names: &mut Names,
    ) -> Result<Self> {
        ensure!(parameters.len() == operator.parameters.len(), "its schema is not as expected");
        let known = |name: &str| parameters.iter().any(|parameter| parameter.name == name);
        if let Some(input) = node.inputs.iter().find(|input| !known(&input.name)) {
            bail!(
                "it has no argument \"{}\" in this libtorch; export with the PyTorch version that trains",
                input.name
            );
        }
        let mut call =
            Self { operator, tokens: Vec::new(), placeholders: Vec::new(), strings: Vec::new() };
        for parameter in parameters {
            let Parameter { name, kind, length, has_default, .. } = parameter;
            match node.input(name) {
                Some(argument) => call
                    .push(argument, kind, *length, names)
                    .with_context(|| format!("argument \"{name}\" of type {kind}"))?,
                None if *has_default => call.tokens.push(Token::bare(Tag::Default)),
                None => bail!("argument \"{name}\" is missing"),
            }
        }
        Ok(call)
    }

    /// Adds the tokens of one argument. `length` is how often a lone number repeats to fill a list.
    fn push(
        &mut self,
        argument: &Argument,
        kind: &str,
        length: usize,
        names: &mut Names,
    ) -> Result<()> {
        let argument = argument.plain();
        let (kind, optional) = kind.strip_suffix('?').map_or((kind, false), |kind| (kind, true));
        if optional && matches!(argument, Argument::None(_)) {
            self.tokens.push(Token::bare(Tag::None));
            return Ok(());
        }
        if let Some(element) = kind.strip_suffix("[]") {
            let items: Vec<&Argument> = match argument.items() {
                Some(items) => items.iter().collect(),
                None => vec![argument; length.max(1)],
            };
            self.tokens.push(Token::list(list_tag(element)?, items.len()));
            return items.into_iter().try_for_each(|item| self.push(item, element, 0, names));
        }
        let int = |code: i8| Token::number(Number::Int(code.into()));
        let token = match (kind, argument) {
            ("ScalarType", Argument::ScalarType(dtype)) => int(dtype.code()?),
            ("Layout", Argument::Layout(n)) => int(renumber(*n, &[1, 2, 4, 5, 6, 3, 0])?),
            ("MemoryFormat", Argument::MemoryFormat(n)) => int(renumber(*n, &[0, 2, 3, 1])?),
            ("Device", Argument::Device(_) | Argument::String(_)) => Token::bare(Tag::Device),
            ("str", Argument::String(text)) => {
                self.strings.push(CString::new(text.as_str())?);
                Token::string(&self.strings[self.strings.len() - 1])
            }
            ("Scalar" | "Tensor", Argument::Complex { real, imag }) => {
                self.tokens.extend((kind == "Tensor").then(|| Token::bare(Tag::Wrapped)));
                Token::complex(real.0, imag.0)
            }
            _ => self.operand(argument, kind, names)?,
        };
        self.tokens.push(token);
        Ok(())
    }

    /// The next token, for a tensor or a number.
    fn operand(&mut self, argument: &Argument, kind: &str, names: &mut Names) -> Result<Token> {
        let mismatch = || anyhow!("the graph passes a value of another type");
        let operand = names.read(argument)?;
        let number = match (kind, names.is_tensor(operand)) {
            ("Tensor", true) => None,
            ("Tensor", false) => {
                self.tokens.push(Token::bare(Tag::Wrapped));
                Some(Numeric::Any)
            }
            ("int" | "SymInt", false) => Some(Numeric::Int),
            ("float" | "SymFloat", false) => Some(Numeric::Float),
            ("bool" | "SymBool", false) => Some(Numeric::Bool),
            ("Scalar", false) => Some(Numeric::Any),
            _ => return Err(mismatch()),
        };
        match (operand, number) {
            (Operand::Number(given), Some(wanted)) => Ok(Token::number(wanted.convert(given)?)),
            (Operand::Slot(slot), _) => {
                self.placeholders.push(Placeholder { token: self.tokens.len(), slot, number });
                Ok(Token::bare(Tag::None))
            }
            _ => Err(mismatch()),
        }
    }

    /// The slots that the call reads, with each 16-bit tensor as `float32`.
    pub fn widened(&self, slots: &[Value]) -> Result<Vec<Value<'static>>> {
        let mut widened: Vec<Value> = slots.iter().map(|_| Value::None).collect();
        for &Placeholder { slot, .. } in &self.placeholders {
            widened[slot] = match slots[slot].tensor() {
                Some(tensor) if matches!(tensor.f_kind()?, Kind::Half | Kind::BFloat16) => {
                    Value::Tensor(tensor.f_to_kind(Kind::Float)?)
                }
                _ => slots[slot].share(),
            };
        }
        Ok(widened)
    }

    /// Calls the operator on the values in `slots`. `tokens` is scratch space.
    pub fn run(
        &self,
        slots: &[Value],
        device: Device,
        tokens: &mut Vec<Token>,
        results: &mut Vec<Value<'static>>,
    ) -> Result<()> {
        tokens.clone_from(&self.tokens);
        for placeholder in &self.placeholders {
            let value = &slots[placeholder.slot];
            tokens[placeholder.token] = match placeholder.number {
                Some(wanted) => Token::number(wanted.convert(value.number()?)?),
                None => value.tensor().map_or(Token::bare(Tag::None), Token::tensor),
            };
        }
        // SAFETY: `new` laid out one whole argument for each parameter, and a placeholder takes one token
        // whatever fills it. The tensors live in `slots` and the strings in `self`.
        unsafe { self.operator.call(tokens, device, results) }
    }
}

fn list_tag(element: &str) -> Result<Tag> {
    Ok(match element {
        "Tensor" => Tag::Tensors,
        "Tensor?" => Tag::OptionalTensors,
        "int" | "SymInt" => Tag::Ints,
        "float" => Tag::Floats,
        "bool" => Tag::Bools,
        "Scalar" => Tag::Scalars,
        "str" => Tag::Strings,
        _ => bail!("such lists are not supported"),
    })
}

/// libtorch's number for a case that the schema numbers from 1.
fn renumber(case: u8, codes: &[i8]) -> Result<i8> {
    let code = codes.get(usize::from(case).wrapping_sub(1));
    code.copied().with_context(|| format!("case {case} is unknown"))
}
