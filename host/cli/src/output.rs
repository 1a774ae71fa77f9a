//! What the process tells whoever started it: exit statuses, reports and the log's levels.

use std::io::Write;

use anyhow::{Context, Result};
use roundpen_core::logging::Filter;
use roundpen_core::run::Status;

/// The run failed.
pub(crate) const FAILED: u8 = 1;
/// The input was bad, and nothing was trained.
pub(crate) const BAD_INPUT: u8 = 2;
/// The run was interrupted, with a checkpoint saved.
pub(crate) const INTERRUPTED: u8 = 75;

/// The levels in `ROUNDPEN_LOG`, and those in `flags` over them.
pub(crate) fn log_filter(flags: &[String]) -> Result<Filter> {
    let mut filter = Filter::default();
    filter.add(&std::env::var("ROUNDPEN_LOG").unwrap_or_default()).context("ROUNDPEN_LOG")?;
    flags.iter().try_for_each(|levels| filter.add(levels)).context("--log-level")?;
    Ok(filter)
}

pub(crate) fn exit_status(status: Status) -> u8 {
    match status {
        Status::Finished | Status::Stopped => 0,
        Status::Interrupted => INTERRUPTED,
        _ => FAILED,
    }
}

/// Prints a line of a report. Unlike `println!`, it lets the reader leave early, as `head` does.
pub(crate) fn report(line: &str) {
    writeln!(std::io::stdout(), "{line}").ok();
}
