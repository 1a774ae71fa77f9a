//! Checks the data's sizes against the conditions under which a graph was traced.

use anyhow::{Result, bail};
use roundpen_core::logging::LogMemory;
use roundpen_graph::{Mode, Module};

/// The sizes of each of a graph's inputs, as far as they are known.
pub type Shapes = Vec<Vec<Option<i64>>>;

#[derive(Default)]
pub struct GuardCheck {
    /// Evaluating guards is slow beside a small step, and most batches are shaped like the last.
    latest: Option<(Mode, Shapes)>,
    warned: LogMemory,
}

impl GuardCheck {
    /// Refuses sizes for which PyTorch would refuse a file of `torch.export.save`. `roundpen.export`
    /// has warned that its graphs take one path for every size, so for them this only warns again.
    pub fn check(&mut self, module: &Module, mode: Mode, shapes: Shapes) -> Result<()> {
        if self.latest.as_ref().is_some_and(|latest| latest.0 == mode && latest.1 == shapes) {
            return Ok(());
        }
        let size = |name: &str, dimension: usize| {
            let input = module.inputs(mode).iter().position(|input| input.name == name)?;
            *shapes.get(input)?.get(dimension)?
        };
        for guard in module.guards(mode) {
            let Some(sizes) = guard.broken_by(&size) else { continue };
            let message = format!(
                "the graph was traced where {guard}, but {sizes}, and Python may take another path \
                 there; export with an example of the data's size, write the branch with \
                 torch.cond, or train the model as it is under roundpen.Trainer"
            );
            if module.has_one_graph() && !guard.is_least_batch_size {
                bail!(message);
            }
            if self.warned.once(()) {
                tracing::warn!(audience = "all", "{message}");
            }
        }
        self.latest = Some((mode, shapes));
        Ok(())
    }
}
