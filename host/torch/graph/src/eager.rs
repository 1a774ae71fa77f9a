//! Calls one ATen operator by its name. That reaches every operator and every argument, which the
//! bridge's few functions of `tch` do not.

use anyhow::{Context, Result, ensure};
use tch::Tensor;

use crate::bridge::{Operator, Tag, Token};
use crate::number::Number;
use crate::value::Value;

/// What an operator can be given besides its tensor.
#[derive(Clone, Copy)]
pub struct Argument<'a>(Token, std::marker::PhantomData<&'a Tensor>);

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(Token::tensor(tensor), Default::default())
    }
}

impl From<f64> for Argument<'_> {
    fn from(number: f64) -> Self {
        Self(Token::number(Number::Float(number)), Default::default())
    }
}

/// Calls an operator such as `lerp_.Scalar` on `tensor`. The `arguments` come in the order of its
/// schema, and the rest have their defaults.
pub fn aten(name: &str, tensor: &Tensor, arguments: &[Argument<'_>]) -> Result<Tensor> {
    let (base, overload) = name.split_once('.').unwrap_or((name, ""));
    let operator = Operator::find(&format!("aten::{base}"), overload)?
        .with_context(|| format!("this libtorch has no operator {name}"))?;
    let mut tokens = vec![Token::tensor(tensor)];
    tokens.extend(arguments.iter().map(|argument| argument.0));
    ensure!(tokens.len() <= operator.parameters.len(), "{name} takes fewer arguments");
    tokens.resize(operator.parameters.len(), Token::bare(Tag::Default));
    let mut results = Vec::new();
    // SAFETY: there is a token for each parameter, and the tensors are borrowed for the call.
    unsafe { operator.call(&tokens, tensor.device(), &mut results) }?;
    match results.into_iter().next() {
        Some(Value::Tensor(result)) => Ok(result),
        _ => anyhow::bail!("{name} gives no tensor"),
    }
}
