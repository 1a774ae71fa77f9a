//! Scaffolds, builds, inspects and checks plugins, without libtorch.
//!
//! [`check`] is the conformance kit for an author's own tests; [`Command`] is the command line.

mod carried;
mod check;
mod command;
mod flags;
mod inspect;
mod project;
mod scaffold;
mod toolchain;

pub use check::{Outcome, Report, Rule, Status, check, check_only, rules};
pub use command::Command;
pub use flags::PluginFlags;
pub use inspect::{Inspection, Subscribed, inspect};
pub use project::Language;
pub use roundpen_core::config::PluginConfig;
pub use roundpen_core::plugin::Kind;
pub use scaffold::scaffold;
pub use toolchain::{BuildFailed, build, find_toolchain};
