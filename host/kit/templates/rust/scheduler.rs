//! Halves the rate every few steps.

use roundpen_sdk::prelude::*;

/// Its fields are the run file's `config`, but for those that serde skips.
#[derive(Deserialize)]
#[serde(default)]
struct Halve {
    every: u64,
    #[serde(skip)]
    steps: u64,
}

impl Default for Halve {
    fn default() -> Self {
        Self { every: 100, steps: 0 }
    }
}

impl Scheduler for Halve {
    fn configure(&mut self) -> Result {
        ensure!(self.every > 0, "every is 0; give 1 or more");
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.steps)
    }

    fn step(&mut self, _metric: Option<f64>, groups: &mut [Group]) -> Result {
        self.steps += 1;
        if self.steps.is_multiple_of(self.every) {
            groups.iter_mut().for_each(|group| group.set_lr(group.lr() / 2.0));
        }
        Ok(())
    }
}

export_scheduler!(Halve);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::FakeScheduler;

    use super::*;

    #[test]
    fn halves_on_time_across_a_resume() -> Result {
        let mut scheduler = FakeScheduler::<Halve>::start(json!({ "every": 2 }), 10, 1.0)?;
        assert_eq!(scheduler.step(None)?, 1.0);
        scheduler.restart(10)?;
        assert_eq!(scheduler.step(None)?, 0.5);
        Ok(())
    }
}
