//! Files of rows under named columns: CSV, JSON Lines and Parquet.

mod cell;
mod delimited;
mod encoding;
mod json;
mod labels;
mod numbers;
mod parquet;
mod reader;
mod sharded;
mod split;

pub use cell::{Cell, Position};
pub use labels::Labels;
pub use numbers::NumberFormat;
pub use reader::{Document, FormatHints, Records};
