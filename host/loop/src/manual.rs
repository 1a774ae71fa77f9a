//! Manual optimization: the model steps its optimizers, and says when schedulers move.

use anyhow::{Result, ensure};

use crate::session::Session;

impl Session<'_> {
    /// Collective, after the model's own code has run: takes in the values that it gave its
    /// optimizers, makes the moves that it asked of schedulers, and hands it the result.
    pub(crate) fn follow_model(&mut self) -> Result<()> {
        let Some(model) = self.engine.manual_optimization() else { return Ok(()) };
        let (values, moves) = model.take_moves()?;
        if !self.schedulers.is_empty() {
            let own: Vec<_> = moves.iter().map(|own| own.scheduler.as_str()).collect();
            let all = self.peers.ranks.all_gather(&serde_json::to_vec(&(&own, &values))?)?;
            ensure!(
                all.iter().all(|other| *other == all[0]),
                "step {}: the ranks have moved their schedulers differently; call step() on every rank \
                 alike, and give a scheduler only metrics that are the same on all",
                self.progress.step
            );
        }
        self.schedulers.follow(values, &moves, &mut self.progress, self.log.latest())?;
        model.set_groups(self.schedulers.groups())
    }
}
