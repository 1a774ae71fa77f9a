//! Trackers: the records they read, the journal that holds them, and the handle that writes them.

mod attempt;
mod cut;
mod feed;
mod feeds;
mod handle;
mod journal;
mod media;
mod position;
mod reader;
mod record;
mod replay;
mod scan;
mod standalone;
mod status;
mod summary;
#[cfg(test)]
mod tests;
mod tracker;
mod writing;

pub use attempt::{Tracking, finish_abandoned};
pub use feeds::{Delivery, Feeds, is_delivered};
pub use handle::{At, Sink, TrackerHandle, check_name};
pub use position::forget;
pub use reader::{FORMAT, Identity, find_record, has_ended, identity, journal_path, run_id};
pub use record::{Artifact, Body, Histogram, Image, Mark, Record, Table};
pub use replay::ReplayRequest;
pub use scan::scan;
pub use standalone::{RunFolder, Standalone, finish_if_killed};
pub use summary::{Summary, summarise_failure, summary_time};
pub use tracker::{Tracker, TrackerEntry, TrackerError, TrackerFactory};
