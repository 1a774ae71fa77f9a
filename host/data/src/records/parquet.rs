//! Parquet files, read a row at a time.

use std::collections::HashSet;
use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use parquet::basic::{Compression, ConvertedType, LogicalType, Type as PhysicalType};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;

use super::cell::{Cell, Position, Visit};
use super::limits::{MAX_LIST_ITEMS, MAX_ROW_BYTES, check_columns, check_name};
use super::parquet_lists::RowLengths;
use crate::guard;

/// How a Parquet file starts and ends.
pub const MAGIC: &[u8] = b"PAR1";

/// How many values are decoded ahead, over all columns.
const BUFFERED_VALUES: usize = 1 << 20;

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
        let reader = guarded(|| SerializedFileReader::new(file))?;
        let fields = reader.metadata().file_metadata().schema().get_fields();
        let names = fields.iter().map(|field| field.name());
        check_columns(fields.len())?;
        names.clone().try_for_each(|name| check_name("column name", name))?;
        let columns = names.map(|name| if name.starts_with("__index_level_") { "" } else { name });
        Ok(Self { columns: columns.map(String::from).collect(), reader })
    }

    /// The positions of the columns that hold dates or times.
    pub fn time_columns(&self) -> Vec<usize> {
        let is_time = |field: &Type| {
            let info = field.get_basic_info();
            field.is_primitive() && field.get_physical_type() == PhysicalType::INT96
                || matches!(
                    info.logical_type_ref(),
                    Some(LogicalType::Timestamp { .. } | LogicalType::Time { .. })
                )
                || matches!(
                    info.converted_type(),
                    ConvertedType::DATE
                        | ConvertedType::TIMESTAMP_MILLIS
                        | ConvertedType::TIMESTAMP_MICROS
                )
        };
        let fields = self.reader.metadata().file_metadata().schema().get_fields();
        (0..fields.len()).filter(|&at| is_time(&fields[at])).collect()
    }

    /// The names of the columns in which pandas saved a data frame's index.
    pub fn index_columns(&self) -> Vec<String> {
        let entries = self.reader.metadata().file_metadata().key_value_metadata();
        let entry = entries.into_iter().flatten().find(|entry| entry.key == "pandas");
        let about: Option<serde_json::Value> =
            entry.and_then(|entry| serde_json::from_str(entry.value.as_ref()?).ok());
        let indexes = about.as_ref().and_then(|about| about["index_columns"].as_array());
        indexes.into_iter().flatten().filter_map(|name| Some(name.as_str()?.into())).collect()
    }

    /// Refuses a file in which a column of these `names` has a compression that is not built in.
    fn check_compression(&self, names: &HashSet<&str>) -> Result<()> {
        for chunk in self.reader.metadata().row_groups().iter().flat_map(|group| group.columns()) {
            let codec = match chunk.compression() {
                Compression::BROTLI(_) => "Brotli",
                Compression::LZO => "LZO",
                _ => continue,
            };
            if chunk.column_path().parts().first().is_some_and(|name| names.contains(&**name)) {
                bail!(
                    "it is compressed with {codec}, which is not supported; save it with \
                     compression=\"zstd\" or \"snappy\""
                );
            }
        }
        Ok(())
    }

    /// How many values the columns of these `names` hold in an average row of the densest row group.
    fn values_in_a_row(&self, names: &HashSet<&str>) -> Result<usize> {
        let mut most = 1;
        for (group_number, group) in self.reader.metadata().row_groups().iter().enumerate() {
            let mut values = 0;
            for (column, chunk) in group.columns().iter().enumerate() {
                let name = chunk.column_path().parts().first();
                let Some(name) = name.filter(|name| names.contains(&***name)) else { continue };
                let in_a_row = |all: i64| (all / group.num_rows().max(1)).max(0) as usize;
                let items = in_a_row(chunk.num_values());
                ensure!(
                    in_a_row(chunk.uncompressed_size()) <= MAX_ROW_BYTES,
                    "the cells of column \"{name}\" are longer than the limit of {} MiB",
                    MAX_ROW_BYTES >> 20
                );
                ensure!(
                    items <= MAX_LIST_ITEMS && !self.has_too_long_a_list(group_number, column)?,
                    "the lists of column \"{name}\" have more than {MAX_LIST_ITEMS} items, which is the limit"
                );
                values += items;
            }
            most = most.max(values);
        }
        Ok(most)
    }

    /// Whether a row of this column chunk has more than [`MAX_LIST_ITEMS`].
    fn has_too_long_a_list(&self, group: usize, column: usize) -> Result<bool> {
        let chunk = self.reader.metadata().row_group(group).column(column);
        let max_level = chunk.column_descr().max_rep_level();
        if max_level == 0 || chunk.num_values() <= MAX_LIST_ITEMS as i64 {
            return Ok(false);
        }
        guarded(|| {
            let mut lengths = RowLengths::default();
            for page in self.reader.get_row_group(group)?.get_column_page_reader(column)? {
                lengths.add_page(&page?, max_level);
            }
            Ok(lengths.longest > MAX_LIST_ITEMS)
        })
    }

    /// Visits the values of `columns` in each row. No other column is decoded.
    pub fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
        let mut read = columns.to_vec();
        read.sort_unstable();
        read.dedup();
        let order: Vec<_> =
            columns.iter().map(|at| read.partition_point(|other| other < at)).collect();
        let schema = self.reader.metadata().file_metadata().schema();
        let fields: Vec<_> = read.iter().map(|&at| schema.get_fields()[at].clone()).collect();
        let names = fields.iter().map(|field| field.name()).collect();
        self.check_compression(&names)?;
        let batch_size = (BUFFERED_VALUES / self.values_in_a_row(&names)?).clamp(1, 1024);
        let mut rows = guarded(|| {
            let projection = Type::group_type_builder(schema.name()).with_fields(fields).build()?;
            Ok(self.reader.get_row_iter(Some(projection))?.with_batch_size(batch_size))
        })?;
        let mut number = 0;
        while let Some(row) = guarded(|| rows.next().transpose())? {
            number += 1;
            let values = row.into_columns();
            let cell = |&at: &usize| values.get(at).map_or(Cell::Empty, |value| cell_of(&value.1));
            let position = Position::Row { row: number, line: number };
            visit(position, &order.iter().map(cell).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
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
        Field::ListInternal(ref list) => Cell::List(list.elements().iter().map(cell_of).collect()),
        Field::Group(_) | Field::MapInternal(_) => Cell::Other("an object"),
        _ => Cell::Other("a date or a time"),
    }
}
