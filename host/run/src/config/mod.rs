//! The run file, composed of the tables that the other crates define.

mod complete;
mod limits;
mod load;
mod overrides;
mod public;
mod tables;
#[cfg(test)]
mod tests;
mod trial;

pub use load::RunFile;
pub use overrides::Override;
pub use tables::RunConfig;
