//! Tensors in several files, joined along dimension 0.

use std::ops::Range;

use anyhow::{Result, ensure};
use roundpen_core::array::{Array, DType};

use super::mapped::MappedTensor;
use crate::batch::buffer;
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
        shards.join(|_, bytes| read(bytes).map(Self::from), Self::extend)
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
        let unequal = pairs.position(|((_, shard), (_, other))| shard.rows() != other.rows())?;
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
        let bytes = self.read_spans(indices.iter().map(|&row| row..row + 1))?;
        Array::new(self.dtype(), [&[indices.len()], self.row_shape()].concat(), bytes)
    }

    /// The samples in `spans`, end to end, as little-endian elements of [`Self::dtype`].
    pub fn read_spans(&self, spans: impl Iterator<Item = Range<usize>>) -> Result<Vec<u8>> {
        let (mut shards, mut local) = (Vec::new(), Vec::new());
        for Range { start: mut row, end } in spans {
            ensure!(end <= self.rows, "there is no row {} among {}", end - 1, self.rows);
            while row < end {
                let shard = self.shards.partition_point(|(start, _)| *start <= row) - 1;
                let (start, tensor) = &self.shards[shard];
                let stop = end.min(start + tensor.rows());
                shards.push(shard);
                local.push(row - start..stop - start);
                row = stop;
            }
        }
        let row_size = self.row_shape().iter().product::<usize>() * self.dtype().size();
        let mut bytes =
            buffer(local.iter().map(Range::len).sum::<usize>().saturating_mul(row_size))?;
        // Each read of a user's file costs two system calls, so consecutive spans of one shard are
        // read together.
        let mut done = 0;
        for run in shards.chunk_by(|a, b| a == b) {
            self.shards[run[0]].1.append(&local[done..done + run.len()], &mut bytes)?;
            done += run.len();
        }
        Ok(bytes)
    }
}
