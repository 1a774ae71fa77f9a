//! Changes the settings for a trial run: `--fast-dev-run` or `--find-lr`.

use anyhow::{Result, ensure};
use roundpen_core::config::{Amount, OnNonFinite, OptimizerConfig, PluginConfig};
use roundpen_loop::CheckpointConfig;

use super::tables::RunConfig;

impl RunConfig {
    /// Cuts the run down to `batches` of each set.
    pub fn shorten_to(&mut self, batches: u64) {
        let trainer = &mut self.trainer;
        trainer.max_epochs = Some(1);
        (trainer.max_steps, trainer.max_time) = (-1, None);
        (trainer.min_epochs, trainer.min_steps, trainer.num_sanity_val_steps) = (0, 0, 0);
        trainer.limit_train_batches = Amount::Count(batches);
        trainer.limit_val_batches = Amount::Count(batches);
        trainer.limit_test_batches = Amount::Count(batches);
        (trainer.val_check_interval, trainer.check_val_every_n_epoch) = (Amount::ALL, 1);
        (trainer.log_every_n_steps, trainer.val_every_n_steps) = (1, None);
    }

    /// Makes it a sweep of the learning rate from `least` to `most` in `steps` steps, with a folder of
    /// its own, a report and no other plugin.
    pub fn sweep_learning_rate(&mut self, (least, most): (f64, f64), steps: u64) -> Result<()> {
        ensure!(
            0.0 < least && least < most && most.is_finite() && steps >= 20,
            "finding a learning rate takes 20 steps or more, from a rate above 0 up to a higher one"
        );
        self.shorten_to(0);
        let trainer = &mut self.trainer;
        (trainer.max_epochs, trainer.max_steps) = (Some(-1), steps.try_into()?);
        (trainer.limit_train_batches, trainer.test_weights) = (Amount::ALL, Default::default());
        trainer.on_non_finite = OnNonFinite::Skip;
        let sweep = |optimizer: &OptimizerConfig| PluginConfig {
            name: format!("lr-sweep-{}", optimizer.name),
            optimizer: Some(optimizer.name.clone()).filter(|_| self.optimizer.len() > 1),
            config: [("min_lr".into(), least.into()), ("max_lr".into(), most.into())]
                .into_iter()
                .collect(),
            ..PluginConfig::new("lr-sweep")
        };
        self.scheduler = self.optimizer.iter().map(sweep).collect();
        let monitor = format!("train/{}", self.optimizer[0].loss());
        let config = [("monitor".into(), monitor.into())].into_iter().collect();
        self.hook = vec![PluginConfig { config, ..PluginConfig::new("lr-finder") }];
        self.tracker = vec![PluginConfig::new("report")];
        self.checkpoint = CheckpointConfig { every_n_steps: Some(steps), ..Default::default() };
        self.ema = None;
        self.out.as_mut_os_string().push("-lr-finder");
        Ok(())
    }
}
