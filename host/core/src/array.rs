//! Plain tensors in host memory: what crosses between data, models, plugins and checkpoints.

use std::fmt;

use anyhow::{Result, ensure};

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    U8,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether elements are floating-point numbers.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// PyTorch's name for the type.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A contiguous, row-major, little-endian tensor.
#[derive(Clone, Debug, Eq)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    /// The elements begin at `start`, after the padding that aligns them.
    buffer: Vec<u8>,
    start: usize,
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, self.shape(), self.bytes()) == (other.dtype, other.shape(), other.bytes())
    }
}

impl Array {
    /// Wraps `bytes`, which must hold exactly the elements of `shape`.
    pub fn new(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>) -> Result<Self> {
        let needed = shape.iter().try_fold(dtype.size(), |size, &n| size.checked_mul(n));
        ensure!(
            needed == Some(bytes.len()),
            "{} bytes do not make a {dtype} tensor of shape {shape:?}",
            bytes.len()
        );
        Ok(Self { dtype, shape, buffer: bytes, start: 0 })
    }

    /// A `float32` array.
    pub fn from_f32(shape: Vec<usize>, values: &[f32]) -> Result<Self> {
        Self::new(DType::F32, shape, values.iter().flat_map(|v| v.to_le_bytes()).collect())
    }

    /// An `int64` array.
    pub fn from_i64(shape: Vec<usize>, values: &[i64]) -> Result<Self> {
        Self::new(DType::I64, shape, values.iter().flat_map(|v| v.to_le_bytes()).collect())
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// The elements' bytes, to change in place.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.start..]
    }

    /// Whether a tensor can take over this memory as it lies.
    ///
    /// MKL's rounding depends on the alignment of its inputs, and exact resume on its rounding, so
    /// floating-point numbers must lie as libtorch would have laid them.
    pub fn is_aligned(&self) -> bool {
        self.bytes().as_ptr().addr().is_multiple_of(self.alignment())
    }

    /// Moves the elements so that [`Array::is_aligned`] holds.
    pub(crate) fn align(&mut self) {
        if self.is_aligned() {
            return;
        }
        let (length, alignment) = (self.bytes().len(), self.alignment());
        self.buffer.reserve_exact(alignment);
        self.buffer.resize(self.buffer.len() + alignment, 0);
        let start = self.buffer.as_ptr().addr().wrapping_neg() % alignment;
        self.buffer.copy_within(self.start..self.start + length, start);
        self.buffer.truncate(start + length);
        self.start = start;
    }

    fn alignment(&self) -> usize {
        if self.dtype.is_float() { 64 } else { self.dtype.size() }
    }

    /// Gives up the elements' bytes.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.buffer.drain(..self.start);
        self.buffer
    }

    /// Every element as an `f64`.
    pub fn to_f64(&self) -> Vec<f64> {
        fn read<const N: usize>(bytes: &[u8], one: impl Fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().map(|&element| one(element)).collect()
        }
        let bytes = self.bytes();
        match self.dtype {
            DType::Bool | DType::U8 => read(bytes, |b| u8::from_le_bytes(b).into()),
            DType::I8 => read(bytes, |b| i8::from_le_bytes(b).into()),
            DType::I16 => read(bytes, |b| i16::from_le_bytes(b).into()),
            DType::I32 => read(bytes, |b| i32::from_le_bytes(b).into()),
            DType::I64 => read(bytes, |b| i64::from_le_bytes(b) as f64),
            DType::F16 => read(bytes, |b| half::f16::from_le_bytes(b).into()),
            DType::BF16 => read(bytes, |b| half::bf16::from_le_bytes(b).into()),
            DType::F32 => read(bytes, |b| f32::from_le_bytes(b).into()),
            DType::F64 => read(bytes, f64::from_le_bytes),
        }
    }
}

/// Arrays by name, in a fixed order.
pub type NamedArrays = Vec<(String, Array)>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aligning_keeps_the_elements() {
        let make = |count| Array::from_f32(vec![count], &vec![count as f32; count]).unwrap();
        // All alive at once, so that they lie at many offsets.
        let mut arrays: Vec<_> = (0..50).map(make).collect();
        assert!(!arrays.iter().all(Array::is_aligned));
        for (count, array) in arrays.iter_mut().enumerate() {
            array.align();
            let mut copy = array.clone();
            copy.align();
            assert!(array.is_aligned() && copy.is_aligned());
            assert_eq!(*array, make(count));
            assert_eq!(copy.into_bytes(), make(count).into_bytes());
        }
    }
}
