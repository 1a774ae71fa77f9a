//! The headers of the two formats that hold one tensor: NumPy's `.npy`, and IDX.

use std::io::{ErrorKind, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::mapped::{ElementType, Layout};

/// How a `.npy` file starts.
pub const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// Far above what 64 dimensions need, which is the most that NumPy and PyTorch allow.
const MAX_HEADER_BYTES: usize = 1 << 16;

/// Reads a header, and leaves `input` at the first element.
pub fn read(input: &mut impl Read) -> Result<Layout> {
    let mut start = [0; 4];
    fill(input, &mut start)?;
    match start {
        [0x93, b'N', b'U', b'M'] => read_npy(input),
        [0, 0, element, dimensions] => read_idx(input, element, dimensions),
        _ => bail!("this is no .npy, IDX, .npz or safetensors file"),
    }
}

fn fill(input: &mut impl Read, buffer: &mut [u8]) -> Result<()> {
    input.read_exact(buffer).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => anyhow!("the file is truncated: it ends inside its header"),
        _ => anyhow!("the file is damaged: {error}"),
    })
}

fn read_idx(input: &mut impl Read, element: u8, dimensions: u8) -> Result<Layout> {
    let element = match element {
        0x08 => ElementType::U8,
        0x09 => ElementType::I8,
        0x0b => ElementType::I16,
        0x0c => ElementType::I32,
        0x0d => ElementType::F32,
        0x0e => ElementType::F64,
        _ => bail!("this is no .npy, IDX, .npz or safetensors file"),
    };
    let mut sizes = vec![0; 4 * usize::from(dimensions)];
    fill(input, &mut sizes)?;
    let shape = sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    // One integer for each sample is a label. IDX has no int64, which is what losses take.
    let widen = dimensions == 1 && element.is_integer();
    Ok(Layout { big_endian: true, widen, ..Layout::plain(element, shape) })
}

fn read_npy(input: &mut impl Read) -> Result<Layout> {
    let (mut start, mut length) = ([0; 4], [0; 4]);
    fill(input, &mut start)?;
    match start {
        [b'P', b'Y', 1, _] => fill(input, &mut length[..2])?,
        [b'P', b'Y', 2 | 3, _] => fill(input, &mut length)?,
        _ => bail!("this is no .npy file of versions 1 to 3"),
    }
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= MAX_HEADER_BYTES, "the file is damaged: its header claims {length} bytes");
    let mut text = vec![0; length];
    fill(input, &mut text)?;
    let text = String::from_utf8_lossy(&text).replace('"', "'");
    let damaged = || format!("the .npy header is damaged: {:.200}", text.trim().escape_debug());

    let descr = value_of(&text, "descr").with_context(damaged)?;
    ensure!(!descr.starts_with('['), "it is a structured array; save each field as its own array");
    let (element, big_endian) = element_of(between(descr, '\'', '\'').with_context(damaged)?)?;
    let column_major = match value_of(&text, "fortran_order") {
        Some(value) if value.starts_with("True") => true,
        Some(value) if value.starts_with("False") => false,
        _ => bail!(damaged()),
    };
    let shape = value_of(&text, "shape").and_then(shape_of).with_context(damaged)?;
    Ok(Layout { big_endian, column_major, ..Layout::plain(element, shape) })
}

/// What follows `key` in the text of a Python dict.
fn value_of<'a>(dict: &'a str, key: &str) -> Option<&'a str> {
    let (_, rest) = dict.split_once(&format!("'{key}'"))?;
    Some(rest.trim_start().strip_prefix(':')?.trim_start())
}

fn between(text: &str, open: char, close: char) -> Option<&str> {
    Some(text.strip_prefix(open)?.split_once(close)?.0)
}

fn shape_of(tuple: &str) -> Option<Vec<usize>> {
    let sizes = between(tuple, '(', ')')?.trim().split_terminator(',');
    // Python 2 wrote long integers as `3L`.
    sizes.map(|size| size.trim().trim_end_matches('L').parse().ok()).collect()
}

/// The element that NumPy's code stands for, and whether it is big-endian.
fn element_of(descr: &str) -> Result<(ElementType, bool)> {
    let element = match descr.trim_start_matches(['<', '>', '|', '=']) {
        "b1" | "?" => ElementType::Bool,
        "u1" => ElementType::U8,
        "u2" => ElementType::U16,
        "u4" => ElementType::U32,
        "u8" => ElementType::U64,
        "i1" => ElementType::I8,
        "i2" => ElementType::I16,
        "i4" => ElementType::I32,
        "i8" => ElementType::I64,
        "f2" => ElementType::F16,
        "f4" => ElementType::F32,
        "f8" => ElementType::F64,
        code if code.starts_with('O') => bail!(
            "it holds pickled Python objects, which are never loaded; save an array of numbers"
        ),
        code if code.starts_with(['U', 'S']) => bail!("it holds strings; save an array of numbers"),
        _ => bail!("its type {descr:?} is not supported; save booleans, integers or floats"),
    };
    Ok((element, descr.starts_with('>')))
}
