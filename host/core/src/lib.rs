//! What the other crates share: settings, arrays, metrics, tracking and logging.
//!
//! This crate imports neither the loop, libtorch nor wasmtime. It declares what the loop needs of a model
//! ([`engine`]), of other ranks ([`ranks`]), of data ([`data`]) and of plugins ([`plugin`]).
//!
//! It serves the other crates of its workspace, and may change in any release. Programs use the
//! crate `roundpen`.

pub mod array;
pub mod config;
pub mod data;
pub mod engine;
mod event_kind;
pub mod folder;
pub mod logging;
pub mod metrics;
pub mod plugin;
pub mod profile;
pub mod progress;
pub mod random;
pub mod ranks;
pub mod run;
pub mod storage;
pub mod suggest;
pub mod tracking;
pub mod weights;
