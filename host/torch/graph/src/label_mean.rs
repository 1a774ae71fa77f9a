//! Cross-entropy whose mean may be over something other than the samples.

use crate::names::{Names, Origins};
use crate::schema::{Argument, Node};

const MEAN_REDUCTION: i64 = 1;
const DEFAULT_IGNORE_INDEX: i64 = -100;

/// A call of `cross_entropy` or `nll_loss` that takes the mean.
#[derive(Debug)]
pub struct LabelMean {
    /// The operator and its source line.
    pub call_site: String,
    /// Whether it divides by the sum of its labels' class weights.
    pub has_class_weights: bool,
    /// The label that it leaves out.
    pub ignore_index: i64,
    /// The inputs that its labels are a view of.
    pub labels: Vec<String>,
    pub(crate) origins: Origins,
}

impl LabelMean {
    pub(crate) fn of(node: &Node, names: &Names) -> Option<Self> {
        let int = |name, default| match node.input(name) {
            Some(Argument::Int(value)) => *value,
            _ => default,
        };
        let is_loss = |name: &&str| node.operator().starts_with(name);
        ["aten.cross_entropy_loss", "aten.nll_loss"].into_iter().find(is_loss)?;
        let target = node.input("target")?;
        (int("reduction", MEAN_REDUCTION) == MEAN_REDUCTION).then(|| Self {
            call_site: node.call_site(),
            has_class_weights: matches!(
                node.input("weight").map(Argument::plain),
                Some(Argument::Tensor(_))
            ),
            ignore_index: int("ignore_index", DEFAULT_IGNORE_INDEX),
            labels: Vec::new(),
            origins: names.origins_in(target),
        })
    }
}
