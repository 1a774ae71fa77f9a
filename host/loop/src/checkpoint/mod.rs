//! Checkpoints: a folder of safetensors and JSON, with a manifest of checksums.

mod directory;
mod format;
mod saved;
mod tensors;

pub(crate) use directory::{
    contains, copy_pinned, files_of, main_ranks_path, name_at, prune, restore_weights,
    set_aside_after, write, write_sharded,
};
pub use directory::{has_any, load_weights, newest};
pub use format::Checkpoint;
pub(crate) use format::write_shards;
pub(crate) use saved::{LoopState, PendingValidation, PluginStates, RankState, Saved};
