//! How a hook logs to the run's trackers.

use serde_json::Value;

use crate::record::{Histogram, Table};
use crate::{Error, Result, host};

/// A handle for all of the run's trackers, from `start` on.
pub fn trackers() -> Result<Trackers> {
    host::trackers::all_trackers().map(Trackers).map_err(Error::msg)
}

/// Logs to trackers, at the run's current step. Every rank has the whole API; where no tracker
/// runs, calls check their arguments and do nothing else, so none needs a rank check.
pub struct Trackers(host::trackers::TrackerHandle);

impl Trackers {
    /// A handle for one tracker alone. The error for an unknown name lists the known ones.
    pub fn named(&self, name: &str) -> Result<Self> {
        self.0.named(name).map(Self).map_err(Error::msg)
    }

    /// The names of the run's trackers.
    pub fn names(&self) -> Vec<String> {
        self.0.names()
    }

    /// Whether records go anywhere; where not, costly preparation can be skipped.
    pub fn is_active(&self) -> bool {
        self.0.is_active()
    }

    /// The main rank's run id.
    pub fn run_id(&self) -> String {
        self.0.run_id()
    }

    /// The main rank's run folder.
    pub fn run_folder(&self) -> String {
        self.0.run_folder()
    }

    /// Logs numbers.
    pub fn log_scalars(
        &self,
        values: impl IntoIterator<Item = (impl Into<String>, f64)>,
    ) -> Result {
        let values: Vec<_> = values.into_iter().map(|(name, value)| (name.into(), value)).collect();
        self.0.log_scalars(&values).map_err(Error::msg)
    }

    /// Adds the keys of a JSON object to the run's settings.
    pub fn log_config(&self, values: &Value) -> Result {
        self.0.log_config(&values.to_string()).map_err(Error::msg)
    }

    /// Logs a text.
    pub fn log_text(&self, name: &str, text: &str) -> Result {
        self.0.log_text(name, text).map_err(Error::msg)
    }

    /// Logs a picture from 8-bit `pixels`, row by row, with 1, 3 or 4 interleaved channels.
    pub fn log_image(
        &self,
        name: &str,
        width: u32,
        height: u32,
        channels: u8,
        pixels: &[u8],
    ) -> Result {
        self.0.log_image(name, width, height, channels, pixels).map_err(Error::msg)
    }

    /// Logs a histogram.
    pub fn log_histogram(&self, histogram: &Histogram) -> Result {
        let Histogram { name, edges, counts, sum, sum_of_squares } = histogram;
        self.0.log_histogram(name, edges, counts, *sum, *sum_of_squares).map_err(Error::msg)
    }

    /// Logs a table.
    pub fn log_table(&self, table: &Table) -> Result {
        let rows = serde_json::to_string(&table.rows)?;
        self.0.log_table(&table.name, &table.columns, &rows).map_err(Error::msg)
    }

    /// Logs a file under `name`, a relative path such as `plots/roc.svg`.
    pub fn log_artifact(&self, name: &str, content: impl AsRef<[u8]>) -> Result {
        self.0.log_artifact(name, content.as_ref()).map_err(Error::msg)
    }

    /// Like [`Trackers::log_artifact`], for a file in the plugin's own folder.
    pub fn log_artifact_file(&self, name: &str, path: &str) -> Result {
        self.0.log_artifact_file(name, path).map_err(Error::msg)
    }
}
