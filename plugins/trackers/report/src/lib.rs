//! Writes `report.html`, one page with the whole run that needs no server.

mod curve;
mod page;
mod thinned;

use std::collections::BTreeMap;

use curve::Curve;
use roundpen_sdk::prelude::*;
use roundpen_support::{Derived, Entry, Item, View, values};
use thinned::Thinned;

/// The buckets of all curves together. One takes at most 75 bytes of the page.
const BUCKETS_IN_ALL: usize = 60_000;
const BUCKETS_A_CURVE: usize = 2048;

#[derive(Deserialize)]
#[serde(default)]
struct Report {
    every_seconds: f64,
    #[serde(skip)]
    state: Derived<Dashboard>,
}

impl Default for Report {
    fn default() -> Self {
        Self { every_seconds: 2.0, state: Derived::default() }
    }
}

impl Tracker for Report {
    fn describe(about: About) -> About {
        about
            .doc("every_seconds", "The least time between two versions of the page.")
            .default("every_seconds", 2.0)
    }

    fn configure(&mut self) -> Result {
        ensure!(
            self.every_seconds >= 0.0,
            "every_seconds is {}; give 0 or more",
            self.every_seconds
        );
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, run: &Run) -> Result {
        let view = &mut self.state.view;
        (view.name, view.id, view.every_seconds) =
            (run.name.clone(), run.id.clone(), self.every_seconds);
        self.state.start()
    }

    fn write(&mut self, records: &[Record]) -> Result {
        self.state.write(records)
    }

    fn close(&mut self) -> Result {
        let view = &self.state.view;
        if view.is_stale { page::write(view, self.state.names()) } else { Ok(()) }
    }
}

/// What the page shows, in bounded memory.
#[derive(Default)]
struct Content {
    /// By the position of the scalar's name.
    curves: Vec<Curve>,
    /// Images, histograms, tables and texts, by kind and name.
    panels: BTreeMap<(&'static str, String), Thinned<Entry>>,
    /// The size of each artifact.
    artifacts: BTreeMap<String, u64>,
    config: Settings,
    first: Option<At>,
    last: At,
    status: Option<Status>,
}

/// Saves nothing, since that would cost more than the page does: each start reads the ledger.
#[derive(Default, Serialize, Deserialize)]
struct Dashboard {
    #[serde(skip)]
    name: String,
    #[serde(skip)]
    id: String,
    #[serde(skip)]
    every_seconds: f64,
    #[serde(skip)]
    content: Content,
    #[serde(skip)]
    next_write: f64,
    #[serde(skip)]
    is_stale: bool,
}

impl View for Dashboard {
    fn wants(&self, body: &Body) -> bool {
        !matches!(body, Body::Other { .. })
    }

    fn place(&self, record: &Record) -> Option<String> {
        matches!(record.body, Body::Image(_)).then(|| format!(".images/{}.png", record.at.seq))
    }

    fn is_intact(&self) -> Result<bool> {
        Ok(false)
    }

    fn begin(&mut self, _: &[String]) -> Result {
        (self.content, self.next_write) = (Content::default(), 0.0);
        Ok(())
    }

    fn take(&mut self, entry: Entry, names: &[String]) -> Result {
        let content = &mut self.content;
        content.first.get_or_insert(entry.at);
        content.last = entry.at;
        let key = match &entry.item {
            Item::Image { name, path: Some(_), .. } => ("images", name.clone()),
            Item::Histogram(histogram) => ("histograms", histogram.name.clone()),
            Item::Table(table) => ("tables", table.name.clone()),
            Item::Text(text) => ("texts", text.name.clone()),
            other => {
                content.take(entry.at, other, names.len());
                return Ok(());
            }
        };
        content.panels.entry(key).or_default().push(page::shortened(entry));
        Ok(())
    }

    fn flush(&mut self, names: &[String]) -> Result {
        let began = system::now();
        self.is_stale = began < self.next_write && self.content.status.is_none();
        if !self.is_stale {
            page::write(self, names)?;
            // A large page is written less often: a fiftieth of one core at most.
            let pause = self.every_seconds.max(50.0 * (system::now() - began));
            let has_curves = !self.content.curves.is_empty();
            self.next_write =
                if has_curves && self.every_seconds > 0.0 { began + pause } else { 0.0 };
        }
        Ok(())
    }
}

impl Content {
    fn take(&mut self, at: At, item: &Item, curves: usize) {
        match item {
            Item::Scalars(scalars) => {
                let most = (BUCKETS_IN_ALL / curves.max(1)).clamp(2, BUCKETS_A_CURVE);
                if self.curves.len() < curves {
                    self.curves.resize_with(curves, Curve::default);
                    self.curves.iter_mut().for_each(|curve| curve.shrink_to(most));
                }
                for &(position, value) in scalars {
                    self.curves[position].push(at.step, value, most);
                }
            }
            Item::Config(more) => values::merge(&mut self.config, more),
            Item::Artifact { name, size, .. } => drop(self.artifacts.insert(name.clone(), *size)),
            Item::Finish(status) => self.status = Some(*status),
            _ => {}
        }
    }
}

export_tracker!(Report);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::FakeTracker;

    use super::*;

    #[test]
    fn many_long_curves_stay_under_five_megabytes_and_keep_their_spikes() {
        let mut report = FakeTracker::<Report>::start(json!({})).unwrap();
        // Just under the bucket count at which each curve would halve.
        for step in 1..=1190 {
            let value = |i| {
                if (step, i) == (777, 42) {
                    12345.0
                } else {
                    -1.234_567_89e-100 * (step * i) as f64
                }
            };
            let scalars = (0..100).map(|i| (format!("m{i}"), value(i))).collect();
            report.write(9_000_000 + step, [Body::Scalars(scalars)]).unwrap();
        }
        report.close().unwrap();
        let page = files::read_text("report.html").unwrap();
        assert!((3_000_000..5_000_000).contains(&page.len()), "{}", page.len());
        assert!(page.contains("9000777,1.234500e4"));
    }
}
