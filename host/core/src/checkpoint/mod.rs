//! Checkpoints: a folder of safetensors and JSON, with a manifest of checksums.

mod format;
mod saved;
mod shelf;
mod writer;

pub use format::Checkpoint;
pub(crate) use saved::{Bytes, RankState, Saved};
pub use shelf::{has_any, load_weights, newest};
pub(crate) use shelf::{name_at, set_aside_after};
pub(crate) use writer::{Job, Writer};
