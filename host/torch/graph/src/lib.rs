//! Runs `torch.export` archives through libtorch's dispatcher, without Python.
//!
//! [`Module::load`] resolves every operator and argument once. [`Module::run`] then makes one boxed
//! call for each node, which gives autograd, autocast and every device as eager PyTorch has them.
//! Nothing in an archive is unpickled.

mod archive;
mod block;
mod bridge;
mod call;
mod compile;
mod eager;
mod expression;
mod guard;
mod label_mean;
mod mode;
mod module;
mod names;
mod normalization;
mod number;
mod placement;
mod program;
mod schema;
mod signature;
mod value;
mod weights;

pub use archive::export_notes;
pub use eager::{Argument, aten};
pub use guard::Guard;
pub use label_mean::LabelMean;
pub use mode::Mode;
pub use module::Module;
pub use signature::{Input, Size};
pub use weights::Weight;
