//! Models, optimizers and process groups on libtorch.
//!
//! A rank chooses its [`Hardware`], makes a [`TorchEngine`] from a [`Model`], and, unless it is
//! alone, joins a [`Group`].
//!
//! A binary that links this crate finds libtorch without `LD_LIBRARY_PATH` if its build script
//! passes `DEP_ROUNDPEN_TORCH_LIB` to the linker as a run path.

mod algorithms;
mod arrays;
mod bridge;
pub mod config;
pub mod cuda;
mod engine;
mod errors;
mod exported;
pub mod foreign;
mod group;
mod hardware;
mod load;
mod memory;
mod mlp;
mod model;
mod pass;
#[cfg(test)]
mod testing;
mod weight;

pub use algorithms::check_optimizer;
pub use arrays::{to_array, to_tensor};
pub use bridge::state::torch_version;
pub use engine::TorchEngine;
pub use group::Group;
pub use hardware::{Hardware, RankDevice, default_threads};
pub use load::load_model;
pub use mlp::Survey as MlpSurvey;
pub use model::Model;
pub use pass::{Mode, NamedTensors};
pub use roundpen_graph::export_notes;
pub use weight::{Role, Weight};
