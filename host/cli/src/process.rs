//! What a process decides once: its device, precision and ranks.

use std::fmt::Display;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use roundpen_core::config::{Device, Precision};

/// The state that all trainers of one process share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ProcessState {
    /// Never `auto`.
    pub device: Device,
    /// The number format of forward passes.
    pub precision: Precision,
    /// Ranks on all nodes.
    pub ranks: usize,
}

static IN_FORCE: OnceLock<ProcessState> = OnceLock::new();

impl ProcessState {
    /// The state in force, once one is set.
    pub fn get() -> Option<&'static Self> {
        IN_FORCE.get()
    }

    /// Sets the state. Asking again for the same gives the same; anything else is an error.
    pub fn set(self) -> Result<&'static Self> {
        let in_force = IN_FORCE.get_or_init(|| self);
        in_force.allows(self)?;
        Ok(in_force)
    }

    fn allows(self, asked: Self) -> Result<()> {
        same("device", asked.device, self.device, "its process group and threads are bound to it")?;
        same("ranks", asked.ranks, self.ranks, "its ranks have already started and met")?;
        same("precision", asked.precision, self.precision, "its ranks agreed on it when they met")
    }
}

fn same<T: PartialEq + Display>(key: &str, asked: T, in_force: T, why: &str) -> Result<()> {
    ensure!(
        asked == in_force,
        "trainer.{key} = {asked} was asked for, but this process runs with {key} = {in_force}, which \
         cannot change: {why}. Ask for {in_force}, or use {asked} in a new process"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_state_is_set_once() {
        let first = ProcessState { device: Device::Cpu, precision: Precision::Full, ranks: 1 };
        assert!(std::ptr::eq(first.set().unwrap(), first.set().unwrap()));
        for (other, asked, in_force) in [
            (ProcessState { device: Device::Cuda, ..first }, "device = cuda", "device = cpu"),
            (ProcessState { ranks: 2, ..first }, "ranks = 2", "ranks = 1"),
            (
                ProcessState { precision: Precision::Bf16Mixed, ..first },
                "precision = bf16-mixed",
                "precision = 32",
            ),
        ] {
            let message = other.set().unwrap_err().to_string();
            for part in [asked, in_force, "cannot change", "new process"] {
                assert!(message.contains(part), "{message}");
            }
        }
        assert_eq!(ProcessState::get(), Some(&first));
    }
}
