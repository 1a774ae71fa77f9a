//! The one handle through which every rank logs.

use std::io::Read;
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::record::{Artifact, Body, Histogram, Image, Table};
use crate::metrics::Metrics;
use crate::run::RunInfo;
use crate::suggest;

/// The step and epoch that a user's own loop gives a record. `None` keeps the previous value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct At {
    /// The step.
    pub step: Option<u64>,
    /// The epoch, from 0.
    pub epoch: Option<u64>,
    /// Whether `step` counts something that starts anew on resume, and so says nothing of progress.
    pub is_side_count: bool,
}

/// Where an active handle's records go.
pub trait Sink: Send + Sync {
    /// Adds a record at the run's current step, for one tracker or for all.
    fn append(&self, body: Body, tracker: Option<&str>) -> Result<()>;

    /// Adds a record at a step of the caller's choice. The default ignores that step, since
    /// Roundpen's own loop sets it.
    fn append_at(&self, _at: At, body: Body, tracker: Option<&str>) -> Result<()> {
        self.append(body, tracker)
    }

    /// Stores the file of an image or artifact; gives its path in the run folder and its size.
    fn store(&self, file_name: &str, content: &mut dyn Read) -> Result<(String, u64)>;
}

/// Logs to the run's trackers. Every rank has one with the whole API; where no tracker runs, calls
/// check their arguments and do nothing else, so a mistake is the same error on every rank.
#[derive(Clone)]
pub struct TrackerHandle {
    run: Arc<RunInfo>,
    /// Each tracker's name, and whether it runs on this rank.
    trackers: Arc<[(String, bool)]>,
    only: Option<String>,
    at: At,
    sink: Option<Arc<dyn Sink>>,
}

impl TrackerHandle {
    /// A handle for all `trackers`, each a name and whether it runs on this rank. Without a `sink`
    /// it does nothing.
    #[doc(hidden)]
    pub fn new(run: RunInfo, trackers: Vec<(String, bool)>, sink: Option<Arc<dyn Sink>>) -> Self {
        let at = At::default();
        Self { run: Arc::new(run), trackers: trackers.into(), only: None, at, sink }
    }

    /// The run's id and folder, which are the main rank's on every rank.
    pub fn run(&self) -> &RunInfo {
        &self.run
    }

