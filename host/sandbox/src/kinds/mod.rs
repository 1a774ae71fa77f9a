//! The core's traits for the three kinds of plugin, implemented on components.

pub mod hook;
pub mod scheduler;
pub mod tracker;
