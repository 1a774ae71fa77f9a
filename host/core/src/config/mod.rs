//! The settings that several crates read, and the means to check a table.
//!
//! A table that one crate alone reads is defined there, and `roundpen-run` composes the run file.

mod deserialize;
mod ema;
mod factory;
mod flat;
mod mistake;
mod optimizer;
mod plugin;
mod secrets;
mod source;
mod trainer;
mod training;
mod values;

pub use deserialize::{Problem, deserialize};
pub use ema::EmaConfig;
pub use factory::{Arguments, Factory};
pub use flat::{Flat, differences, flatten};
pub use mistake::{Checked, Mistake, require, within};
pub use optimizer::*;
pub use plugin::*;
pub use secrets::drop_secrets;
pub use trainer::*;
pub use training::TrainingConfig;
pub use values::{Amount, Seconds, Size, is_default};