    /// The names of the run's trackers.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.trackers.iter().map(|(name, _)| name.as_str())
    }

    /// A handle for one tracker alone.
    pub fn named(&self, name: &str) -> Result<Self> {
        let Some((_, runs_here)) = self.trackers.iter().find(|(key, _)| key == name) else {
            anyhow::bail!("no tracker \"{name}\"; {}", suggest::hint(name, self.names()));
        };
        let sink = self.sink.clone().filter(|_| *runs_here);
        Ok(Self { only: Some(name.to_owned()), sink, ..self.clone() })
    }

    /// A handle whose records get this step and epoch.
    #[doc(hidden)]
    pub fn at(&self, at: At) -> Self {
        Self { at, ..self.clone() }
    }

    /// Whether records go anywhere; where not, a caller can skip costly preparation.
    pub fn is_active(&self) -> bool {
        self.sink.is_some()
    }

    /// Logs numbers at the current step.
    pub fn log_scalars(&self, values: Metrics) -> Result<()> {
        values.keys().try_for_each(|name| check_name(name))?;
        if values.is_empty() {
            return Ok(());
        }
        self.send(|_| Ok(Body::Scalars { values }))
    }

    /// Adds to the run's settings.
    pub fn log_config(&self, values: serde_json::Map<String, serde_json::Value>) -> Result<()> {
        values.keys().try_for_each(|name| check_name(name))?;
        self.send(|_| Ok(Body::Config { values }))
    }

    /// Logs a text.
    pub fn log_text(&self, name: &str, text: &str) -> Result<()> {
        check_name(name)?;
        self.send(|_| Ok(Body::Text { name: name.into(), text: text.into() }))
    }

    /// Logs a picture from 8-bit `pixels`, row by row, with 1, 3 or 4 interleaved channels.
    pub fn log_image(
        &self,
        name: &str,
        width: u32,
        height: u32,
        channels: u8,
        pixels: &[u8],
    ) -> Result<()> {
        check_name(name)?;
        let color = match channels {
            1 => png::ColorType::Grayscale,
            3 => png::ColorType::Rgb,
            4 => png::ColorType::Rgba,
            _ => anyhow::bail!("image \"{name}\" has {channels} channels; give 1, 3 or 4"),
        };
        let needed = u128::from(width) * u128::from(height) * u128::from(channels);
        ensure!(needed > 0, "image \"{name}\" is {width} by {height}, and so has no pixels");
        ensure!(
            needed == pixels.len() as u128,
            "image \"{name}\" has {} bytes, but {width} by {height} by {channels} needs {needed}",
            pixels.len()
        );
        self.send(|sink| {
            let mut encoded = Vec::new();
            let mut encoder = png::Encoder::new(&mut encoded, width, height);
            encoder.set_color(color);
            let mut writer = encoder.write_header()?;
            writer.write_image_data(pixels)?;
            writer.finish()?;
            let (file, _) = sink.store("image.png", &mut encoded.as_slice())?;
            Ok(Body::Image(Image { name: name.into(), width, height, channels, file }))
        })
    }

    /// Logs a histogram.
    pub fn log_histogram(&self, histogram: Histogram) -> Result<()> {
        let Histogram { name, edges, counts, sum, sum_of_squares } = &histogram;
        check_name(name)?;
        ensure!(
            !counts.is_empty() && edges.len() == counts.len() + 1,
            "histogram \"{name}\" has {} counts and {} edges; give at least one count, and one edge more",
            counts.len(),
            edges.len()
        );
        ensure!(
            edges.iter().chain([sum, sum_of_squares]).all(|v| v.is_finite()) && edges.is_sorted(),
            "histogram \"{name}\" needs finite sums, and finite edges in rising order"
        );
        self.send(|_| Ok(Body::Histogram(histogram)))
    }

    /// Logs a table.
    pub fn log_table(&self, table: Table) -> Result<()> {
        let Table { name, columns, rows } = &table;
        check_name(name)?;
        for (number, row) in (1..).zip(rows) {
            ensure!(
                row.len() == columns.len(),
                "table \"{name}\" has {} columns, but row {number} has {} cells",
                columns.len(),
                row.len()
            );
            ensure!(
                !row.iter().any(|cell| cell.is_array() || cell.is_object()),
                "table \"{name}\", row {number}: a cell is a string, a number, a boolean or null"
            );
        }
        self.send(|_| Ok(Body::Table(table)))
    }

    /// Logs a file under `name`, a relative path such as `plots/roc.svg`.
    pub fn log_artifact(&self, name: &str, content: &mut dyn Read) -> Result<()> {
        check_name(name)?;
        let plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let file_name = name.rsplit('/').next().unwrap_or(name);
        ensure!(
            plain && !matches!(file_name, "" | "."),
            "artifact \"{name}\" must be a relative path without \"..\", such as plots/roc.svg"
        );
        self.send(|sink| {
            let (file, size) = sink.store(file_name, content)?;
            Ok(Body::Artifact(Artifact { name: name.into(), size, file }))
        })
    }

    fn send(&self, body: impl FnOnce(&dyn Sink) -> Result<Body>) -> Result<()> {
        match &self.sink {
            Some(sink) => sink.append_at(self.at, body(sink.as_ref())?, self.only.as_deref()),
            None => Ok(()),
        }
    }
}

/// Refuses a name that no tracker could show.
pub fn check_name(name: &str) -> Result<()> {
    const MAX_BYTES: usize = 4096;
    ensure!(!name.is_empty(), "a record's name is empty");
    ensure!(name.len() <= MAX_BYTES, "a name of {} bytes is longer than {MAX_BYTES}", name.len());
    ensure!(!name.contains(char::is_control), "the name {name:?} holds a control character");
    Ok(())
}
