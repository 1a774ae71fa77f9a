//! Progress of slow preparation: a bar on a terminal, and now and then a line elsewhere.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

const LINE_EVERY: Duration = Duration::from_secs(10);

/// Counts work done. It may be shared between threads.
pub struct Progress {
    bar: ProgressBar,
    lines: AtomicU64,
}

impl Progress {
    /// Starts `activity`, such as "tokenizing", on `total` units of the file or folder at `path`.
    pub fn start(activity: &str, path: &Path, total: usize) -> Self {
        let message = format!("{activity} {}", path.file_name().unwrap_or_default().display());
        tracing::info!("{message}");
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left");
        let bar = ProgressBar::new(total as u64).with_message(message);
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { bar, lines: AtomicU64::new(0) }
    }

    /// Counts `units` more as done.
    pub fn add(&self, units: usize) {
        self.bar.inc(units as u64);
        let due = self.bar.elapsed().as_secs() / LINE_EVERY.as_secs();
        if self.bar.is_hidden() && self.lines.fetch_max(due, Ordering::Relaxed) < due {
            let percent = 100 * self.bar.position() / self.bar.length().unwrap_or(0).max(1);
            tracing::info!("{}: {percent}%", self.bar.message());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
