//! A sound scheduler, but for one common fault: that which the rule named by `breaks` must find.

use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Broken {
    breaks: String,
    every: Option<u64>,
    #[serde(skip)]
    length: u64,
    #[serde(skip)]
    steps: u64,
    #[serde(skip)]
    hoard: Vec<Vec<u8>>,
}

impl Scheduler for Broken {
    fn configure(&mut self) -> Result {
        mischief::configure_badly(&self.breaks, self.every)
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        match self.breaks.as_str() {
            "state" => return None,
            "repeatable" => self.steps += 1,
            _ => {}
        }
        Some(&mut self.steps)
    }

    fn default_monitor(&self) -> Option<String> {
        Some("val/loss".into())
    }

    fn start(&mut self, plan: Plan, groups: &mut [Group]) -> Result {
        match self.breaks.as_str() {
            "empty-run" => log::debug(plan.updates.expect("the run has a length")),
            "unicode" => log::debug(&groups[0].name()[..1]),
            _ => {}
        }
        self.length = plan.scheduler_steps.unwrap_or(100).max(1);
        Ok(())
    }

    fn resume(&mut self, _: &mut [Group]) -> Result {
        assert!(self.breaks != "new-length" || self.length <= 40, "its table has 40 rates");
        ensure!(self.breaks != "call-order" || self.steps > 0, "there is no step to resume from");
        Ok(())
    }

    fn step(&mut self, metric: Option<f64>, groups: &mut [Group]) -> Result {
        self.steps += 1;
        let left = 1.0 - self.steps as f64 / self.length as f64;
        let factor = match self.breaks.as_str() {
            "finite-rates" => left,
            "non-finite" => metric.unwrap_or(1.0),
            _ => left.max(0.0),
        };
        if self.breaks == "limits" {
            self.hoard.push(vec![1; 1 << 16]);
        }
        groups.iter_mut().for_each(|group| group.set_lr(0.1 * factor));
        Ok(())
    }
}

export_scheduler!(Broken);
