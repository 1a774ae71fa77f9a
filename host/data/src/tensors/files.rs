//! Finds the tensors in a file: safetensors, `.npz`, `.npy` or IDX, the last two also gzipped.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use zip::{CompressionMethod, ZipArchive};

use super::header;
use super::mapped::{ElementType, Layout, MappedTensor};
use crate::bytes::{Bytes, copy_unpacked};
use crate::cache::{self, Key};

/// No deflated stream unpacks to more than this many times its size.
const MAX_DEFLATE_RATIO: usize = 1032;

/// What a file holds.
pub enum Contents {
    /// One tensor without a name.
    One(MappedTensor),
    /// Tensors by name.
    Named(Vec<(String, MappedTensor)>),
}

/// Reads a file of any of the formats, which its first bytes tell apart.
pub fn read(bytes: &Bytes) -> Result<Contents> {
    let has_json_header = bytes.get(8) == Some(&b'{') && bytes[4..8] == [0; 4];
    if has_json_header {
        read_safetensors(bytes).map(Contents::Named)
    } else if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06") {
        read_npz(bytes).map(Contents::Named)
    } else if bytes.is_gzip() {
        unpack(bytes, MultiGzDecoder::new(&bytes[..])).map(Contents::One)
    } else if bytes.get(8..10) == Some(b"{\"") && !bytes.starts_with(header::NPY_MAGIC) {
        read_safetensors(bytes).map(Contents::Named)
    } else {
        read_in_place(bytes).map(Contents::One)
    }
}

fn read_in_place(bytes: &Bytes) -> Result<MappedTensor> {
    let mut rest = &bytes[..];
    let layout = header::read(&mut rest)?;
    MappedTensor::new(layout, bytes.slice(bytes.len() - rest.len(), rest.len())?)
}

/// Reads the tensor that `input` decompresses from `packed`, by way of the cache.
fn unpack(packed: &[u8], mut input: impl Read) -> Result<MappedTensor> {
    let layout = header::read(&mut input)?;
    let size = layout.size()?;
    ensure!(
        size / MAX_DEFLATE_RATIO <= packed.len(),
        "the file is truncated, or its header is wrong: shape {:?} needs {size} bytes, which {} \
         compressed bytes cannot hold",
        layout.shape,
        packed.len()
    );
    let ((), [bytes]) = cache::get(&Key::new("unpacked", &[packed], &())?, |[out]| {
        // One extra byte verifies the checksum, and bounds the work if the header is wrong.
        let found = copy_unpacked(&mut input.take(size as u64 + 1), out)?;
        ensure!(found <= size, "the file is too long for its shape {:?}", layout.shape);
        layout.expect_size(found)
    })?;
    MappedTensor::new(layout, bytes)
}

fn read_npz(bytes: &Bytes) -> Result<Vec<(String, MappedTensor)>> {
    let mut archive = ZipArchive::new(Cursor::new(&bytes[..]))
        .context("the .npz archive is truncated or damaged")?;
    ensure!(
        !archive.file_names().any(|name| name.ends_with("data.pkl")),
        "this is a pickle from torch.save, which is never loaded; save the tensors with \
         safetensors.torch.save_file"
    );
    let mut tensors = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index).context("the .npz archive is damaged")?;
        if member.is_dir() || member.name().starts_with("__MACOSX/") {
            continue;
        }
        let name = member.name().strip_suffix(".npy").unwrap_or(member.name()).to_owned();
        let packed =
            bytes.slice(member.data_start() as usize, member.compressed_size() as usize)?;
        let tensor = match member.compression() {
            CompressionMethod::Stored => read_in_place(&packed),
            _ => unpack(&packed, member),
        };
        tensors.push((name.clone(), tensor.with_context(|| format!("array \"{name}\""))?));
    }
    Ok(tensors)
}

fn read_safetensors(bytes: &Bytes) -> Result<Vec<(String, MappedTensor)>> {
    let (header_size, metadata) = SafeTensors::read_metadata(bytes).map_err(|error| {
        let size = bytes.len();
        match error {
            SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
                anyhow!(
                    "the file is truncated, or its header is wrong: {size} bytes do not match it"
                )
            }
            _ => anyhow!("the safetensors header is damaged: {error}"),
        }
    })?;
    let mut tensors = Vec::new();
    for (name, info) in metadata.tensors() {
        let (start, end) = info.data_offsets;
        let tensor = element_of(info.dtype).and_then(|element| {
            let data = bytes.slice(start.saturating_add(8 + header_size), end - start)?;
            MappedTensor::new(Layout::plain(element, info.shape.clone()), data)
        });
        tensors.push((name.clone(), tensor.with_context(|| format!("tensor \"{name}\""))?));
    }
    Ok(tensors)
}

fn element_of(dtype: Dtype) -> Result<ElementType> {
    Ok(match dtype {
        Dtype::BOOL => ElementType::Bool,
        Dtype::U8 => ElementType::U8,
        Dtype::U16 => ElementType::U16,
        Dtype::U32 => ElementType::U32,
        Dtype::U64 => ElementType::U64,
        Dtype::I8 => ElementType::I8,
        Dtype::I16 => ElementType::I16,
        Dtype::I32 => ElementType::I32,
        Dtype::I64 => ElementType::I64,
        Dtype::F16 => ElementType::F16,
        Dtype::BF16 => ElementType::BF16,
        Dtype::F32 => ElementType::F32,
        Dtype::F64 => ElementType::F64,
        _ => bail!("its type {dtype:?} is not supported; save booleans, integers or floats"),
    })
}
