//! Rank-aware logging on `tracing`.
//!
//! A plain `tracing::info!` shows on the main rank alone, and an error shows on any rank. Two
//! fields change that: `audience` (see [`Audience`]), and `plugin`, which makes the record's target
//! `plugin::NAME`.

mod audience;
mod filter;
mod memory;
mod output;
mod stderr;

pub use audience::{Audience, log_for_plugin};
pub use filter::Filter;
pub use memory::LogMemory;
pub use output::{
    close_file, has_ordered, install, open_file, set_quiet, set_rank, set_terminal, show,
    take_ordered,
};
pub use stderr::{flush, print};
