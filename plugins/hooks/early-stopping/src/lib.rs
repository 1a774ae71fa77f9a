//! Stops the run when a metric has stopped improving. The settings are Lightning's.

use roundpen_sdk::prelude::*;
use roundpen_support::{Mode, event_to_check};

#[derive(Deserialize)]
#[serde(default)]
struct EarlyStopping {
    monitor: String,
    mode: Mode,
    patience: u64,
    min_delta: f64,
    stopping_threshold: Option<f64>,
    divergence_threshold: Option<f64>,
    check_finite: bool,
    strict: bool,
    check_on_train_epoch_end: Option<bool>,
    #[serde(skip)]
    so_far: BestSoFar,
    /// The reason to stop is logged once, though the run may go on to its minimum length. This is
    /// not saved, since a stopped run that is resumed with more patience may stop again.
    #[serde(skip)]
    has_logged_stop: bool,
}

impl Default for EarlyStopping {
    fn default() -> Self {
        Self {
            monitor: "val/loss".into(),
            mode: Mode::Min,
            patience: 3,
            min_delta: 0.0,
            stopping_threshold: None,
            divergence_threshold: None,
            check_finite: true,
            strict: true,
            check_on_train_epoch_end: None,
            so_far: BestSoFar::default(),
            has_logged_stop: false,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct BestSoFar {
    /// The monitored metric and its mode. If a resumed run changes either, the count starts again.
    subject: (String, Mode),
    best: Option<f64>,
    /// The number of checks since the last improvement.
    waited: u64,
}

impl EarlyStopping {
    /// Takes the next value, and returns the reason to stop if there is one.
    fn observe(&mut self, value: f64) -> Option<String> {
        let Self { mode, so_far, .. } = self;
        if so_far.subject.0 != self.monitor || so_far.subject.1 != *mode {
            *so_far = BestSoFar { subject: (self.monitor.clone(), *mode), ..BestSoFar::default() };
        }
        if self.check_finite && !value.is_finite() {
            return Some(format!("is {value}"));
        }
        if let Some(goal) = self.stopping_threshold.filter(|t| mode.is_better(value, *t, 0.0)) {
            return Some(format!("is {value}, past the stopping threshold {goal}"));
        }
        if let Some(limit) = self.divergence_threshold.filter(|t| mode.is_better(*t, value, 0.0)) {
            return Some(format!("is {value}, past the divergence threshold {limit}"));
        }
        let best = so_far.best.unwrap_or(mode.worst());
        if mode.is_better(value, best, self.min_delta) {
            (so_far.best, so_far.waited) = (Some(value), 0);
            return None;
        }
        so_far.waited += 1;
        (so_far.waited >= self.patience)
            .then(|| format!("has not improved on {best:.6} in {} checks", so_far.waited))
    }

    fn check(&mut self, event: &Event) -> Result {
        let value = match event.require_metric(&self.monitor) {
            Err(error) if !self.strict => {
                log::WARN.once(format!("{error}; checks are left out until it appears"));
                return Ok(());
            }
            value => value?,
        };
        if let Some(reason) = self.observe(value) {
            if !std::mem::replace(&mut self.has_logged_stop, true) {
                log::info(format!("stopping at step {}: {} {reason}", event.step(), self.monitor));
            }
            event.request(Request::Stop);
        }
        Ok(())
    }
}

impl Hook for EarlyStopping {
    fn describe(about: About) -> About {
        about
            .doc("monitor", "The metric to follow.")
            .default("monitor", "val/loss")
            .doc("mode", "Whether lower or higher is better.")
            .default("mode", "min")
            .doc("patience", "Stop after this many checks in a row without improvement.")
            .default("patience", 3)
            .doc("min_delta", "An improvement must be larger than this.")
            .default("min_delta", 0.0)
            .doc("stopping_threshold", "Stop at once at a value better than this.")
            .doc("divergence_threshold", "Stop at once at a value worse than this.")
            .doc("check_finite", "Stop at once at NaN or infinity.")
            .default("check_finite", true)
            .doc("strict", "Whether a missing metric is an error, or one warning.")
            .default("strict", true)
            .doc("check_on_train_epoch_end", "Check at each epoch's end, not after each validation. The default for train/ metrics.")
    }

    fn configure(&mut self) -> Result {
        ensure!(!self.monitor.is_empty(), "monitor is empty; name a metric, such as val/loss");
        ensure!(
            self.min_delta >= 0.0,
            "min_delta is {}; give 0 or more, in either mode",
            self.min_delta
        );
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.so_far)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        let check_event = event_to_check(&self.monitor, self.check_on_train_epoch_end);
        vec![check_event.may([Request::Stop]), On::FitEnd.into()]
    }

    fn on_event(&mut self, event: &Event) -> Result {
        match event.kind() {
            On::FitEnd if self.strict && self.so_far.subject.0.is_empty() && event.epoch() > 1 => {
                log::warn(format!("never checked {}: the run did not validate", self.monitor));
                Ok(())
            }
            On::FitEnd => Ok(()),
            _ if event.is_sanity() => Ok(()),
            _ => self.check(event),
        }
    }
}

export_hook!(EarlyStopping);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::{self, FakeEvent, FakeHook};

    use super::*;

    /// The number of the first check that asks to stop, with a resume before each.
    fn stops_at(config: Value, values: &[f64]) -> Option<usize> {
        let mut hook = FakeHook::<EarlyStopping>::start(config).unwrap();
        let stops = |value: &f64| {
            hook.restart().unwrap();
            let sanity = FakeEvent::new(On::ValidationEnd, 0).number("sanity", 1);
            hook.send(sanity.metric("val/loss", -9.0)).unwrap();
            let event = FakeEvent::new(On::ValidationEnd, 1).metric("val/loss", *value);
            hook.send(event).unwrap().requests.contains(&Request::Stop)
        };
        values.iter().position(stops).map(|index| index + 1)
    }

    #[test]
    fn stops_where_the_rules_say() {
        const NAN: f64 = f64::NAN;
        for (config, values, expected) in [
            (json!({"patience": 2}), &[0.9, 0.7, 0.8, 0.8][..], Some(4)),
            (json!({"patience": 2}), &[0.9, 1.0, 0.8, 0.9], None),
            (json!({"patience": 0}), &[0.9, 0.8, 0.8], Some(3)),
            (json!({"patience": 2, "min_delta": 0.1}), &[0.9, 0.85, 0.81], Some(3)),
            (json!({"patience": 1, "mode": "max"}), &[0.1, 0.2, 0.15], Some(3)),
            (json!({"stopping_threshold": 0.5}), &[0.9, 0.5, 0.4], Some(3)),
            (json!({"divergence_threshold": 0.5, "mode": "max"}), &[0.9, 0.4], Some(2)),
            (json!({}), &[0.9, NAN], Some(2)),
            (json!({"check_finite": false, "patience": 2}), &[NAN, 0.9, NAN, NAN], Some(4)),
        ] {
            assert_eq!(stops_at(config.clone(), values), expected, "{config} {values:?}");
        }
    }

    #[test]
    fn each_attempt_says_once_why_it_stops() {
        let mut hook = FakeHook::<EarlyStopping>::start(json!({})).unwrap();
        let event = FakeEvent::new(On::ValidationEnd, 1).metric("val/loss", f64::NAN);
        for attempt in 1..=2 {
            hook.send(event.clone()).unwrap();
            hook.send(event.clone()).unwrap();
            let line = ("info", "stopping at step 1: val/loss is NaN".to_owned());
            assert_eq!(fake::logged(), vec![line; attempt]);
            hook.restart().unwrap();
        }
    }

    #[test]
    fn a_missing_metric_lists_the_others_unless_not_strict() {
        let event = || FakeEvent::new(On::ValidationEnd, 1).metric("val/acc", 1.0);
        let error = FakeHook::<EarlyStopping>::start(json!({})).unwrap().send(event()).unwrap_err();
        assert!(format!("{error:#}").contains("val/acc"));
        let mut lenient = FakeHook::<EarlyStopping>::start(json!({"strict": false})).unwrap();
        assert!(lenient.send(event()).unwrap().requests.is_empty());
    }
}
