//! The conditions on sizes under which a graph was traced. For other sizes, Python may take another
//! path than the graph.

use std::collections::HashMap;
use std::fmt;

use crate::expression::Expression;
use crate::schema::Range;
use crate::signature::{Input, Size};

/// Tracing takes every dynamic size to be at least this, whatever the model does.
const ASSUMED_SIZE: i64 = 2;

/// One condition, such as `x.shape[1] > 16`.
#[derive(Debug)]
pub struct Guard {
    expression: Expression,
    text: String,
    /// Whether it is only the least number of samples that the file gives, which models seldom
    /// branch on.
    pub is_least_batch_size: bool,
}

impl Guard {
    /// The guards that the trace recorded, and then the lower bounds of the inputs' dimensions.
    pub(crate) fn all(
        recorded: &[String],
        inputs: &[Input],
        ranges: &HashMap<String, Range>,
    ) -> Vec<Self> {
        let mut guards: Vec<Self> = recorded.iter().filter_map(|text| Self::new(text)).collect();
        for Input { name, shape, .. } in inputs {
            for (dimension, size) in shape.iter().enumerate() {
                let Size::Varying { formula, .. } = size else { continue };
                let Some(least) = Range::of(formula, ranges).and_then(|r| r.min_val) else {
                    continue;
                };
                let bound = Self::new(&format!("L['{name}'].size()[{dimension}] >= {least}"));
                guards.extend(bound.map(|b| Self { is_least_batch_size: dimension == 0, ..b }));
            }
        }
        guards
    }

    fn new(text: &str) -> Option<Self> {
        let expression = Expression::parse(text).filter(|e| !is_assumed_by_tracing(e))?;
        let text = text.replace("L['batch']['", "L['").replace("L['", "");
        let text = text.replace("']['", ".").replace("']", "").replace(".size()[", ".shape[");
        Some(Self { expression, text, is_least_batch_size: false })
    }

    /// The sizes that break it, in words. `size` gives an input's size in a dimension, if known.
    pub fn broken_by(&self, size: &impl Fn(&str, usize) -> Option<i64>) -> Option<String> {
        if self.expression.value(size)?.is_true() {
            return None;
        }
        let mut sizes = self.expression.sizes();
        sizes.sort_unstable();
        sizes.dedup();
        let describe = |(input, dimension)| {
            Some(format!("{input}.shape[{dimension}] is {}", size(input, dimension)?))
        };
        Some(sizes.into_iter().filter_map(describe).collect::<Vec<_>>().join(" and "))
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Whether a guard only says that some size is not 0 or 1. PyTorch's own shape functions record
/// these, in many forms, and the operators are right without them.
fn is_assumed_by_tracing(guard: &Expression) -> bool {
    use Expression::{Call, Constant, Size};
    let Call(name, _, operands) = guard else { return false };
    let is_small = |e: &Expression| matches!(e, Constant(n) if n.float() <= ASSUMED_SIZE as f64);
    let is_remainder = |e: &Expression| {
        matches!(e, Call(name, _, operands)
            if name == "_operator.mod" && matches!(operands[1], Constant(_)))
    };
    match (name.trim_start_matches("_operator."), &operands[..]) {
        ("and_", all) => all.iter().all(is_assumed_by_tracing),
        ("or_", any) => any.iter().any(is_assumed_by_tracing),
        ("ne", [Size(..), Size(..)]) => false,
        ("ne", [other, bound @ Constant(_)] | [bound @ Constant(_), other]) => {
            is_small(bound) && !is_remainder(other)
        }
        ("ne", _) => true,
        ("ge", [_, bound]) | ("le", [bound, _]) => is_small(bound),
        ("gt", [_, Constant(bound)]) | ("lt", [Constant(bound), _]) => {
            bound.float() < ASSUMED_SIZE as f64
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_are_guards_and_what_tracing_assumes_is_not() {
        for (condition, width, is_broken) in [
            ("W > 16", 8, true),
            ("W > 16", 17, false),
            ("W > 2", 2, true),
            ("W != 16", 16, true),
            ("(W % 2) != 0", 8, true),
            ("(W % 2) == 0", 1, true),
            ("W != 1", 1, false),
            ("2 <= W // 2", 2, false),
            ("4*W != W*W", 4, false),
            ("(4 % (4*W)) != 0", 1, false),
            ("W // 2 > 1 and W // 2 != 1", 2, false),
        ] {
            let guard = Guard::new(&condition.replace('W', "L['x'].size()[1]"));
            let broken = guard.and_then(|guard| guard.broken_by(&|_, _| Some(width)));
            assert_eq!(broken, is_broken.then(|| format!("x.shape[1] is {width}")), "{condition}");
        }
    }
}
