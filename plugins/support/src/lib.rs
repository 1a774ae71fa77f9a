//! What several bundled plugins share. It uses the public SDK alone.

mod append_file;
mod config;
mod exactly_once;
mod file_reader;
pub mod live;
mod monitor;
mod names;
mod output_dir;
pub mod proto;
pub mod values;

pub use append_file::AppendFile;
pub use config::ConfigSoFar;
pub use exactly_once::{ExactlyOnce, Writer};
pub use file_reader::FileReader;
pub use monitor::{Mode, event_to_check};
pub use names::{NameIndex, Names, rank_suffix, safe_path};
pub use output_dir::OutputDir;
use roundpen_sdk::prelude::*;

/// The kind of the record that marks where a damaged journal has lost records.
pub const GAP: &str = "gap";

/// Logs, once for each kind, that the tracker leaves out records of this kind.
pub fn log_unsupported(body: &Body) {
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

/// Copies an image or artifact into the tracker's folder, and returns whether that worked. One file
/// that the user has deleted, or whose name is a folder's, is no reason to stop tracking.
pub fn copy_or_warn(file: Attachment, path: &str) -> bool {
    let copied = file.copy_to(path);
    if let Err(error) = &copied {
        log::warn(format!("{path} is left out: {error:#}"));
    }
    copied.is_ok()
}
