//! The limits on a file of rows, which keep memory and messages small whatever it holds.

use anyhow::{Result, ensure};

use crate::spelling::excerpt;

/// The most columns of a file, and the most values of `x` in a sample.
pub const MAX_COLUMNS: usize = 1_000_000;
/// The longest row of a CSV file, JSON object, or average cell of a Parquet column.
pub const MAX_ROW_BYTES: usize = 128 << 20;
/// The most items of a cell's lists, at all depths together.
pub const MAX_LIST_ITEMS: usize = 1 << 24;
/// The longest column name, label or category.
pub const MAX_NAME_BYTES: usize = 4096;

/// Any compressed text may unpack to this size.
const MAX_UNPACKED_BYTES: usize = 256 << 20;
/// Beyond that, the most times its own size. gzip cannot reach this, and text seldom passes 20.
const MAX_RATIO: usize = 2000;

/// The most bytes to which a text of `packed` bytes may unpack, so that no small file fills the disk.
pub fn max_unpacked_bytes(packed: usize) -> usize {
    packed.saturating_mul(MAX_RATIO).max(MAX_UNPACKED_BYTES)
}

/// Refuses more than [`MAX_COLUMNS`].
pub fn check_columns(count: usize) -> Result<()> {
    ensure!(count <= MAX_COLUMNS, "it has more than {MAX_COLUMNS} columns, which is the limit");
    Ok(())
}

/// Refuses a `name` of more than [`MAX_NAME_BYTES`]. `what` is its role, such as "label".
pub fn check_name(what: &str, name: &str) -> Result<()> {
    ensure!(
        name.len() <= MAX_NAME_BYTES,
        "the {what} that starts with {:?} has {} bytes, and the limit is {MAX_NAME_BYTES}",
        excerpt(name),
        name.len()
    );
    Ok(())
}
