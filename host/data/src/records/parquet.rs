//! Parquet files, read a row at a time.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;

use super::cell::{Cell, Position, Visit};
use crate::guard;

/// How a Parquet file starts and ends.
pub const MAGIC: &[u8] = b"PAR1";

/// An open Parquet file.
pub struct Parquet {
    reader: SerializedFileReader<File>,
    /// The names of its top-level columns; empty for the row numbers that pandas adds.
    pub columns: Vec<String>,
}

impl Parquet {
    /// Reads the footer of the file at `path`, which holds `bytes`.
    pub fn open(path: &Path, bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.ends_with(MAGIC), "the Parquet file is truncated: it has no footer");
        let file = File::open(path)?;
        let reader = attempt(|| SerializedFileReader::new(file))?;
        let fields = reader.metadata().file_metadata().schema().get_fields();
        let names = fields.iter().map(|field| field.name());
        let columns = names.map(|name| if name.starts_with("__index_level_") { "" } else { name });
        Ok(Self { columns: columns.map(String::from).collect(), reader })
    }

    /// Visits the values of `columns` in each row. No other column is decoded.
    pub fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
        let mut read = columns.to_vec();
        read.sort_unstable();
        read.dedup();
        let order: Vec<_> = columns.iter().map(|at| read.partition_point(|own| own < at)).collect();
        let schema = self.reader.metadata().file_metadata().schema();
        let fields = read.iter().map(|&at| schema.get_fields()[at].clone()).collect();
        let mut rows = attempt(|| {
            let projection = Type::group_type_builder(schema.name()).with_fields(fields).build()?;
            self.reader.get_row_iter(Some(projection))
        })?;
        let mut number = 0;
        while let Some(row) = attempt(|| rows.next().transpose())? {
            number += 1;
            let values = row.into_columns();
            let cell = |&at: &usize| values.get(at).map_or(Cell::Empty, |own| cell_of(&own.1));
            let position = Position::Row { row: number, line: number };
            visit(position, &order.iter().map(cell).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

fn attempt<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let result = guard::without_panic(|| Ok(read()?));
    result.map_err(|error| error.context("the Parquet file is damaged, or of a kind not supported"))
}

fn cell_of(field: &Field) -> Cell<'_> {
    match *field {
        Field::Null => Cell::Empty,
        Field::Bool(truth) => Cell::Text(truth.to_string().into()),
        Field::Byte(whole) => Cell::Integer(whole.into()),
        Field::Short(whole) => Cell::Integer(whole.into()),
        Field::Int(whole) => Cell::Integer(whole.into()),
        Field::Long(whole) => Cell::Integer(whole),
        Field::UByte(whole) => Cell::Integer(whole.into()),
        Field::UShort(whole) => Cell::Integer(whole.into()),
        Field::UInt(whole) => Cell::Integer(whole.into()),
        Field::ULong(whole) => whole.try_into().map_or(Cell::Float(whole as f64), Cell::Integer),
        Field::Float16(number) => Cell::Float(number.into()),
        Field::Float(number) => Cell::Float(number.into()),
        Field::Double(number) => Cell::Float(number),
        Field::Decimal(_) => {
            let printed = guard::without_panic(|| Ok(field.to_string().parse()?));
            printed.map_or(Cell::Other("a damaged decimal"), Cell::Float)
        }
        Field::Str(ref text) => Cell::Text(text.into()),
        Field::Bytes(ref bytes) => {
            bytes.as_utf8().map_or(Cell::Other("raw bytes"), |text| Cell::Text(text.into()))
        }
        Field::Group(_) | Field::ListInternal(_) | Field::MapInternal(_) => Cell::Other("a list"),
        _ => Cell::Other("a date or a time"),
    }
}
