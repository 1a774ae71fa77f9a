//! What the process tells whoever started it: exit statuses and reports.

use std::io::Write;

use roundpen_core::run::Status;

/// The run failed.
pub(crate) const FAILED: u8 = 1;
/// The input was bad, and nothing was trained.
pub(crate) const BAD_INPUT: u8 = 2;
/// The run was interrupted, with a checkpoint saved.
pub(crate) const INTERRUPTED: u8 = 75;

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
