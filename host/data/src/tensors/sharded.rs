//! Tensors in several files, joined along dimension 0.

use anyhow::{Context, Result, ensure};
use roundpen_core::array::{Array, DType};

use super::mapped::MappedTensor;
use crate::bytes::Bytes;
use crate::shards::Shards;

/// At least one tensor, all with the same type and shape of sample.
pub struct ShardedTensor {
    /// Each shard, with the index of its first sample.
    shards: Vec<(usize, MappedTensor)>,
    rows: usize,
}

impl From<MappedTensor> for ShardedTensor {
    fn from(tensor: MappedTensor) -> Self {
        Self { rows: tensor.rows(), shards: vec![(0, tensor)] }
    }
}

impl ShardedTensor {
    /// Joins what `read` finds in each file.
    pub fn read(shards: &Shards, read: impl Fn(&Bytes) -> Result<MappedTensor>) -> Result<Self> {
        let mut all: Option<Self> = None;
        shards.for_each(|_, bytes| {
            let shard = read(bytes)?.into();
            match &mut all {
                Some(all) => all.extend(shard)?,
                None => all = Some(shard),
            }
            Ok(())
        })?;
        all.context("it names no file")
    }

    /// Appends the samples of `other`.
    pub fn extend(&mut self, other: Self) -> Result<()> {
        ensure!(
            (other.dtype(), other.row_shape()) == (self.dtype(), self.row_shape()),
            "its rows are {} of shape {:?}, but {} of shape {:?} in the first shard",
            other.dtype(),
            other.row_shape(),
            self.dtype(),
            self.row_shape()
        );
        let shards = other.shards.into_iter();
        self.shards.extend(shards.map(|(start, tensor)| (self.rows + start, tensor)));
        self.rows += other.rows;
        Ok(())
    }

    /// Where both have as many shards, the first, counted from 1, whose sizes differ.
    pub fn first_unequal_shard(&self, other: &Self) -> Option<usize> {
        let mut pairs = self.shards.iter().zip(&other.shards);
        let unequal = pairs.position(|((_, own), (_, other))| own.rows() != other.rows())?;
        (self.shards.len() == other.shards.len()).then_some(unequal + 1)
    }

    /// The type of the arrays that it gives.
    pub fn dtype(&self) -> DType {
        self.shards[0].1.dtype()
    }

    /// The size of dimension 0.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The sizes of the other dimensions.
    pub fn row_shape(&self) -> &[usize] {
        self.shards[0].1.row_shape()
    }

    /// The samples at `indices`.
    pub fn gather(&self, indices: &[usize]) -> Result<Array> {
        let row_size = self.row_shape().iter().product::<usize>() * self.dtype().size();
        let mut bytes = Vec::with_capacity(indices.len() * row_size);
        for &index in indices {
            self.append(index, 1, &mut bytes)?;
        }
        Array::new(self.dtype(), [&[indices.len()], self.row_shape()].concat(), bytes)
    }

    /// Appends `count` samples from `first` on, as little-endian elements of [`Self::dtype`].
    pub fn append(&self, first: usize, count: usize, out: &mut Vec<u8>) -> Result<()> {
        let (rows, end) = (self.rows, first.saturating_add(count));
        ensure!(first < rows && end <= rows, "there is no row {first} among {rows}");
        let shard = self.shards.partition_point(|(start, _)| *start <= first) - 1;
        for (start, tensor) in self.shards[shard..].iter().take_while(|(start, _)| *start < end) {
            let from = first.saturating_sub(*start);
            tensor.append(from, (end - start).min(tensor.rows()) - from, out)?;
        }
        Ok(())
    }
}
