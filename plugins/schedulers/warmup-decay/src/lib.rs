//! Linear warm-up, an optional hold, then cosine or linear decay over the run's own length.

use roundpen_sdk::prelude::*;

/// A number of steps: `100` is a count, and `0.1` a fraction of the whole.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a count such as 100, or a fraction such as 0.1")]
enum Amount {
    Count(u64),
    Fraction(f64),
}

impl Amount {
    fn of(self, total: u64) -> u64 {
        match self {
            Self::Count(count) => count,
            // In floating point 0.07 times 100 is just above 7, which must not round up to 8.
            Self::Fraction(fraction) => {
                (fraction * total as f64 * (1.0 - 4.0 * f64::EPSILON)).ceil() as u64
            }
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Decay {
    Cosine,
    Linear,
}

#[derive(Deserialize)]
#[serde(default)]
struct WarmupDecay {
    warmup: Amount,
    hold: Amount,
    decay: Decay,
    min_ratio: f64,
    total_steps: Option<u64>,
    #[serde(skip)]
    length: u64,
    #[serde(skip)]
    position: Position,
}

impl Default for WarmupDecay {
    fn default() -> Self {
        Self {
            warmup: Amount::Fraction(0.05),
            hold: Amount::Count(0),
            decay: Decay::Cosine,
            min_ratio: 0.0,
            total_steps: None,
            length: 0,
            position: Position::default(),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Position {
    step: u64,
    rates: Vec<GroupLr>,
}

#[derive(Serialize, Deserialize)]
struct GroupLr {
    peak: f64,
    /// The learning rate that this scheduler last set. Any difference is another scheduler's
    /// change.
    last: f64,
}

impl WarmupDecay {
    /// The fraction of the peak learning rate after `step` steps.
    fn factor(&self, step: u64) -> f64 {
        let warmup = self.warmup.of(self.length);
        let decay_start = warmup.saturating_add(self.hold.of(self.length));
        if step < warmup {
            return step as f64 / warmup as f64;
        }
        let decay_steps = self.length.saturating_sub(decay_start).max(1);
        let progress = (step.saturating_sub(decay_start) as f64 / decay_steps as f64).min(1.0);
        let height = match self.decay {
            Decay::Cosine => 0.5 * (1.0 + (std::f64::consts::PI * progress).cos()),
            Decay::Linear => 1.0 - progress,
        };
        self.min_ratio + (1.0 - self.min_ratio) * height
    }

    fn apply(&mut self, groups: &mut [Group]) -> Result {
        let factor = self.factor(self.position.step);
        for (group, rate) in groups.iter_mut().zip(&mut self.position.rates) {
            // A cut by another scheduler, such as one on a plateau, lowers the rest of the curve.
            if rate.last > 0.0 {
                rate.peak *= group.lr() / rate.last;
            }
            rate.last = rate.peak * factor;
            group.set_lr(rate.last);
        }
        Ok(())
    }
}

impl Scheduler for WarmupDecay {
    fn describe(about: About) -> About {
        about
            .doc(
                "warmup",
                "Steps from 0 to the optimizer's learning rate: a count, or a fraction of the run.",
            )
            .default("warmup", 0.05)
            .doc("hold", "Steps at that learning rate: a count, or a fraction of the run.")
            .default("hold", 0)
            .doc("decay", "The shape of the decay.")
            .default("decay", "cosine")
            .doc("min_ratio", "The last learning rate, as a fraction of the optimizer's.")
            .default("min_ratio", 0.0)
            .doc("total_steps", "All three phases together; by default the run's own length.")
    }

    fn configure(&mut self) -> Result {
        for (key, amount) in [("warmup", self.warmup), ("hold", self.hold)] {
            if let Amount::Fraction(fraction) = amount {
                ensure!(
                    (0.0..=1.0).contains(&fraction),
                    "{key} is {fraction:?}; give a count such as 100, or a fraction from 0.0 to 1.0"
                );
            }
        }
        let ratio = self.min_ratio;
        ensure!((0.0..=1.0).contains(&ratio), "min_ratio is {ratio}; give a number from 0 to 1");
        ensure!(self.total_steps != Some(0), "total_steps is 0; give 1 or more");
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.position)
    }

    fn start(&mut self, plan: Plan, groups: &mut [Group]) -> Result {
        let length = self.total_steps.or(plan.scheduler_steps);
        self.length = length
            .context("this run has no known length; set total_steps, or trainer.max_steps")?;
        let before_decay = self.warmup.of(self.length).saturating_add(self.hold.of(self.length));
        if before_decay > self.length {
            let length = self.length;
            log::WARN.once(format!("warmup and hold take {before_decay} steps of {length} in all"));
        }
        // At a learning rate of 0 another scheduler's warm-up cannot be detected, so its low start
        // would become the peak.
        ensure!(
            self.factor(0) > 0.0 || groups.iter().all(|group| group.lr() == group.initial_lr()),
            "an earlier scheduler has changed the first learning rate, which this one would set to 0; \
             use one warm-up, or set warmup = 0"
        );
        let rates = groups.iter().map(|group| GroupLr { peak: group.lr(), last: group.lr() });
        self.position.rates = rates.collect();
        self.apply(groups)
    }

    fn resume(&mut self, groups: &mut [Group]) -> Result {
        // If the run's length is unchanged, the learning rates must stay the same, bit for bit.
        let factor = self.factor(self.position.step);
        let is_on_curve = self.position.rates.iter().all(|rate| rate.last == rate.peak * factor);
        if is_on_curve { Ok(()) } else { self.apply(groups) }
    }

    fn step(&mut self, _: Option<f64>, groups: &mut [Group]) -> Result {
        self.position.step += 1;
        self.apply(groups)
    }
}

export_scheduler!(WarmupDecay);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::FakeScheduler;

    use super::*;

    type Fake = FakeScheduler<WarmupDecay>;

    fn rates(fake: &mut Fake, steps: usize) -> Vec<f64> {
        let first = fake.lr();
        std::iter::once(first).chain((0..steps).map(|_| fake.step(None).unwrap())).collect()
    }

    #[test]
    fn warms_up_holds_decays_and_stays() -> Result {
        let config = json!({"warmup": 2, "hold": 0.25, "decay": "linear", "min_ratio": 0.5});
        let expected = [0.0, 4.0, 8.0, 8.0, 8.0, 7.0, 6.0, 5.0, 4.0, 4.0];
        assert_eq!(rates(&mut Fake::start(config, 8, 8.0)?, 9), expected);
        Ok(())
    }

    #[test]
    fn a_fraction_rounds_up() {
        assert_eq!([0.07, 0.071, 0.0, 1.0].map(|f| Amount::Fraction(f).of(100)), [7, 8, 0, 100]);
    }

    #[test]
    fn a_longer_plan_on_resume_gives_the_longer_curve() -> Result {
        let mut extended = Fake::start(json!({"warmup": 2}), 5, 0.1)?;
        rates(&mut extended, 5);
        extended.restart(10)?;
        let straight = rates(&mut Fake::start(json!({"warmup": 2}), 10, 0.1)?, 10);
        assert_eq!(rates(&mut extended, 5), straight[5..]);
        Ok(())
    }

    #[test]
    fn keeps_the_cut_of_another_scheduler_across_a_resume() -> Result {
        let mut fake = Fake::start(json!({"warmup": 0, "decay": "linear"}), 4, 8.0)?;
        fake.groups[0].set_lr(4.0);
        fake.restart(4)?;
        assert_eq!(rates(&mut fake, 3), [4.0, 3.0, 2.0, 1.0]);
        Ok(())
    }
}
