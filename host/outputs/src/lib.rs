//! What becomes of a model's outputs: [`scorer`] computes `[[metric]]`, and [`Predictions`] writes the
//! files of `roundpen predict`.
//!
//! This crate serves the others of its workspace, and may change in any release.

pub mod config;
mod predictions;
mod scoring;
#[cfg(test)]
mod tests;

pub use predictions::Predictions;
pub use scoring::scorer;
