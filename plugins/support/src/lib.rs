//! What several bundled plugins share. It uses the public SDK alone.

mod config;
mod exactly_once;
pub mod live;
mod monitor;
mod names;
mod output;
mod output_dir;
pub mod proto;
mod scan;
pub mod values;

pub use config::ConfigSoFar;
pub use exactly_once::{ExactlyOnce, Writer};
pub use monitor::{Mode, moment_to_check};
pub use names::{NameIndex, Names, rank_suffix, safe_path};
pub use output::Output;
pub use output_dir::OutputDir;
use roundpen_sdk::prelude::*;
pub use scan::Scan;

/// The kind of the record that stands for those which a damaged journal has lost.
pub const GAP: &str = "gap";

/// Says, once for each kind, that the tracker leaves out records like this one.
pub fn notice_dropped(body: &Body) {
    let kind = match body {
        Body::Text(_) => "text",
        Body::Image(_) => "image",
        Body::Histogram(_) => "histogram",
        Body::Table(_) => "table",
        Body::Artifact(_) => "artifact",
        Body::Other { kind, .. } if kind != GAP => kind,
        _ => return,
    };
    log::INFO.once(format!("has no place for {kind} records; they stay in the journal alone"));
}

/// Copies an image or artifact into the tracker's folder, and says whether that worked. One file
/// that the user has deleted, or whose name is a folder's, is no reason to stop tracking.
pub fn copy_or_warn(file: Attachment, path: &str) -> bool {
    let copied = file.copy_to(path);
    if let Err(error) = &copied {
        log::warn(format!("{path} is left out: {error:#}"));
    }
    copied.is_ok()
}
