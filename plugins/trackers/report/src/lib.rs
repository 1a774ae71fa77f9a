//! Writes `report.html`, one page with the whole run that needs no server.

mod curve;
mod page;
mod thinned;

use std::collections::BTreeMap;

use curve::Curve;
use roundpen_sdk::prelude::*;
use roundpen_support::{ExactlyOnce, NameIndex, OutputDir, Writer, values};
use thinned::Thinned;

/// The buckets of all curves together. One takes at most 75 bytes of the page.
const BUCKETS_IN_ALL: usize = 60_000;
const BUCKETS_A_CURVE: usize = 2048;

#[derive(Deserialize)]
#[serde(default)]
struct Report {
    every_seconds: f64,
    #[serde(skip)]
    state: ExactlyOnce<Dashboard>,
}

impl Default for Report {
    fn default() -> Self {
        Self { every_seconds: 2.0, state: ExactlyOnce::default() }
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
        let page = &mut self.state.writer;
        (page.name, page.id, page.every_seconds) =
            (run.name.clone(), run.id.clone(), self.every_seconds);
        self.state.start()
    }

    fn write(&mut self, records: &[Record]) -> Result {
        self.state.write(records)
    }

    fn close(&mut self) -> Result {
        self.state.close()?;
        if self.state.writer.is_stale { page::write(&self.state.writer) } else { Ok(()) }
    }
}

/// What the page shows, in bounded memory.
#[derive(Default)]
struct Content {
    names: NameIndex,
    /// By the position of the scalar's name.
    curves: Vec<Curve>,
    /// Images, histograms, tables and texts, by kind and name.
    panels: BTreeMap<(&'static str, String), Thinned<Record>>,
    /// The size of each artifact.
    artifacts: BTreeMap<String, u64>,
    config: Settings,
    first: Option<At>,
    last: At,
    status: Option<Status>,
}

/// Saves nothing, since that would cost more than the page does: each start asks for a replay.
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

impl Writer for Dashboard {
    fn is_intact(&self) -> Result<bool> {
        Ok(false)
    }

    fn reset(&mut self) -> Result {
        (self.content, self.next_write, self.is_stale) = (Content::default(), 0.0, false);
        Ok(())
    }

    fn take(&mut self, record: &Record, dir: &mut OutputDir) -> Result {
        let (content, at) = (&mut self.content, record.at);
        content.first.get_or_insert(at);
        content.last = at;
        match &record.body {
            Body::Scalars(scalars) => content.add_scalars(at, scalars),
            Body::Config(more) => values::merge(&mut content.config, more),
            Body::Image(Image { name, png, .. }) => {
                if dir.copy_once(*png, &page::image_path(at)).is_some() {
                    content.add_to_panel("images", name, record);
                }
            }
            Body::Histogram(Histogram { name, .. }) => {
                content.add_to_panel("histograms", name, record)
            }
            Body::Table(Table { name, .. }) => content.add_to_panel("tables", name, record),
            Body::Text(Text { name, .. }) => content.add_to_panel("texts", name, record),
            Body::Artifact(Artifact { name, file, .. }) => {
                content.artifacts.insert(name.clone(), file.size);
            }
            Body::Finish(status) => content.status = Some(*status),
            _ => {}
        }
        Ok(())
    }

    fn flush(&mut self, _: &mut OutputDir) -> Result {
        let began = system::now();
        self.is_stale = began < self.next_write && self.content.status.is_none();
        if !self.is_stale {
            page::write(self)?;
            // A large page is written less often: a fiftieth of one core at most.
            let pause = self.every_seconds.max(50.0 * (system::now() - began));
            let has_curves = !self.content.curves.is_empty();
            self.next_write =
                if has_curves && self.every_seconds > 0.0 { began + pause } else { 0.0 };
        }
        Ok(())
    }

    fn outputs(&self) -> Vec<String> {
        vec![page::IMAGES.into()]
    }
}

impl Content {
    fn add_scalars(&mut self, at: At, scalars: &[(String, f64)]) {
        let indices: Vec<_> = scalars.iter().map(|(name, _)| self.names.index_of(name)).collect();
        let curves = self.names.names().len();
        let most = (BUCKETS_IN_ALL / curves.max(1)).clamp(2, BUCKETS_A_CURVE);
        if self.curves.len() < curves {
            self.curves.resize_with(curves, Curve::default);
            self.curves.iter_mut().for_each(|curve| curve.shrink_to(most));
        }
        for (index, (_, value)) in indices.into_iter().zip(scalars) {
            self.curves[index].push(at.step, *value, most);
        }
    }

    fn add_to_panel(&mut self, kind: &'static str, name: &str, record: &Record) {
        self.panels.entry((kind, name.into())).or_default().push(page::shortened(record.clone()));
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
