//! The names and shapes of what a graph takes and returns.

use std::collections::HashMap;
use std::fmt;

use anyhow::{Context, Result};
use serde::Deserialize;
use tch::Kind;

use crate::schema::{CallSignature, Range, SymInt, TensorMeta};

/// A tensor that a graph takes from the batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    /// The name of the Python argument, or its key in a dict.
    pub name: String,
    /// The type of its elements.
    pub kind: Kind,
    /// Its dimensions.
    pub shape: Vec<Size>,
}

/// The sizes that a graph holds for, in one dimension of an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Size {
    /// Only this size.
    Fixed(i64),
    /// Any up to a bound. A lower bound is a [`Guard`](crate::Guard).
    Varying {
        /// Dimensions with the same formula must be equal.
        formula: String,
        /// The upper bound, if there is one.
        max: Option<i64>,
    },
}

impl Size {
    /// Whether the graph holds for `size`.
    pub fn admits(&self, size: i64) -> bool {
        match *self {
            Self::Fixed(fixed) => size == fixed,
            Self::Varying { max, .. } => max.is_none_or(|max| size <= max),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Varying { max: None, .. } => write!(f, "any"),
            Self::Varying { max: Some(max), .. } => write!(f, "up to {max}"),
        }
    }
}

impl Input {
    pub(crate) fn new(
        name: &str,
        meta: &TensorMeta,
        ranges: &HashMap<String, Range>,
    ) -> Result<Self> {
        let size = |size: &SymInt| match size {
            SymInt::Int(size) => Size::Fixed(*size),
            SymInt::Expression { expr_str } => {
                let max = Range::of(expr_str, ranges).and_then(|range| range.max_val);
                Size::Varying { formula: expr_str.clone(), max }
            }
        };
        let kind = meta.dtype.kind().with_context(|| format!("input \"{name}\""))?;
        Ok(Self { name: name.into(), kind, shape: meta.sizes.iter().map(size).collect() })
    }
}

/// A Python container, as `torch.utils._pytree` serializes it.
#[derive(Deserialize)]
struct Tree {
    /// `None` for a leaf.
    #[serde(rename = "type")]
    kind: Option<String>,
    /// For a mapping, a JSON text that lists its keys.
    context: serde_json::Value,
    children_spec: Vec<Tree>,
}

impl Tree {
    fn parse(text: &str) -> Result<Self> {
        let (_version, tree): (u64, Self) =
            serde_json::from_str(text).context("the description of its arguments is malformed")?;
        Ok(tree)
    }

    /// Names each leaf by the innermost key, followed by its position in any list below that.
    fn leaves(&self, name: &str, leaves: &mut Vec<String>) {
        if self.kind.is_none() {
            return leaves.push(name.to_owned());
        }
        let keys = self.keys();
        for (index, child) in self.children_spec.iter().enumerate() {
            let key = keys.get(index).cloned().unwrap_or_else(|| format!("{name}_{index}"));
            child.leaves(&key, leaves);
        }
    }

    fn keys(&self) -> Vec<String> {
        let text = self.context.as_str().unwrap_or_default();
        // A dataclass lists its fields that are set, then those that are None.
        let fields = || serde_json::from_str(text).map(|(set, _): (_, Vec<String>)| set);
        serde_json::from_str(text).or_else(|_| fields()).unwrap_or_default()
    }
}

/// A name for each flattened argument of `forward`.
pub(crate) fn input_names(signature: &CallSignature) -> Result<Vec<String>> {
    let tree = Tree::parse(&signature.in_spec)?;
    let [positional, keywords] = &tree.children_spec[..] else {
        anyhow::bail!("the description of its arguments is malformed");
    };
    let mut names = Vec::new();
    for (index, argument) in positional.children_spec.iter().enumerate() {
        let name = signature.forward_arg_names.as_ref().and_then(|names| names.get(index));
        argument.leaves(name.unwrap_or(&format!("input_{index}")), &mut names);
    }
    keywords.leaves("input", &mut names);
    Ok(names)
}

/// A name for each flattened result. A lone tensor, or a tuple's first, is the loss if it is a scalar.
pub(crate) fn output_names(
    signature: &CallSignature,
    first_is_scalar: bool,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    Tree::parse(&signature.out_spec)?.leaves("output", &mut names);
    let has_loss = names.iter().any(|name| name == "loss");
    if let Some(first) = names.first_mut().filter(|_| first_is_scalar && !has_loss)
        && (first == "output" || first == "output_0")
    {
        *first = "loss".into();
    }
    Ok(names)
}
