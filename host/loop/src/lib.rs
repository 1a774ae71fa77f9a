//! The training loop, for any [engine](roundpen_core::engine::Engine) and any plugins.
//!
//! `fit.rs` has the loop itself, and `lifecycle.rs` what comes before and after it. Each of the parts
//! that they call owns its state. Every decision rests on values that all ranks have agreed on, so
//! ranks make the same collective calls in the same order. A function that is marked "Collective"
//! must be called by all ranks.
//!
//! This crate serves the others of its workspace, and may change in any release.

mod artifacts;
mod batches;
mod cadence;
pub mod checkpoint;
mod checkpointer;
mod config;
mod evaluator;
mod fallback;
mod final_weights;
mod fit;
mod freezing;
mod hooks;
mod interruption;
mod lifecycle;
mod listener;
mod metric_log;
mod model_changes;
mod opening;
mod peers;
mod resume;
mod schedulers;
mod session;
mod splits;
mod step_results;
mod stop;
#[cfg(test)]
mod tests;
mod training_data;

pub use cadence::{check_cadence, planned_updates};
pub use config::CheckpointConfig;
pub use evaluator::Split;
pub use metric_log::{Watcher, format_metrics};
pub use opening::{Plugins, Setup, compare_ranks};
pub use resume::check_resume;
pub use session::Session;
