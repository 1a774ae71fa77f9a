//! Scaffolds, builds, inspects and checks plugins, without libtorch.

mod carried;
mod command;
mod flags;
mod project;
mod scaffold;
mod toolchain;

pub use command::Command;
pub use flags::PluginFlags;
pub use project::Language;
pub use roundpen_core::plugin::Kind;
pub use scaffold::scaffold;
pub use toolchain::{BuildFailed, build, find_toolchain};
