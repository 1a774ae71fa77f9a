//! Files of rows under named columns: CSV, JSON Lines and Parquet.

mod cell;
mod columns;
mod delimited;
mod dialect;
mod encoding;
mod header;
mod json;
mod json_list;
mod labels;
pub mod limits;
mod numbers;
mod parquet;
mod parquet_lists;
mod quoting;
mod reader;
mod split;
mod task;
mod unpack;
mod vocabulary;

pub use cell::{Cell, Position};
pub use columns::ColumnIndex;
pub use dialect::{Dialect, FormatHints};
pub use encoding::Utf8;
pub use labels::{LabelWriter, Labels, Unlabelled};
pub use numbers::NumberFormat;
pub use reader::{Document, Records};
pub use task::Target;
pub use vocabulary::Vocabulary;
