//! Keeps parameter groups frozen until a step or an epoch.

use std::collections::BTreeMap;

use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Unfreeze {
    at_step: BTreeMap<String, u64>,
    at_epoch: BTreeMap<String, u64>,
}

impl Hook for Unfreeze {
    fn describe(about: About) -> About {
        about
            .doc("at_step", "Groups by name, each with the number of steps that it sits out.")
            .doc(
                "at_epoch",
                "Groups by name, each with the first epoch, from 0, in which it trains.",
            )
            .example(json!({"at_epoch": {"backbone": 1}}))
    }

    fn configure(&mut self) -> Result {
        ensure!(
            !(self.at_step.is_empty() && self.at_epoch.is_empty()),
            "no group is named; write at_step = {{ backbone = 500 }} or at_epoch = {{ backbone = 2 }}"
        );
        match self.at_step.keys().find(|group| self.at_epoch.contains_key(*group)) {
            Some(group) => bail!("\"{group}\" is in both at_step and at_epoch; keep one"),
            None => Ok(()),
        }
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        // This subscription costs a message between ranks for each batch, and only `at_step` needs
        // it.
        let each_batch = (!self.at_step.is_empty()).then_some(On::BatchEnd);
        let events = [On::FitStart, On::EpochStart].into_iter().chain(each_batch);
        events.map(|event| event.may([Request::Freeze])).collect()
    }

    fn on_event(&mut self, event: &Event) -> Result {
        for (groups, now) in [(&self.at_step, event.step()), (&self.at_epoch, event.epoch())] {
            for (group, &start) in groups {
                if now < start { event.freeze(group) } else { event.unfreeze(group) }
            }
        }
        Ok(())
    }
}

export_hook!(Unfreeze);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::{FakeEvent, FakeHook};

    use super::*;

    #[test]
    fn each_group_is_frozen_until_its_own_moment() {
        let config = json!({"at_step": {"a": 3}, "at_epoch": {"b": 1}});
        let mut hook = FakeHook::<Unfreeze>::start(config).unwrap();
        for (step, epoch, expected) in
            [(2, 0, [true, true]), (3, 0, [false, true]), (4, 1, [false; 2])]
        {
            let event = FakeEvent::new(On::BatchEnd, step).number("epoch", epoch);
            assert!(hook.send(event).unwrap().frozen.into_values().eq(expected), "step {step}");
        }
    }
}
