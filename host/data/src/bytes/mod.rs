//! Files mapped into memory, which cost no private memory however large they are.

mod origin;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use memmap2::Mmap;
use origin::Origin;

/// A range of a mapped file. Clones share the mapping.
#[derive(Clone, Debug)]
pub struct Bytes {
    map: Arc<Mmap>,
    range: Range<usize>,
    /// Set for a user's file, which another program may change.
    origin: Option<Arc<Origin>>,
}

impl Bytes {
    /// Maps a user's file, and refuses an empty one.
    pub fn open(path: &Path) -> Result<Self> {
        // Checked before opening, since opening a pipe waits for its writer.
        let metadata = fs::metadata(path)?;
        ensure!(!metadata.is_dir(), "this is a folder; name a file");
        ensure!(metadata.is_file(), "this is a pipe or a device; save the data to a file");
        ensure!(metadata.len() > 0, "the file is empty");
        let file = File::open(path)?;
        let origin = Some(Arc::new(Origin::new(path, file.metadata()?)));
        let bytes = Self { origin, ..Self::map(&file)? };
        let is_pointer = bytes.starts_with(b"version https://git-lfs");
        ensure!(!is_pointer, "this is a Git LFS pointer, not the data; run `git lfs pull`");
        Ok(bytes)
    }

    /// Maps all of an open file.
    pub fn map(file: &File) -> Result<Self> {
        // SAFETY: the mapping is read-only. Cache files never change once they have their names.
        // A user's file is read directly only while a dataset opens, and later through `copy`.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self { range: 0..map.len(), map: Arc::new(map), origin: None })
    }

    /// The `length` bytes from `start` on.
    pub fn slice(&self, start: usize, length: usize) -> Result<Self> {
        ensure!(
            start.checked_add(length).is_some_and(|end| end <= self.len()),
            "the file is truncated: it has {} bytes, but should hold {length} from byte {start} on",
            self.len()
        );
        let start = self.range.start + start;
        Ok(Self { range: start..start + length, ..self.clone() })
    }

    /// Appends the bytes in `ranges` to `out`. If the file has been truncated since it was mapped,
    /// this is an error, where reading them directly would raise SIGBUS or give zeros.
    pub fn copy(
        &self,
        ranges: impl Iterator<Item = Range<usize>>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let slices = ranges.map(|range| &self[range]);
        match &self.origin {
            Some(origin) => origin.copy(&slices.collect::<Vec<_>>(), out)?,
            None => slices.for_each(|slice| out.extend_from_slice(slice)),
        }
        Ok(())
    }

    /// Whether the bytes start with gzip's magic number.
    pub fn is_gzip(&self) -> bool {
        self.starts_with(&[0x1f, 0x8b, 8])
    }

    /// Element `index`, where the bytes are an array of little-endian `u64`.
    pub fn offset_at(&self, index: usize) -> usize {
        u64::from_le_bytes(self.as_chunks().0[index]) as usize
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Copies a decompressor's output, and reports damaged input apart from I/O errors.
pub fn copy_unpacked(input: &mut impl Read, out: &mut impl Write) -> Result<usize> {
    match io::copy(input, out) {
        Ok(count) => Ok(count as usize),
        Err(error) => Err(match error.kind() {
            ErrorKind::UnexpectedEof => anyhow!("the file is truncated: {error}"),
            ErrorKind::InvalidInput | ErrorKind::InvalidData => {
                anyhow!("the file is damaged: {error}")
            }
            _ => error.into(),
        }),
    }
}

/// Adds the path of a file to any error in reading it.
pub fn in_file<T>(path: &Path, read: impl FnOnce() -> Result<T>) -> Result<T> {
    read().with_context(|| path.display().to_string())
}
