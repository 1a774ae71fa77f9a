//! Between the core's arrays and tch's tensors.

use std::sync::Arc;

use anyhow::{Result, bail};
use roundpen_core::array::{Array, DType, SharedBytes};
use roundpen_core::data::Batch;
use tch::{Device, Kind, Tensor};

use crate::bridge::transfer::{self, Download};
use crate::memory;

/// From this many bytes on, a copy is worth threads and a mapping of its own.
const LARGE_COPY: usize = 2 << 20;

/// tch's name for a type.
pub fn kind_of(dtype: DType) -> Kind {
    match dtype {
        DType::Bool => Kind::Bool,
        DType::U8 => Kind::Uint8,
        DType::I8 => Kind::Int8,
        DType::I16 => Kind::Int16,
        DType::I32 => Kind::Int,
        DType::I64 => Kind::Int64,
        DType::F16 => Kind::Half,
        DType::BF16 => Kind::BFloat16,
        DType::F32 => Kind::Float,
        DType::F64 => Kind::Double,
    }
}

/// The core's name for a type.
pub fn dtype_of(kind: Kind) -> Result<DType> {
    Ok(match kind {
        Kind::Bool => DType::Bool,
        Kind::Uint8 => DType::U8,
        Kind::Int8 => DType::I8,
        Kind::Int16 => DType::I16,
        Kind::Int => DType::I32,
        Kind::Int64 => DType::I64,
        Kind::Half => DType::F16,
        Kind::BFloat16 => DType::BF16,
        Kind::Float => DType::F32,
        Kind::Double => DType::F64,
        other => bail!("tensors of type {other:?} are not supported"),
    })
}

/// The size of each dimension.
pub fn shape_of(tensor: &Tensor) -> Vec<usize> {
    tensor.size().into_iter().map(|size| size as usize).collect()
}

/// A copy of a tensor on any device.
pub fn to_array(tensor: &Tensor) -> Result<Array> {
    let (dtype, count) = (dtype_of(tensor.f_kind()?)?, tensor.numel());
    let mut bytes = vec![0; count * dtype.size()];
    if count > 0 {
        tensor.f_copy_data_u8(&mut bytes, count)?;
    }
    Array::new(dtype, shape_of(tensor), bytes)
}

/// A copy of a tensor for a checkpoint, of which clones make no further copy.
pub fn download(tensor: &Tensor) -> Result<Array> {
    let dtype = dtype_of(tensor.f_kind()?)?;
    let length = tensor.numel() * dtype.size();
    let is_large_block = length >= LARGE_COPY
        && tensor.device() == Device::Cpu
        && is_dense(tensor)
        && tensor.stride().is_sorted_by(|outer, inner| outer >= inner)
        // A Python subclass that wraps other tensors has no memory of its own.
        && !tensor.data_ptr().is_null();
    let copy: SharedBytes = if is_large_block {
        // SAFETY: the tensor is borrowed, and its elements fill this many bytes of host memory.
        let bytes = unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), length) };
        Arc::new(memory::copy_to_new_pages(bytes)?)
    } else {
        Arc::new(Download::of(tensor)?)
    };
    Array::shared(dtype, shape_of(tensor), copy)
}

/// A tensor on the CPU, which takes over the array's memory where that is aligned well enough.
pub fn to_tensor(array: Array) -> Result<Tensor> {
    if !array.bytes().is_empty() && array.is_aligned() {
        return transfer::adopt(array);
    }
    from_bytes(array.dtype(), array.shape(), array.bytes())
}

/// A tensor on `device`.
pub fn to_device(array: Array, device: Device) -> Result<Tensor> {
    match device {
        Device::Cpu => to_tensor(array),
        _ => Ok(transfer::upload(&[&array], device)?.remove(0)),
    }
}

/// Copies of a batch's arrays on a GPU.
pub fn upload(batch: &Batch, device: Device) -> Result<Vec<Tensor>> {
    transfer::upload(&batch.tensors.iter().map(|(_, array)| array).collect::<Vec<_>>(), device)
}

/// A tensor on the CPU with a copy of `bytes`.
pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
    let sizes: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
    let tensor = Tensor::f_empty(&sizes, (kind_of(dtype), Device::Cpu))?;
    if shape.iter().product::<usize>() * dtype.size() != bytes.len() {
        bail!("{} bytes do not make a {dtype} tensor of shape {shape:?}", bytes.len());
    }
    if !bytes.is_empty() {
        // SAFETY: the new tensor is contiguous, on the CPU, and as long as `bytes`.
        unsafe { bytes.as_ptr().copy_to_nonoverlapping(tensor.data_ptr().cast(), bytes.len()) };
    }
    Ok(tensor)
}

/// The elements of a tensor without gaps or overlaps, in the order of its memory, as a view.
pub fn flat(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_detach()?.f_as_strided([tensor.numel() as i64], [1], None)?)
}

/// Whether the tensor's elements fill a stretch of memory, once each.
pub fn is_dense(tensor: &Tensor) -> bool {
    let mut dimensions: Vec<_> = tensor.stride().into_iter().zip(tensor.size()).collect();
    dimensions.retain(|&(_, size)| size > 1);
    dimensions.sort_unstable();
    let next = |expected, &(stride, size): &(i64, i64)| (stride == expected).then(|| stride * size);
    dimensions.iter().try_fold(1, next).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_is_a_copy_in_row_major_order() {
        let mut tensor = Tensor::arange(6, (Kind::Float, Device::Cpu)).view([3, 2]).narrow(0, 1, 2);
        let [plain, transposed] = [&tensor, &tensor.tr()].map(|tensor| download(tensor).unwrap());
        let _ = tensor.fill_(0);
        assert_eq!(
            [plain.to_f64(), transposed.to_f64()],
            [[2.0, 3.0, 4.0, 5.0], [2.0, 4.0, 3.0, 5.0]]
        );
    }

    #[test]
    fn a_large_download_is_a_copy_too() {
        let whole = Tensor::arange(3 * 400_001, (Kind::Float, Device::Cpu)).view([3, 400_001]);
        let mut tensor = whole.narrow(0, 1, 2);
        let views = [tensor.shallow_clone(), tensor.tr()];
        let expected = views.each_ref().map(|view| to_array(view).unwrap());
        let copies = views.each_ref().map(|view| download(view).unwrap());
        let _ = tensor.fill_(0);
        assert!(copies == expected);
    }

    #[test]
    fn arrays_of_every_type_survive_the_round_trip() {
        use DType::*;
        for dtype in [Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64] {
            for shape in [vec![], vec![0, 3], vec![2, 3]] {
                let length = shape.iter().product::<usize>() * dtype.size();
                let bytes = (0..length).map(|i| (i % 2) as u8).collect();
                let array = Array::new(dtype, shape, bytes).unwrap();
                let tensor = to_tensor(array.clone()).unwrap();
                assert_eq!((tensor.kind(), to_array(&tensor).unwrap()), (kind_of(dtype), array));
            }
        }
    }
}
