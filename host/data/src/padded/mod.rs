//! The `records` source: each column is a tensor, and lists are padded for each batch.

mod convert;
mod stored;
mod survey;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use convert::{Column, Conversion};
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};
use roundpen_core::suggest;
use serde::{Deserialize, Serialize};
use stored::{Number, Reader};
use survey::Kind;

use crate::batch::{IGNORE_INDEX, check_indices, zeroed_buffer};
use crate::bytes::Bytes;
use crate::cache::Key;
use crate::config::RecordsConfig;
use crate::notes;
use crate::records::{Dialect, Records};
use crate::shards::Shards;

/// What later datasets of records inherit from the run's first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inherited {
    /// The key of its cache entry.
    key: Key,
    columns: Vec<Column>,
    /// As text, since JSON has no NaN and no infinities.
    pad: BTreeMap<String, String>,
    pad_to_multiple_of: Option<usize>,
}

/// Rows of numbers and lists.
pub struct Padded {
    /// The stored columns, then any targets that are filled with zeros.
    fields: Vec<Field>,
    /// For each cell of a stored row, what pads it; `None` for a cell that is no field.
    pads: Vec<Option<Number>>,
    /// For each target that the file lacks, the field whose shape it takes.
    blank_targets: Vec<usize>,
    pad_to_multiple_of: usize,
    cells: Bytes,
    /// Where each row's cells end, as `u64`.
    ends: Bytes,
}

impl Padded {
    /// Opens a dataset that inherits from `first`, or fills `first` in if that is empty. With
    /// `to_predict`, targets may be missing.
    pub fn open(
        config: &RecordsConfig,
        first: &mut Option<Inherited>,
        to_predict: bool,
    ) -> Result<Self> {
        let shards = Shards::open(&config.file)?;
        shards.named(|| {
            let contents = shards.key("records", &config.encoding)?;
            let key_of = |names: &Option<Vec<String>>| {
                Key::new("records", &[], &(&contents, names, to_predict))
            };
            // The training set of a resumed run is found under the key that it had at the start.
            let own_key = key_of(&config.columns)?;
            let later = first.as_ref().filter(|first| first.key != own_key);
            let inherited =
                later.map(|first| first.columns.iter().map(|column| column.name.clone()).collect());
            let names = config.columns.clone().or(inherited);
            let convert = || {
                notes::cached(&key_of(&names)?, |parts| {
                    let dialect =
                        Dialect { encoding: config.encoding.clone(), ..Dialect::default() };
                    let records = Records::of_shards(&shards, &dialect, &[])?;
                    Conversion { names: names.as_deref(), to_predict }.run(&records, parts)
                })
            };
            // The training set's notes were logged when the run first opened it.
            let is_reopened = first.is_some() && later.is_none();
            let (stored, parts) = if is_reopened { notes::collect(convert).0 } else { convert() }?;
            let first = first.get_or_insert_with(|| {
                report_column_types(&stored);
                let columns = stored.iter().flatten().cloned().collect();
                let mut inherited = Inherited {
                    key: own_key,
                    columns,
                    pad: BTreeMap::new(),
                    pad_to_multiple_of: None,
                };
                inherited.update_from(config);
                inherited
            });
            Self::new(config, first, &stored, parts)
        })
    }

    fn new(
        config: &RecordsConfig,
        first: &Inherited,
        stored: &[Option<Column>],
        [cells, ends]: [Bytes; 2],
    ) -> Result<Self> {
        let by_name: BTreeMap<&str, &Column> =
            first.columns.iter().map(|column| (&*column.name, column)).collect();
        let own_names = || stored.iter().flatten().map(|column| &*column.name);
        for name in config.pad.iter().flat_map(BTreeMap::keys) {
            if !by_name.contains_key(&**name) && own_names().all(|column| column != name) {
                bail!(
                    "pad names \"{name}\", which is no column of numbers; {}",
                    suggest::hint(name, own_names().take(notes::MAX_LISTED))
                );
            }
        }
        let (mut fields, mut pads) = (Vec::new(), Vec::new());
        for column in stored {
            let Some(Column { name, kind, row_shape, .. }) = column else {
                pads.push(None);
                continue;
            };
            // A small JSON file may show no fraction, and no short list, where the training set does.
            let of_first =
                by_name.get(&**name).filter(|first| first.row_shape.len() == row_shape.len());
            let kind = of_first.map_or(*kind, |first| first.kind.max(*kind));
            let sizes = row_shape.iter().enumerate();
            let row_shape = sizes
                .map(|(at, size)| {
                    size.filter(|_| of_first.is_none_or(|first| first.row_shape[at].is_some()))
                })
                .collect();
            let given = config.pad.as_ref().and_then(|pad| pad.get(name).copied());
            let given = given.or_else(|| first.pad.get(name)?.parse().ok());
            pads.push(Some(pad_of(name, kind, given)?));
            fields.push(Field { name: name.clone(), dtype: dtype_of(kind), row_shape });
        }
        let mut blank_targets = Vec::new();
        let is_padded_target =
            |column: &&Column| column.shaped_like.is_some() && column.row_shape.contains(&None);
        for target in first.columns.iter().filter(is_padded_target) {
            let find = |name: &str| fields.iter().position(|field| field.name == name);
            if let (None, Some(like)) =
                (find(&target.name), target.shaped_like.as_deref().and_then(find))
            {
                blank_targets.push(like);
                let row_shape = fields[like].row_shape.clone();
                fields.push(Field {
                    name: target.name.clone(),
                    dtype: dtype_of(target.kind),
                    row_shape,
                });
            }
        }
        let pad_to_multiple_of =
            config.pad_to_multiple_of.or(first.pad_to_multiple_of).unwrap_or(1);
        Ok(Self { fields, pads, blank_targets, pad_to_multiple_of, cells, ends })
    }

