//! Plain tensors in host memory: what crosses between data, models, plugins and checkpoints.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, ensure};

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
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
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
}

/// Memory that an array reads without owning it.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone)]
enum Storage {
    /// The elements begin at `start`, after the padding that aligns them.
    Owned {
        buffer: Vec<u8>,
        start: usize,
    },
    Shared(SharedBytes),
}

impl Storage {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned { buffer, start } => &buffer[*start..],
            Self::Shared(bytes) => (**bytes).as_ref(),
        }
    }

    /// The buffer and the elements' start in it, after a copy if they were shared.
    fn make_mut(&mut self) -> (&mut Vec<u8>, &mut usize) {
        match self {
            Self::Owned { buffer, start } => (buffer, start),
            Self::Shared(_) => {
                *self = Self::Owned { buffer: self.bytes().to_vec(), start: 0 };
                self.make_mut()
            }
        }
    }
}

impl PartialEq for Storage {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Storage {}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

impl Array {
    /// Wraps `bytes`, which must hold exactly the elements of `shape`.
    pub fn new(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>) -> Result<Self> {
        Self::checked(dtype, shape, Storage::Owned { buffer: bytes, start: 0 })
    }

    /// As [`Array::new`], over shared memory, which clones of the array do not copy.
    pub fn shared(dtype: DType, shape: Vec<usize>, bytes: SharedBytes) -> Result<Self> {
        Self::checked(dtype, shape, Storage::Shared(bytes))
    }

    fn checked(dtype: DType, shape: Vec<usize>, storage: Storage) -> Result<Self> {
        let bytes = storage.bytes();
        let needed = shape.iter().try_fold(dtype.size(), |size, &n| size.checked_mul(n));
        ensure!(
            needed == Some(bytes.len()),
            "{} bytes do not make a {dtype} tensor of shape {shape:?}",
            bytes.len()
        );
        Ok(Self { dtype, shape, storage })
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
        self.storage.bytes()
    }

    /// The elements' bytes, to change in place.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let (buffer, start) = self.storage.make_mut();
        &mut buffer[*start..]
    }

    /// Whether a tensor can take over this memory without a copy.
    ///
    /// MKL's rounding depends on the alignment of its inputs. For a resume to be exact,
    /// floating-point numbers therefore need the alignment that libtorch's allocator gives.
    pub fn is_aligned(&self) -> bool {
        matches!(self.storage, Storage::Owned { .. })
            && self.bytes().as_ptr().addr().is_multiple_of(self.alignment())
    }

    /// Moves the elements so that [`Array::is_aligned`] holds.
    pub fn align(&mut self) {
        if self.is_aligned() {
            return;
        }
        let (length, alignment) = (self.bytes().len(), self.alignment());
        let (buffer, start) = self.storage.make_mut();
        buffer.reserve_exact(alignment);
        buffer.resize(buffer.len() + alignment, 0);
        let aligned = buffer.as_ptr().addr().wrapping_neg() % alignment;
        buffer.copy_within(*start..*start + length, aligned);
        buffer.truncate(aligned + length);
        *start = aligned;
    }

    fn alignment(&self) -> usize {
        if self.dtype.is_float() { 64 } else { self.dtype.size() }
    }

    /// A copy of the elements whose index in `dimension` is within `range`.
    pub fn narrow(&self, dimension: usize, range: std::ops::Range<usize>) -> Result<Self> {
        let mut shape = self.shape.clone();
        let fits = shape.get(dimension).is_some_and(|&size| range.end <= size);
        ensure!(fits, "a tensor of shape {shape:?} has no {range:?} in dimension {dimension}");
        let stride = shape[dimension + 1..].iter().product::<usize>() * self.dtype.size();
        let blocks = self.bytes().chunks((shape[dimension] * stride).max(1));
        let parts: Vec<_> = blocks.map(|b| &b[range.start * stride..range.end * stride]).collect();
        shape[dimension] = range.len();
        Self::new(self.dtype, shape, parts.concat())
    }

    /// Gives up the elements' bytes.
    pub fn into_bytes(mut self) -> Vec<u8> {
        let (buffer, start) = self.storage.make_mut();
        buffer.drain(..*start);
        std::mem::take(buffer)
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
    fn a_change_to_a_shared_array_stays_its_own() {
        let first = Array::shared(DType::U8, vec![2], Arc::new([1, 2])).unwrap();
        let mut second = first.clone();
        assert_eq!(first.bytes().as_ptr(), second.bytes().as_ptr());
        second.bytes_mut()[0] = 3;
        assert_eq!((first.into_bytes(), second.into_bytes()), (vec![1, 2], vec![3, 2]));
    }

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
