//! How far a run has come.

use serde::{Deserialize, Serialize};

/// How many things of one kind reached each stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stages {
    /// It is next; its start hooks have not run.
    pub ready: u64,
    /// Its start hooks have run.
    pub started: u64,
    /// Its work is done; its end hooks have not run.
    pub processed: u64,
    /// Its end hooks have run.
    pub completed: u64,
}

/// Stages counted in this epoch and over the whole run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    /// In this epoch.
    pub epoch: Stages,
    /// Over the whole run.
    pub total: Stages,
}

impl Counter {
    /// Counts one more at the stage that `stage` picks.
    pub fn reach(&mut self, stage: fn(&mut Stages) -> &mut u64) {
        *stage(&mut self.epoch) += 1;
        *stage(&mut self.total) += 1;
    }
}

/// The counters that hooks read and checkpoints keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Updates so far. During `before-update` the coming one is not yet counted.
    pub step: u64,
    /// The current epoch, from 0.
    pub epoch: u64,
    /// Training batches.
    pub batches: Counter,
    /// Steps of all schedulers together.
    pub scheduler_steps: Counter,
    /// Validation passes so far, not counting sanity checks.
    pub validations: u64,
}

impl Progress {
    /// A counter by its name: `step`, `epoch`, `validations`, or
    /// `{batches,scheduler-steps}.{epoch,total}.{ready,started,processed,completed}`.
    pub fn get(&self, name: &str) -> Option<u64> {
        let parts: Vec<&str> = name.split('.').collect();
        let (counter, scope, stage) = match parts[..] {
            ["step"] => return Some(self.step),
            ["epoch"] => return Some(self.epoch),
            ["validations"] => return Some(self.validations),
            ["batches", scope, stage] => (self.batches, scope, stage),
            ["scheduler-steps", scope, stage] => (self.scheduler_steps, scope, stage),
            _ => return None,
        };
        let stages = match scope {
            "epoch" => counter.epoch,
            "total" => counter.total,
            _ => return None,
        };
        match stage {
            "ready" => Some(stages.ready),
            "started" => Some(stages.started),
            "processed" => Some(stages.processed),
            "completed" => Some(stages.completed),
            _ => None,
        }
    }
}
