//! Roundpen trains PyTorch models in a native process. Its trackers, hooks and learning-rate
//! schedulers are sandboxed WebAssembly components.
//!
//! This library does what the `roundpen` command does, for a [`Model`] written with [`tch`] and data
//! that a program brings itself. Start at [`Trainer`]; `examples/library.rs` is a whole program.

mod command;
mod dataset;
mod doctor;
mod eval;
mod init;
mod job;
mod launch;
mod plugins;
mod predict;
mod progress;
mod replay;
mod signals;
mod start;
mod train;
mod trainer;
mod world;

#[doc(hidden)]
pub use command::run_command_line;
pub use dataset::{Data, Dataset, Set};
pub use roundpen_core::config::RunConfig;
pub use roundpen_core::data::Draw;
pub use roundpen_core::folder::Summary;
pub use roundpen_core::metrics::Metrics;
pub use roundpen_core::run::Status;
pub use roundpen_core::tracking::{Histogram, Table, TrackerHandle};
pub use roundpen_torch::{Mode, Model, NamedTensors, Role, Weight};
pub use start::Resume;
pub use tch;
pub use trainer::Trainer;
