//! Checkpoints: a folder of safetensors and JSON, with a manifest of checksums.

mod directory;
mod format;
mod saved;

pub use directory::{has_any, load_weights, newest};
pub(crate) use directory::{name_at, prune, set_aside_after, write};
pub use format::Checkpoint;
pub(crate) use saved::{LoopState, PluginStates, RankState, Saved};
