//! Named arrays as safetensors.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use crate::array::{Array, DType, NamedArrays};
use crate::storage;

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

/// Writes `arrays` to `file` one by one, with no second copy in memory.
pub fn write(arrays: &NamedArrays, file: &mut dyn Write) -> Result<()> {
    // Wide elements go first, so that every tensor is aligned.
    let mut sorted: Vec<_> = arrays.iter().collect();
    sorted.sort_by_key(|(name, array)| (std::cmp::Reverse(array.dtype().size()), name));
    let mut end = 0;
    let mut index = Vec::new();
    for (name, array) in &sorted {
        let (_, dtype) =
            TYPES.into_iter().find(|t| t.0 == array.dtype()).context("unknown type")?;
        let data_offsets = (end, end + array.bytes().len());
        end = data_offsets.1;
        index.push((name.clone(), TensorInfo { dtype, shape: array.shape().into(), data_offsets }));
    }
    // `transformers` loads only files that say they are PyTorch's.
    let format = [("format".to_owned(), "pt".to_owned())].into();
    let mut header = serde_json::to_vec(&Metadata::new(Some(format), index)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    Ok(sorted.iter().try_for_each(|(_, array)| file.write_all(array.bytes()))?)
}

/// Replaces the file at `path` with `arrays`, whole or not at all.
pub fn save(arrays: &NamedArrays, path: &Path) -> Result<()> {
    storage::replace_with(path, |file| write(arrays, file))
}

/// The arrays in the bytes of a safetensors file, by name.
pub fn read(bytes: &[u8]) -> Result<NamedArrays> {
    let mut arrays = Vec::new();
    for (name, view) in SafeTensors::deserialize(bytes)?.iter() {
        let Some((dtype, _)) = TYPES.into_iter().find(|t| t.1 == view.dtype()) else {
            bail!("tensor \"{name}\" has the unsupported type {:?}", view.dtype());
        };
        arrays.push((name.to_owned(), Array::new(dtype, view.shape().into(), view.data().into())?));
    }
    arrays.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(arrays)
}
