//! Checkpoints: a folder of safetensors and JSON, with a manifest of checksums.

mod directory;
mod format;
mod saved;

pub(crate) use directory::{bring_pinned, holds, name_at, prune, set_aside_after, write};
pub use directory::{has_any, load_weights, newest};
pub use format::Checkpoint;
pub(crate) use saved::{LoopState, PluginStates, RankState, Saved};
