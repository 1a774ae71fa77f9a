//! Scaffolds, builds, inspects and checks plugins, and replays runs to trackers, without libtorch.
//!
//! As a library, it has [`build`] and [`check`] for a plugin author's own tests.

mod assets;
mod check;
mod command;
mod flags;
mod inspect;
mod project;
mod replay;
mod run_report;
mod scaffold;
mod sdk_copy;
mod toolchain;

pub use check::{Outcome, Report, Status, check};
pub use roundpen_core::config::PluginConfig;
pub use toolchain::build;
// For the two binaries alone: these may change in any release.
#[doc(hidden)]
pub use {
    command::Command,
    flags::{LogFlags, log_filter},
    project::Language,
    replay::Replay,
    run_report::RunReport,
    toolchain::find_toolchain,
};
