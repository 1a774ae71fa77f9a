//! Skips an update whose loss or gradient norm is far above the recent ones.

use std::collections::{BTreeMap, VecDeque};

use roundpen_sdk::prelude::*;

#[derive(Deserialize)]
#[serde(default)]
struct SpikeGuard {
    loss: bool,
    gradient_norm: bool,
    window: usize,
    warmup: usize,
    threshold: f64,
    min_ratio: f64,
    max_skips: u64,
    #[serde(skip)]
    state: Saved,
}

impl Default for SpikeGuard {
    fn default() -> Self {
        Self {
            loss: true,
            gradient_norm: true,
            window: 100,
            warmup: 20,
            threshold: 10.0,
            min_ratio: 2.0,
            max_skips: 5,
            state: Saved::default(),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    skipped: u64,
    /// By the optimizer's position.
    recent: BTreeMap<u64, Recent>,
}

#[derive(Default, Serialize, Deserialize)]
struct Recent {
    /// The losses and the gradient norms of the updates that were let through.
    values: [VecDeque<f64>; 2],
    skips_in_a_row: u64,
}

fn median(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}

impl SpikeGuard {
    /// The median of `recent`, if `value` is an outlier above it. It uses the median absolute
    /// deviation, since one spike would move the mean and the variance.
    fn median_if_outlier(&self, value: f64, recent: &VecDeque<f64>) -> Option<f64> {
        if recent.len() < self.warmup {
            return None;
        }
        let mut values: Vec<f64> = recent.iter().copied().collect();
        let usual = median(&mut values);
        // Nearly every value returns here, which saves computing the second median.
        if value <= usual + (self.min_ratio - 1.0) * usual.abs() {
            return None;
        }
        values.iter_mut().for_each(|value| *value = (*value - usual).abs());
        // The factor makes this the standard deviation of normally distributed values.
        let deviation = 1.4826 * median(&mut values);
        (value > usual + self.threshold * deviation).then_some(usual)
    }

    /// Takes the next loss and gradient norm, and returns the reason to skip if there is one.
    fn observe(&self, recent: &mut Recent, values: [Option<f64>; 2]) -> Option<String> {
        let watched = || (0..2).filter_map(|i| Some((i, ["loss", "gradient norm"][i], values[i]?)));
        if let Some((_, name, value)) = watched().find(|(_, _, value)| !value.is_finite()) {
            return Some(format!("the {name} is {value}"));
        }
        let spike = watched().find_map(|(i, name, value)| {
            let usual = self.median_if_outlier(value, &recent.values[i])?;
            Some(format!("the {name} is {value:.4e}, against a median of {usual:.4e}"))
        });
        if spike.is_some() {
            if recent.skips_in_a_row < self.max_skips {
                recent.skips_in_a_row += 1;
                return spike;
            }
            // After `max_skips` skips in a row this is the new level, so the warm-up starts again.
            *recent = Recent::default();
        }
        recent.skips_in_a_row = 0;
        for (i, _, value) in watched() {
            let values = &mut recent.values[i];
            values.push_back(value);
            values.drain(..values.len().saturating_sub(self.window));
        }
        None
    }
}

impl Hook for SpikeGuard {
    fn describe(about: About) -> About {
        about
            .doc("loss", "Watch train/loss.")
            .default("loss", true)
            .doc("gradient_norm", "Watch the norm of all gradients, before clipping.")
            .default("gradient_norm", true)
            .doc("window", "How many recent updates a value is compared with.")
            .default("window", 100)
            .doc("warmup", "How many updates must be seen before one is skipped.")
            .default("warmup", 20)
            .doc("threshold", "A spike is this many robust standard deviations above the median.")
            .default("threshold", 10.0)
            .doc("min_ratio", "A spike is also this many times the median.")
            .default("min_ratio", 2.0)
            .doc("max_skips", "After this many skips in a row, the level counts as the new normal.")
            .default("max_skips", 5)
    }

    fn configure(&mut self) -> Result {
        let Self { window, warmup, threshold, min_ratio, .. } = *self;
        ensure!(
            self.loss || self.gradient_norm,
            "loss and gradient_norm are both false; set one to true"
        );
        ensure!((3..=100_000).contains(&window), "window is {window}; give 3 to 100000");
        ensure!(
            (3..=window).contains(&warmup),
            "warmup is {warmup}; give 3 to {window}, the window"
        );
        ensure!(threshold > 0.0, "threshold is {threshold}; give more than 0");
        ensure!(min_ratio >= 1.0, "min_ratio is {min_ratio}; give 1 or more");
        ensure!(self.max_skips > 0, "max_skips is 0; give 1 or more");
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        vec![On::BeforeUpdate.may([Request::SkipUpdate, Request::Report])]
    }

    fn on_event(&mut self, event: &Event) -> Result {
        let loss = if self.loss { event.metric("train/loss") } else { None };
        let norm = if self.gradient_norm { event.gradient_norm()? } else { None };
        let optimizer = event.number("optimizer").unwrap_or(0);
        let mut recent = std::mem::take(self.state.recent.entry(optimizer).or_default());
        let reason = self.observe(&mut recent, [loss, norm]);
        self.state.recent.insert(optimizer, recent);
        if let Some(reason) = reason {
            self.state.skipped += 1;
            log::warn(format!("skipping update {}: {reason}", event.step() + 1));
            event.request(Request::SkipUpdate);
            event.report("spike-guard/skipped", self.state.skipped as f64);
        }
        Ok(())
    }
}

export_hook!(SpikeGuard);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::{FakeEvent, FakeHook};

    use super::*;

    /// Which of the `later` losses and norms are skipped after 30 calm updates, with a resume before each.
    fn skipped(config: Value, later: &[(f64, f64)]) -> Vec<usize> {
        let mut hook = FakeHook::<SpikeGuard>::start(config).unwrap();
        let calm = (0..30).map(|i| (1.0 + f64::from(i % 3) / 100.0, 5.0));
        let mut skipped = Vec::new();
        for (index, (loss, norm)) in calm.chain(later.iter().copied()).enumerate() {
            hook.restart().unwrap();
            let event = FakeEvent::new(On::BeforeUpdate, 0).metric("train/loss", loss);
            if hook.send(event.gradient_norm(norm)).unwrap().requests.contains(&Request::SkipUpdate)
            {
                skipped.push(index - 30);
            }
        }
        skipped
    }

    #[test]
    fn skips_spikes_alone() {
        let mixed = [(1.5, 6.0), (9.0, 5.0), (0.01, 0.1), (1.0, 50.0), (f64::NAN, 5.0), (1.0, 5.0)];
        assert_eq!(skipped(json!({}), &mixed), [1, 3, 4]);
        assert_eq!(skipped(json!({"gradient_norm": false}), &mixed), [1, 4]);
        assert_eq!(skipped(json!({"warmup": 50}), &mixed), [4]);
        assert_eq!(skipped(json!({"max_skips": 2}), &[(9.0, 5.0); 40]), [0, 1]);
    }
}
