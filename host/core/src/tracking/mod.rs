//! Trackers: the records they read, the journal that holds them, and the handle that writes them.

mod handle;
mod record;
mod tracker;

pub use handle::{Sink, TrackerHandle};
pub use record::{Artifact, Body, Histogram, Image, Record, Table};
pub use tracker::{Tracker, TrackerError, TrackerFactory};
