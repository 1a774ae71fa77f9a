//! Raises the learning rate by the same factor in every step, for the hook `lr-finder`.

use roundpen_sdk::prelude::*;

#[derive(Deserialize)]
#[serde(default)]
struct Sweep {
    min_lr: f64,
    max_lr: f64,
    #[serde(skip)]
    length: u64,
    #[serde(skip)]
    step: u64,
}

impl Default for Sweep {
    fn default() -> Self {
        Self { min_lr: 1e-8, max_lr: 1.0, length: 0, step: 0 }
    }
}

impl Sweep {
    fn apply(&self, groups: &mut [Group]) -> Result {
        let progress = (self.step as f64 / self.length.saturating_sub(1).max(1) as f64).min(1.0);
        let lr = self.min_lr * (self.max_lr / self.min_lr).powf(progress);
        groups.iter_mut().for_each(|group| group.set_lr(lr));
        Ok(())
    }
}

impl Scheduler for Sweep {
    fn describe(about: About) -> About {
        about
            .doc("min_lr", "The learning rate of the first step, in every group.")
            .default("min_lr", 1e-8)
            .doc("max_lr", "The learning rate of the run's last step.")
            .default("max_lr", 1.0)
    }

    fn configure(&mut self) -> Result {
        let Self { min_lr, max_lr, .. } = *self;
        ensure!(0.0 < min_lr && min_lr < max_lr, "min_lr must be above 0 and below max_lr");
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.step)
    }

    fn start(&mut self, plan: Plan, groups: &mut [Group]) -> Result {
        self.length =
            plan.scheduler_steps.context("the run has no known length; set trainer.max_steps")?;
        self.apply(groups)
    }

    fn resume(&mut self, groups: &mut [Group]) -> Result {
        self.apply(groups)
    }

    fn step(&mut self, _: Option<f64>, groups: &mut [Group]) -> Result {
        self.step += 1;
        self.apply(groups)
    }
}

export_scheduler!(Sweep);
