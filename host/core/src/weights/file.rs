//! One safetensors file.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::array::{Array, DType, NamedArrays};
use crate::storage;

/// The limit that the format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const TYPES: [(DType, Dtype); 10] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// Tensors by name, of which only those that are being read take host memory.
pub trait TensorSource {
    /// The name of each.
    fn names(&self) -> Vec<String>;

    /// The type and the shape of one.
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)>;

    /// A copy of one.
    fn read(&self, name: &str) -> Result<Array>;

    /// A copy of a part of one, along dimension 0.
    fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Array> {
        self.read(name)?.narrow(0, rows)
    }

    /// Where one lies in the whole tensor, if it is only this rank's shard.
    fn shard(&self, _name: &str) -> Option<Shard> {
        None
    }

    /// A copy of all.
    fn read_all(&self) -> Result<InMemory> {
        let read = |(name, ..): Entry| Ok((name.clone(), self.read(&name)?));
        file_order(self)?.into_iter().map(read).collect()
    }
}

/// Tensors that are all in host memory.
pub type InMemory = BTreeMap<String, Array>;

impl TensorSource for InMemory {
    fn names(&self) -> Vec<String> {
        self.keys().cloned().collect()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        let array = self.get(name).with_context(|| missing(name))?;
        Ok((array.dtype(), array.shape().into()))
    }

    fn read(&self, name: &str) -> Result<Array> {
        self.get(name).cloned().with_context(|| missing(name))
    }
}

/// A tensor's name, type and shape.
pub type Entry = (String, DType, Vec<usize>);

/// The order in which tensors are stored. Wide elements go first, so that every tensor is aligned.
pub fn file_order(source: &(impl TensorSource + ?Sized)) -> Result<Vec<Entry>> {
    let entry = |name: String| source.describe(&name).map(|(dtype, shape)| (name, dtype, shape));
    let mut entries = source.names().into_iter().map(entry).collect::<Result<Vec<_>>>()?;
    entries.sort_by_cached_key(|(name, dtype, _)| (Reverse(dtype.size()), name.clone()));
    Ok(entries)
}

/// Writes all of `source` to `file`.
pub fn write(source: &dyn TensorSource, file: &mut dyn Write) -> Result<()> {
    write_entries(source, &file_order(source)?, None, file)
}

/// Writes some of `source`, given in [`file_order`], with a further entry of metadata.
pub fn write_entries(
    source: &dyn TensorSource,
    entries: &[Entry],
    metadata: Option<(String, String)>,
    file: &mut dyn Write,
) -> Result<()> {
    let (mut index, mut end) = (Vec::new(), 0);
    for (name, element, shape) in entries.iter().cloned() {
        let (_, dtype) = TYPES.into_iter().find(|t| t.0 == element).context("unknown type")?;
        let data_offsets = (end, end + shape.iter().product::<usize>() * element.size());
        end = data_offsets.1;
        index.push((name, TensorInfo { dtype, shape, data_offsets }));
    }
    // `transformers` loads only files that say they are PyTorch's.
    let format = metadata.into_iter().chain([("format".into(), "pt".into())]).collect();
    let mut header = serde_json::to_vec(&Metadata::new(Some(format), index)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    entries.iter().try_for_each(|(name, ..)| Ok(file.write_all(source.read(name)?.bytes())?))
}

/// Replaces the file at `path` with all of `source`, whole or not at all.
pub fn save(source: &dyn TensorSource, path: &Path) -> Result<()> {
    storage::replace_with(path, |file| write(source, file))
}

/// The arrays in the bytes of a safetensors file, by name.
pub fn read(bytes: &[u8]) -> Result<NamedArrays> {
    let (start, header) = read_header(bytes, bytes.len() as u64)?;
    let array = |(name, info): (String, &TensorInfo)| {
        let data = bytes[start as usize..][info.data_offsets.0..info.data_offsets.1].into();
        Ok((name.clone(), Array::new(dtype_of(&name, info)?, info.shape.clone(), data)?))
    };
    Ok(header.tensors().into_iter().map(array).collect::<Result<InMemory>>()?.into_iter().collect())
}

/// An open safetensors file.
pub struct TensorFile {
    file: File,
    /// Where the tensors' bytes begin.
    start: u64,
    pub(super) header: Metadata,
}

impl TensorFile {
    /// Reads the header, and checks it against the file's length.
    pub fn new(file: File) -> Result<Self> {
        let (start, header) = read_header(&file, file.metadata()?.len())?;
        Ok(Self { file, start, header })
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).with_context(|| missing(name))
    }
}

impl TensorSource for TensorFile {
    fn names(&self) -> Vec<String> {
        self.header.tensors().into_iter().collect::<BTreeMap<_, _>>().into_keys().collect()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        let info = self.info(name)?;
        Ok((dtype_of(name, info)?, info.shape.clone()))
    }

    fn read(&self, name: &str) -> Result<Array> {
        let ((dtype, shape), (from, to)) = (self.describe(name)?, self.info(name)?.data_offsets);
        let mut bytes = vec![0; to - from];
        self.file.read_exact_at(&mut bytes, self.start + from as u64)?;
        Array::new(dtype, shape, bytes)
    }

    fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Array> {
        let ((dtype, mut shape), (from, _)) = (self.describe(name)?, self.info(name)?.data_offsets);
        ensure!(shape.first().is_some_and(|&all| rows.end <= all), "{name} has no rows {rows:?}");
        let row = shape[1..].iter().product::<usize>() * dtype.size();
        let mut bytes = vec![0; rows.len() * row];
        self.file.read_exact_at(&mut bytes, self.start + (from + rows.start * row) as u64)?;
        shape[0] = rows.len();
        Array::new(dtype, shape, bytes)
    }
}

/// Reads the header of a file of `length` bytes. Returns the offset at which it ends, and the header.
fn read_header(mut file: impl Read, length: u64) -> Result<(u64, Metadata)> {
    let mut size = [0; 8];
    file.read_exact(&mut size).context("it is too short to have a header")?;
    let size = u64::from_le_bytes(size);
    ensure!(size <= MAX_HEADER_BYTES.min(length), "it does not begin with a header's length");
    let mut json = vec![0; size as usize];
    file.read_exact(&mut json).context("its header is cut short")?;
    let header: Metadata = serde_json::from_slice(&json).context("its header is malformed")?;
    let expected = (8 + size).saturating_add(header.data_len() as u64);
    ensure!(length == expected, "it has {length} bytes, but its header describes {expected}");
    Ok((8 + size, header))
}

fn dtype_of(name: &str, info: &TensorInfo) -> Result<DType> {
    let found = TYPES.into_iter().find(|t| t.1 == info.dtype).map(|t| t.0);
    found.with_context(|| format!("tensor \"{name}\" has the unsupported type {:?}", info.dtype))
}

pub(super) fn missing(name: &str) -> String {
    format!("there is no tensor \"{name}\"")
}

/// Where a rank's rows lie in a tensor that is sharded along dimension 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// The first of them.
    pub start: usize,
    /// The rows of the whole tensor.
    pub whole_rows: usize,
    /// Whether this is the lowest of the ranks that hold these rows.
    pub is_first_replica: bool,
}
