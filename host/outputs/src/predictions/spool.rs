//! One output's batches, kept on disk until its final shape is known.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use memmap2::Mmap;
use roundpen_core::array::{Array, DType};

/// An output that is still growing.
pub struct Spool {
    pub name: String,
    dtype: DType,
    file: BufWriter<File>,
    /// The shape of each stretch of batches whose rows are alike.
    shapes: Vec<Vec<usize>>,
}

impl Spool {
    /// Starts an output, in a file without a name in `folder`.
    pub fn new(name: &str, dtype: DType, folder: &Path) -> Result<Self> {
        let file = BufWriter::new(tempfile::tempfile_in(folder)?);
        Ok(Self { name: name.into(), dtype, file, shapes: Vec::new() })
    }

    /// Appends the rows of `array`.
    pub fn push(&mut self, array: &Array) -> Result<()> {
        let shape = array.shape();
        ensure!(!shape.is_empty(), "output \"{}\" has no rows", self.name);
        ensure!(
            array.dtype() == self.dtype
                && self.shapes.iter().take(1).all(|s| s.len() == shape.len()),
            "output \"{}\" changed its type or its number of dimensions",
            self.name
        );
        match self.shapes.last_mut() {
            Some(last) if last[1..] == shape[1..] => last[0] += shape[0],
            _ => self.shapes.push(shape.to_vec()),
        }
        Ok(self.file.write_all(array.bytes())?)
    }

    /// Ends the output.
    pub fn close(self) -> Result<Output> {
        let mut shape = vec![0; self.shapes.first().map_or(1, Vec::len)];
        for stretch in &self.shapes {
            shape[0] += stretch[0];
            shape.iter_mut().zip(stretch).skip(1).for_each(|(most, size)| *most = *size.max(most));
        }
        // SAFETY: the file has no name, and nothing writes to it any more.
        let bytes = unsafe { Mmap::map(&self.file.into_inner()?) }?;
        Ok(Output { name: self.name, dtype: self.dtype, shape, shapes: self.shapes, bytes })
    }
}

/// A whole output.
pub struct Output {
    pub name: String,
    pub dtype: DType,
    /// All rows, and the largest size of each other dimension.
    pub shape: Vec<usize>,
    shapes: Vec<Vec<usize>>,
    bytes: Mmap,
}

impl Output {
    /// Each row in turn.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let shapes =
            self.shapes.iter().flat_map(|stretch| std::iter::repeat_n(&stretch[1..], stretch[0]));
        let mut rest = &self.bytes[..];
        shapes.map(move |shape| {
            let bytes;
            (bytes, rest) = rest.split_at(shape.iter().product::<usize>() * self.dtype.size());
            Row { output: self, shape, bytes }
        })
    }
}

/// One row of an [`Output`], which may be smaller than the largest.
pub struct Row<'a> {
    output: &'a Output,
    shape: &'a [usize],
    bytes: &'a [u8],
}

impl Row<'_> {
    /// Walks the largest row's positions in order. Each call gives the bytes of some elements of
    /// this row, and how many positions after them this row lacks.
    pub fn walk(&self, visit: &mut dyn FnMut(&[u8], usize) -> Result<()>) -> Result<()> {
        walk(self.bytes, self.shape, &self.output.shape[1..], visit)
    }
}

fn walk(
    bytes: &[u8],
    actual: &[usize],
    full: &[usize],
    visit: &mut dyn FnMut(&[u8], usize) -> Result<()>,
) -> Result<()> {
    let count = |shape: &[usize]| shape.iter().product::<usize>();
    if bytes.is_empty() || actual.get(1..) == full.get(1..) {
        return visit(bytes, count(full) - count(actual));
    }
    for part in bytes.chunks(bytes.len() / actual[0]) {
        walk(part, &actual[1..], &full[1..], visit)?;
    }
    visit(&[], (full[0] - actual[0]) * count(&full[1..]))
}
