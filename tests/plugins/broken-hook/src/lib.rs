//! A sound hook, but for one common fault: that which the rule named by `breaks` must find.

use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Broken {
    breaks: String,
    every: Option<u64>,
    #[serde(skip)]
    losses: Vec<f64>,
}

impl Broken {
    fn batch_end(&mut self, event: &Event) -> Result {
        self.losses.push(event.require_metric("train/loss")?);
        let metrics = event.metrics();
        match self.breaks.as_str() {
            "declared-requests" if event.step() == 5 => event.request(Request::Stop),
            "non-finite" => self.losses.sort_by(|a, b| a.partial_cmp(b).expect("a NaN")),
            "unicode" => metrics.iter().for_each(|(name, _)| log::trace(&name[..1])),
            "long-names" => {
                trackers()?
                    .log_scalars(metrics.iter().map(|(name, v)| (format!("{name}_ema"), *v)))?;
            }
            "many-keys" => ensure!(metrics.len() <= 256, "its table has room for 256 metrics"),
            "no-op-handle" if !trackers()?.is_active() => return Ok(()),
            "limits" => (0..5).for_each(|line| log::info(format!("chatter {line}"))),
            "grants" => drop(event.shapes(Family::Weight)),
            _ => {}
        }
        event.report("seen", self.losses.len() as f64);
        Ok(())
    }
}

impl Hook for Broken {
    fn configure(&mut self) -> Result {
        mischief::configure_badly(&self.breaks, self.every)
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        (self.breaks != "state").then_some(&mut self.losses)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        let watched = [On::ValidationEnd, On::FitEnd, On::Failure].map(Subscription::from);
        [&watched[..], &[On::BatchEnd.may([Request::Report])]].concat()
    }

    fn on_event(&mut self, event: &Event) -> Result {
        match (event.kind(), self.breaks.as_str()) {
            (On::BatchEnd, _) => self.batch_end(event)?,
            // It forgets the sanity pass.
            (On::ValidationEnd, "call-order") => log::debug(event.require_metric("val/loss")?),
            (On::FitEnd, "empty-run") | (On::Failure, "failed-run") => log::debug(self.losses[0]),
            _ => {}
        }
        Ok(())
    }
}

export_hook!(Broken);
