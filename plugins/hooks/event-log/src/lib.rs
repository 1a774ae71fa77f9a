//! Writes each event to `events.txt`, to show their order.

use roundpen_sdk::prelude::*;

const FILE: &str = "events.txt";

#[derive(Default, Deserialize)]
#[serde(default)]
struct EventLog {
    all_events: bool,
    /// The file's length. A resumed run truncates the file to it.
    #[serde(skip)]
    length: u64,
    #[serde(skip)]
    is_truncated: bool,
}

impl Hook for EventLog {
    fn describe(about: About) -> About {
        about
            .doc("all_events", "Add checkpoint-saved, checkpoint-loaded and failure.")
            .default("all_events", false)
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.length)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        let is_extra = |on| matches!(on, On::CheckpointSaved | On::CheckpointLoaded | On::Failure);
        On::ALL
            .iter()
            .copied()
            .filter(|on| self.all_events || !is_extra(*on))
            .map(Into::into)
            .collect()
    }

    fn on_event(&mut self, event: &Event) -> Result {
        // Not in `start`, which comes before the state is restored.
        if !std::mem::replace(&mut self.is_truncated, true) {
            files::truncate(FILE, self.length)?;
            self.length = files::size(FILE)?.unwrap_or(0);
        }
        let line = format_event(event) + "\n";
        self.length += line.len() as u64;
        files::append(FILE, line)
    }
}

fn format_event(event: &Event) -> String {
    let (name, batch) = (event.kind().name(), || event.batch().unwrap_or(0));
    match event.kind() {
        On::EpochStart | On::EpochEnd => format!("{name} {}", event.epoch()),
        On::BatchStart | On::BatchEnd => {
            let split = event.split().map(|split| format!(" split={split}")).unwrap_or_default();
            format!("{name} {} {}{split}", event.epoch(), batch())
        }
        On::ValidationBatch | On::TestBatch => {
            format!("{name} {} {}", event.number("set").unwrap_or(0), batch())
        }
        On::BeforeUpdate => {
            let lr = event.rates("lr").first().map_or(f64::NAN, |(_, lr)| *lr);
            format!("optimizer-step {} lr={}", event.step() + 1, python_repr(lr))
        }
        On::CheckpointSaved | On::CheckpointLoaded => {
            format!("{name} {}", event.checkpoint().unwrap_or_default())
        }
        On::Failure => {
            format!("{name} {}", event.text("error").unwrap_or_default().replace('\n', " "))
        }
        _ => name.into(),
    }
}

/// Rust's `{:?}` chooses digits and notation as Python does, but writes exponents more briefly.
fn python_repr(value: f64) -> String {
    let text = format!("{value:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

export_hook!(EventLog);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::{FakeEvent, FakeHook};

    use super::*;

    #[test]
    fn learning_rates_read_as_in_python() {
        let rates = [0.5, 1.0, 0.0, 1e-4, 1e-5, 3.0517578125e-5, 1e15, 1e16, 1e-100];
        let python = "0.5 1.0 0.0 0.0001 1e-05 3.0517578125e-05 1000000000000000.0 1e+16 1e-100";
        assert_eq!(rates.map(python_repr).join(" "), python);
    }

    #[test]
    fn a_resume_drops_the_lines_after_the_checkpoint() {
        let mut hook = FakeHook::<EventLog>::start(json!({})).unwrap();
        hook.send(FakeEvent::new(On::BeforeUpdate, 0).lr(0.5)).unwrap();
        files::append(FILE, "lost\n").unwrap();
        hook.restart().unwrap();
        hook.send(FakeEvent::new(On::ValidationBatch, 1).number("set", 1).number("batch", 2))
            .unwrap();
        let lines = "optimizer-step 1 lr=0.5\nvalidation-batch 1 2\n";
        assert_eq!(files::read_text(FILE).unwrap(), lines);
    }
}
