//! Safetensors files, which are written and read one tensor at a time.

mod file;
mod multi_file;

pub use file::{
    Entry, InMemory, Shard, TensorFile, TensorSource, file_order, read, save, write, write_entries,
};
pub use multi_file::{TensorFiles, write_shards};
