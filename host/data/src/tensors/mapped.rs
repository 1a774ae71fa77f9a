//! A tensor as a file holds it, and how its samples are read.

use std::io::Write;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::array::DType;
use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;
use crate::cache::{self, Key};

/// The types of element that files hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ElementType {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

impl ElementType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::U16 => 2,
            Self::U32 => 4,
            _ => self.dtype().size(),
        }
    }

    /// The type in a batch. Few of PyTorch's operators take the wide unsigned types.
    pub fn dtype(self) -> DType {
        match self {
            Self::Bool => DType::Bool,
            Self::U8 => DType::U8,
            Self::I8 => DType::I8,
            Self::I16 => DType::I16,
            Self::I32 => DType::I32,
            Self::U16 | Self::U32 | Self::U64 | Self::I64 => DType::I64,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
        }
    }

    /// Whether elements are whole numbers.
    pub fn is_integer(self) -> bool {
        self != Self::Bool && !self.dtype().is_float()
    }

    fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

/// The most dimensions of a tensor, as in NumPy and PyTorch.
const MAX_DIMENSIONS: usize = 64;

/// What a file's header says of the bytes after it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub element: ElementType,
    pub shape: Vec<usize>,
    pub big_endian: bool,
    /// Whether the first index changes fastest, as in Fortran.
    pub column_major: bool,
    /// Whether integers are given as `int64`, whatever their size.
    pub widen: bool,
}

impl Layout {
    /// Little-endian and row-major.
    pub fn plain(element: ElementType, shape: Vec<usize>) -> Self {
        Self { element, shape, big_endian: false, column_major: false, widen: false }
    }

    /// How many bytes the elements take.
    pub fn size(&self) -> Result<usize> {
        let dimensions = self.shape.len();
        ensure!(
            dimensions <= MAX_DIMENSIONS,
            "the header claims {dimensions} dimensions, and the limit is {MAX_DIMENSIONS}"
        );
        let size = self.shape.iter().try_fold(self.element.size(), |size, &n| size.checked_mul(n));
        size.with_context(|| format!("the header claims the impossible shape {:?}", self.shape))
    }

    /// Fails unless the elements take exactly `found` bytes.
    pub fn expect_size(&self, found: usize) -> Result<()> {
        let (needed, shape) = (self.size()?, &self.shape);
        let fault = if found < needed { "is truncated" } else { "is too long" };
        ensure!(
            found == needed,
            "the file {fault}, or its header is wrong: shape {shape:?} needs {needed} bytes of \
             data, and there are {found}"
        );
        Ok(())
    }
}

/// A row-major tensor in a mapped file, with at least one sample and one element in each.
#[derive(Clone, Debug)]
pub struct MappedTensor {
    layout: Layout,
    bytes: Bytes,
}

impl MappedTensor {
    /// The tensor that `bytes` hold.
    pub fn new(mut layout: Layout, mut bytes: Bytes) -> Result<Self> {
        layout.expect_size(bytes.len())?;
        match layout.shape[..] {
            [] => bail!("it is a single number; dimension 0 must be the rows"),
            [0, ..] => bail!("it has no rows"),
            _ => ensure!(!bytes.is_empty(), "its rows are empty: the shape is {:?}", layout.shape),
        }
        if layout.column_major && layout.shape.len() > 1 {
            // Without transposing, each sample would touch a page for each of its elements.
            let key = Key::new("transposed", &[&bytes], &layout)?;
            ((), [bytes]) = cache::get(&key, |[out]| write_row_major(&layout, &bytes, out))?;
        }
        layout.column_major = false;
        Ok(Self { layout, bytes })
    }

    /// The same elements in one dimension, given as `int64`.
    pub fn into_ids(mut self) -> Result<Self> {
        ensure!(self.layout.element.is_integer(), "it holds {}, not token ids", self.dtype());
        self.layout.shape = vec![self.layout.shape.iter().product()];
        self.layout.widen = true;
        Ok(self)
    }

    /// How the file stores each element.
    pub fn element(&self) -> ElementType {
        self.layout.element
    }

    /// The type of the arrays that it gives.
    pub fn dtype(&self) -> DType {
        if self.layout.widen { DType::I64 } else { self.layout.element.dtype() }
    }

    /// The size of dimension 0.
    pub fn rows(&self) -> usize {
        self.layout.shape[0]
    }

    /// The sizes of the other dimensions.
    pub fn row_shape(&self) -> &[usize] {
        &self.layout.shape[1..]
    }

    /// Appends the samples in `spans`, as little-endian elements of [`Self::dtype`].
    pub fn append(&self, spans: &[Range<usize>], out: &mut Vec<u8>) -> Result<()> {
        let row_size = self.bytes.len() / self.rows();
        let ranges = spans.iter().map(|rows| rows.start * row_size..rows.end * row_size);
        let Layout { element, big_endian, .. } = self.layout;
        let (size, new_size) = (element.size(), self.dtype().size());
        let needs_check = matches!(element, ElementType::Bool | ElementType::U64);
        if size == new_size && (size == 1 || !big_endian) && !needs_check {
            return self.bytes.copy(ranges, out);
        }
        let mut source = Vec::new();
        self.bytes.copy(ranges, &mut source)?;
        if element == ElementType::Bool {
            // Any byte but 0 and 1 in a bool is undefined behaviour to libtorch.
            out.extend(source.iter().map(|&byte| u8::from(byte != 0)));
            return Ok(());
        }
        for (row, source) in spans.iter().cloned().flatten().zip(source.chunks_exact(row_size)) {
            for stored in source.chunks_exact(size) {
                let mut wide = [0; 8];
                wide[..size].copy_from_slice(stored);
                if big_endian {
                    wide[..size].reverse();
                }
                if wide[size - 1] >= 0x80 {
                    ensure!(element != ElementType::U64, "row {row} has a number beyond int64");
                    wide[size..].fill(if element.is_signed() { 0xff } else { 0 });
                }
                out.extend_from_slice(&wide[..new_size]);
            }
        }
        Ok(())
    }
}

fn write_row_major(layout: &Layout, bytes: &[u8], out: &mut impl Write) -> Result<()> {
    let (size, shape) = (layout.element.size(), &layout.shape);
    let strides: Vec<usize> =
        (0..shape.len()).map(|axis| size * shape[..axis].iter().product::<usize>()).collect();
    let (mut index, mut offset) = (vec![0; shape.len()], 0);
    for _ in 0..bytes.len() / size {
        out.write_all(&bytes[offset..offset + size])?;
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            offset += strides[axis];
            if index[axis] < shape[axis] {
                break;
            }
            index[axis] = 0;
            offset -= strides[axis] * shape[axis];
        }
    }
    Ok(())
}
