//! The run folder: its layout and its lock.

mod layout;
mod lock;

pub(crate) use layout::SUMMARY;
pub use layout::{FINAL_WEIGHTS, check_usable, earlier_path, plugin_folder};
pub use lock::{FolderGuard, FolderLock};
