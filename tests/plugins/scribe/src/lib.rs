//! A hook that logs what a test tells it to, and waits where the test tells it to.

use std::collections::BTreeMap;
use std::time::Duration;

use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Scribe {
    /// Scalars to log, by step.
    scalars: BTreeMap<String, BTreeMap<String, f64>>,
    /// A text to log at step 1.
    text: Option<String>,
    /// After each of these steps N, it waits for the file `go-N` in its folder.
    wait_after: Vec<u64>,
}

impl Hook for Scribe {
    fn subscriptions(&self) -> Vec<Subscription> {
        vec![On::BatchStart.into(), On::BatchEnd.into()]
    }

    fn on_event(&mut self, event: &Event) -> Result {
        let step = event.step();
        if event.kind() == On::BatchEnd {
            if let Some(scalars) = self.scalars.get(&step.to_string()) {
                trackers()?.log_scalars(scalars.clone())?;
            }
            if let (1, Some(text)) = (step, &self.text) {
                trackers()?.log_text("note", text)?;
            }
        } else if self.wait_after.contains(&step) {
            files::replace(&format!("at-{step}"), "")?;
            while files::size(&format!("go-{step}"))?.is_none() {
                system::sleep(Duration::from_millis(20));
            }
        }
        Ok(())
    }
}

export_hook!(Scribe);
