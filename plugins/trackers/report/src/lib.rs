//! Writes `report.html`, one page with the whole run that needs no server.

use roundpen_report_page::{self as page, Budget, Heading, History, Panel};
use roundpen_sdk::prelude::*;
use roundpen_support::{AppendFile, ExactlyOnce, OutputDir, Writer};

/// It keeps the curves under 5 MB, since the page is written again every few seconds.
const BUDGET: Budget = Budget { buckets: 48_000, buckets_a_curve: 2048, panel_bytes: 16 << 20 };
/// The page embeds images from copies in this folder, which stay if the run's `media/` is deleted.
const IMAGES: &str = ".images/";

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
        let dashboard = &mut self.state.writer;
        (dashboard.name, dashboard.id, dashboard.every_seconds) =
            (run.name.clone(), run.id.clone(), self.every_seconds);
        self.state.start()
    }

    fn write(&mut self, records: &[Record]) -> Result {
        self.state.write(records)
    }

    fn close(&mut self) -> Result {
        self.state.close()?;
        if self.state.writer.is_stale { self.state.writer.write_page() } else { Ok(()) }
    }
}

/// Saves nothing, since that would cost more than the page does: each start asks for a replay.
#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Dashboard {
    #[serde(skip)]
    name: String,
    #[serde(skip)]
    id: String,
    #[serde(skip)]
    every_seconds: f64,
    #[serde(skip)]
    history: History,
    #[serde(skip)]
    next_write: f64,
    #[serde(skip)]
    is_stale: bool,
}

impl Default for Dashboard {
    fn default() -> Self {
        let (name, id, history) = (String::new(), String::new(), History::new(BUDGET));
        Self { name, id, every_seconds: 0.0, history, next_write: 0.0, is_stale: false }
    }
}

impl Writer for Dashboard {
    fn is_intact(&self) -> Result<bool> {
        Ok(false)
    }

    fn reset(&mut self) -> Result {
        (self.history, self.next_write, self.is_stale) = (History::new(BUDGET), 0.0, false);
        Ok(())
    }

    fn take(&mut self, record: &Record, dir: &mut OutputDir) -> Result {
        let At { seq, step, epoch, time, .. } = record.at;
        let (history, at) = (&mut self.history, page::At { step, epoch, time });
        match &record.body {
            Body::Start => history.start(at),
            Body::Config(values) => history.config(values),
            Body::Scalars(values) => {
                history.scalars(at, values.iter().map(|(name, value)| (name.as_str(), *value)));
            }
            Body::Image(Image { name, png, .. }) => {
                let copy = format!("{IMAGES}{seq}.png");
                if dir.copy_once(*png, &copy).is_some() {
                    history.panel(at, name, Panel::image(copy, png.size));
                }
            }
            Body::Histogram(Histogram { name, edges, counts, .. }) => {
                history.panel(at, name, Panel::histogram(edges, counts));
            }
            Body::Table(Table { name, columns, rows, .. }) => {
                history.panel(at, name, Panel::table(columns, rows));
            }
            Body::Text(Text { name, text, .. }) => history.panel(at, name, Panel::text(text)),
            Body::Artifact(Artifact { name, file, .. }) => history.artifact(at, name, file.size),
            Body::Rewind { .. } => history.resume(at),
            Body::Finish(status) => history.finish(at, status.name()),
            _ => {}
        }
        Ok(())
    }

    fn flush(&mut self, _: &mut OutputDir) -> Result {
        let began = system::now();
        self.is_stale = began < self.next_write && !self.history.has_ended();
        if !self.is_stale {
            self.write_page()?;
            // A large page is written less often: a fiftieth of one core at most.
            let pause = self.every_seconds.max(50.0 * (system::now() - began));
            let is_paced = self.history.has_curves() && self.every_seconds > 0.0;
            self.next_write = if is_paced { began + pause } else { 0.0 };
        }
        Ok(())
    }

    fn outputs(&self) -> Vec<String> {
        vec![IMAGES.into()]
    }
}

impl Dashboard {
    fn write_page(&self) -> Result {
        let heading = Heading { name: &self.name, id: &self.id, is_live: true };
        let runs = [self.history.render(&heading, |copy| files::read(copy).ok())];
        let mut output = AppendFile::create("report.html")?;
        for piece in page::page(&runs).flat_map(|text| text.as_bytes().chunks(1 << 20)) {
            output.pending.extend_from_slice(piece);
            output.write_if_large()?;
        }
        output.flush(&[])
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
        for step in 1..=950 {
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
        assert!((1_500_000..5_000_000).contains(&page.len()), "{}", page.len());
        assert!(page.contains(",1.234500e4"));
    }
}
