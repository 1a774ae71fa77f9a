//! Optimizers that live in Python. The engine still reduces, checks and clips their gradients.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use roundpen_core::array::Array;
use roundpen_core::metrics::Metrics;

use super::plan::{self, PlannedGroup};
use crate::arrays::to_tensor;
use crate::foreign::{ForeignGroup, ForeignOptimizer};
use crate::pass::NamedTensors;
use crate::weight::Weight;

pub struct Foreign {
    pub optimizer: Box<dyn ForeignOptimizer>,
    /// Each group's hyperparameters for the coming update.
    pub values: Vec<Metrics>,
}

/// As [`plan::plan`], where each optimizer has its groups already.
pub fn plan(
    optimizers: Vec<Box<dyn ForeignOptimizer>>,
    freeze: &[String],
    weights: &mut [Weight],
) -> Result<Vec<(Vec<PlannedGroup>, Option<Foreign>)>> {
    let trained = plan::freeze(freeze, weights)?;
    let mut free: HashMap<&str, usize> = trained.iter().map(|&i| (&*weights[i].name, i)).collect();
    let mut planned = Vec::new();
    for optimizer in optimizers {
        let (mut groups, mut all_values) = (Vec::new(), Vec::new());
        for ForeignGroup { name, values, parameters } in optimizer.groups()? {
            let members = parameters.iter().filter_map(|name| free.remove(&**name)).collect();
            groups.push(PlannedGroup { name, algorithm: None, rates: Default::default(), members });
            all_values.push(values);
        }
        ensure!(
            groups.iter().any(|group| !group.members.is_empty()),
            "the {} optimizer has no parameter to train: all of its own are frozen",
            optimizer.kind()
        );
        planned.push((groups, Some(Foreign { optimizer, values: all_values })));
    }
    let idle: BTreeSet<usize> = free.into_values().collect();
    plan::freeze_unassigned(&Vec::from_iter(idle), weights);
    Ok(planned)
}

impl Foreign {
    /// Restores its state. `take` gives the saved tensor of a name.
    pub fn restore(
        &self,
        mut take: impl FnMut(String) -> Result<Option<Array>>,
        rest: &[u8],
    ) -> Result<()> {
        let read = |name: String| {
            let array = take(name.clone())?.with_context(|| format!("the checkpoint lacks {name}"));
            Ok((name, to_tensor(array?)?))
        };
        let names = self.optimizer.tensor_names(rest)?.into_iter();
        self.optimizer.restore(names.map(read).collect::<Result<NamedTensors>>()?, rest)
    }
}
