//! Reports the lowest loss so far, and stops the run once it is below a goal.

use roundpen_sdk::prelude::*;

/// Its fields are the run file's `config`, but for those that serde skips.
#[derive(Deserialize)]
struct LowestLoss {
    goal: Option<f64>,
    #[serde(skip)]
    lowest: Option<f64>,
}

impl Hook for LowestLoss {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.lowest)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        vec![On::BatchEnd.may([Request::Report, Request::Stop])]
    }

    fn on_event(&mut self, event: &Event) -> Result {
        let Some(loss) = event.metric("train/loss").filter(|loss| loss.is_finite()) else {
            return Ok(());
        };
        let lowest = self.lowest.map_or(loss, |lowest| lowest.min(loss));
        self.lowest = Some(lowest);
        event.report("train/lowest_loss", lowest);
        if self.goal.is_some_and(|goal| lowest < goal) {
            event.request(Request::Stop);
        }
        Ok(())
    }
}

export_hook!(LowestLoss);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::{FakeEvent, FakeHook};

    use super::*;

    #[test]
    fn stops_below_the_goal() -> Result {
        let mut hook = FakeHook::<LowestLoss>::start(json!({ "goal": 0.5 }))?;
        for (step, loss, stops) in [(1, 0.9, false), (2, 0.4, true)] {
            let outcome =
                hook.send(FakeEvent::new(On::BatchEnd, step).metric("train/loss", loss))?;
            assert_eq!(outcome.requests.contains(&Request::Stop), stops);
        }
        Ok(())
    }
}