    /// The next cell of each of `rows`, as one tensor.
    fn collate(&self, rows: &mut [Reader], field: &Field, pad: Number) -> Result<Array> {
        let mut shape = vec![0; field.row_shape.len()];
        // Copies are measured, so that each reader stays at the start of the cell.
        for mut row in rows.iter().copied() {
            row.measure(&mut shape);
        }
        for (size, fixed) in shape.iter_mut().zip(&field.row_shape) {
            *size = fixed.unwrap_or(size.next_multiple_of(self.pad_to_multiple_of));
        }
        let (dtype, whole) = (field.dtype, [&[rows.len()], &shape[..]].concat());
        let mut bytes = zeros(&whole, dtype)?;
        bytes.chunks_exact_mut(dtype.size()).for_each(|element| pad.put(dtype, element));
        let stride = bytes.len() / rows.len().max(1);
        for (at, row) in rows.iter_mut().enumerate() {
            row.fill(&shape, dtype, &mut bytes[at * stride..][..stride]);
        }
        Array::new(dtype, whole, bytes)
    }
}

impl Inherited {
    /// Takes the padding that the training set names.
    pub fn update_from(&mut self, train: &RecordsConfig) {
        self.pad.extend(
            train.pad.iter().flatten().map(|(name, value)| (name.clone(), value.to_string())),
        );
        self.pad_to_multiple_of = train.pad_to_multiple_of.or(self.pad_to_multiple_of);
    }
}

/// Logged because a column's type is a guess: labels that are written as `1.0` become floats.
fn report_column_types(stored: &[Option<Column>]) {
    for kind in [Kind::Bool, Kind::Integer, Kind::Float] {
        let names =
            stored.iter().flatten().filter(|column| column.kind == kind).map(|column| &column.name);
        if names.clone().next().is_some() {
            notes::info(format!("these columns become {}: {}", dtype_of(kind), notes::list(names)));
        }
    }
}

fn dtype_of(kind: Kind) -> DType {
    match kind {
        Kind::Bool => DType::Bool,
        Kind::Integer => DType::I64,
        Kind::Float => DType::F32,
    }
}

fn pad_of(name: &str, kind: Kind, given: Option<f64>) -> Result<Number> {
    // Padded with 0, labels would teach the model to predict class 0 there.
    let is_labels = kind == Kind::Integer && name == "labels";
    let value = given.unwrap_or(if is_labels { IGNORE_INDEX as f64 } else { 0.0 });
    let fits = match kind {
        Kind::Bool => value == 0.0 || value == 1.0,
        Kind::Integer => value.fract() == 0.0,
        Kind::Float => true,
    };
    ensure!(fits, "pad.{name} is {value}, which its column of {} cannot hold", dtype_of(kind));
    Ok(Number::Float(value))
}

fn zeros(shape: &[usize], dtype: DType) -> Result<Vec<u8>> {
    let size = shape.iter().fold(dtype.size(), |size, &count| size.saturating_mul(count));
    zeroed_buffer(size)
}

impl Dataset for Padded {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        self.ends.len() / size_of::<u64>()
    }

    fn fetch(&self, indices: &[usize], _: RngKey) -> Result<Batch> {
        check_indices(indices, self.rows())?;
        let start = |row: usize| row.checked_sub(1).map_or(0, |before| self.ends.offset_at(before));
        let mut rows: Vec<Reader> =
            indices.iter().map(|&row| Reader(&self.cells[start(row)..])).collect();
        let mut tensors: Vec<(String, Array)> = Vec::new();
        for pad in &self.pads {
            let Some(pad) = pad else {
                rows.iter_mut().for_each(|row| row.measure(&mut []));
                continue;
            };
            let field = &self.fields[tensors.len()];
            let array = self.collate(&mut rows, field, *pad);
            tensors.push((
                field.name.clone(),
                array.with_context(|| format!("column \"{}\"", field.name))?,
            ));
        }
        for &like in &self.blank_targets {
            let (Field { name, dtype, .. }, shape) =
                (&self.fields[tensors.len()], tensors[like].1.shape().to_vec());
            let bytes = zeros(&shape, *dtype)?;
            tensors.push((name.clone(), Array::new(*dtype, shape, bytes)?));
        }
        Ok(Batch { tensors, rows: indices.len() })
    }
}
