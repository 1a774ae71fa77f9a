//! The parameter groups that hooks have frozen.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use roundpen_core::engine::{Engine, ParameterGroup};

#[derive(Default)]
pub(crate) struct FrozenGroups {
    /// The groups that will be frozen from the next step on.
    pub wanted: BTreeSet<String>,
    /// The groups that the engine has frozen. They change only between steps.
    in_force: BTreeSet<String>,
    /// The optimizers whose groups are all frozen.
    idle: Vec<usize>,
}

impl FrozenGroups {
    pub fn record_requests(&mut self, requests: BTreeMap<String, bool>) {
        for (group, is_frozen) in requests {
            if is_frozen {
                self.wanted.insert(group)
            } else {
                self.wanted.remove(&group)
            };
        }
    }

    /// Before the first batch of the step after `step`.
    pub fn apply(
        &mut self,
        step: u64,
        groups: &[ParameterGroup],
        engine: &mut dyn Engine,
    ) -> Result<()> {
        if self.wanted == self.in_force {
            return Ok(());
        }
        let trained = || groups.iter().filter(|group| !self.wanted.contains(&group.name));
        ensure!(
            trained().next().is_some(),
            "step {step}: hooks have frozen every parameter group, which leaves nothing to train; put \
             what is to be frozen in an [[optimizer.group]] of its own"
        );
        let optimizers = groups.iter().map(|group| group.optimizer);
        self.idle =
            optimizers.filter(|&own| trained().all(|group| group.optimizer != own)).collect();
        for group in self.wanted.symmetric_difference(&self.in_force) {
            let change = if self.wanted.contains(group) { "is frozen" } else { "trains" };
            tracing::info!("after step {step}, group \"{group}\" {change}");
        }
        self.in_force.clone_from(&self.wanted);
        engine.freeze(&self.in_force)
    }

    /// Whether an optimizer has anything to train in the current step.
    pub fn has_trainable_groups(&self, optimizer: usize) -> bool {
        !self.idle.contains(&optimizer)
    }
}
