//! Files of rows under named columns: CSV, JSON Lines and Parquet.

mod cell;
mod delimited;
mod encoding;
mod json;
mod labels;
mod numbers;
mod parquet;
mod reader;
mod split;

pub use cell::{Cell, Place};
pub use labels::Labels;
pub use numbers::Notation;
pub use reader::{Document, Form, Records};
