//! Reads the run file and prepares a run, the same for every front end.
//!
//! A front end owns its process: the arguments, signals, the device, and starting and connecting the
//! ranks. [`prepare`] changes none of that, and nothing in the run folder.
//!
//! This crate serves the others of its workspace, and may change in any release.

mod config;
mod data;
mod plugins;
mod prepare;
mod request;
mod start;

pub use config::{Override, RunConfig, RunFile};
pub use data::{DataRecord, DataUse};
pub use plugins::LoadedPlugins;
pub use prepare::{Inputs, Prepared, Ready, prepare};
pub use request::{Output, Request, Weights};
pub use start::{InspectedFolder, Resume};
