//! Loads plugins, and runs them within their grants and limits.
//!
//! A [`Sandbox`] compiles a file into a [`Component`]. With a run file's settings that becomes a
//! [`Plugin`], which makes instances behind the core's traits for hooks, schedulers and trackers.
//! Whatever an instance does, its caller gets an answer or a [`Fault`] within the time limit.
//!
//! This crate is a part of `roundpen` and `roundpen-plugin`, and its API may change in any release.

mod bindings;
mod budget;
mod cache;
mod compiler;
mod component;
mod description;
mod fault;
mod grants;
mod host;
mod imports;
mod instance;
mod kinds;
mod log_limit;
mod outline;
mod plugin;
mod profile;
mod remote;
mod request;
mod runtime;
mod sandbox;
mod secrets;
mod spellings;
mod trap_handlers;
mod used;

pub use budget::Usage;
pub use component::Component;
pub use description::{AskedGrants, Description, ServiceTraits, Setting};
pub use fault::{Fault, FaultKind};
pub use outline::{VERSION_SECTION, is_version};
pub use plugin::{Plugin, describe};
pub use sandbox::Sandbox;
pub use secrets::names_a_credential;
pub use used::{UsedPlugin, record_plugins, used_plugins};
