//! The plugin's own folder, `OUT/plugins/NAME/`, from `start` on. Schedulers have none.
//!
//! Paths are relative, with `/` between their parts and no `..`. Folders are made as needed.

use crate::{Context, Error, Result, host};

/// How much one call to the host carries.
pub(crate) const CHUNK: u64 = 1 << 20;

/// A whole file.
pub fn read(path: &str) -> Result<Vec<u8>> {
    read_chunks(|offset| read_at(path, offset, CHUNK))
}

/// A whole file, as UTF-8.
pub fn read_text(path: &str) -> Result<String> {
    String::from_utf8(read(path)?).with_context(|| format!("{path} is not UTF-8"))
}

/// Up to `length` bytes from `offset`; fewer at the file's end.
pub fn read_at(path: &str, offset: u64, length: u64) -> Result<Vec<u8>> {
    host::files::read(path, offset, length).map_err(Error::msg)
}

/// Adds to the end of a file, which is made if it is missing.
pub fn append(path: &str, content: impl AsRef<[u8]>) -> Result {
    host::files::append(path, content.as_ref()).map_err(Error::msg)
}

/// Makes `content` the whole file. A crash leaves the old file or the new one.
pub fn replace(path: &str, content: impl AsRef<[u8]>) -> Result {
    host::files::replace(path, content.as_ref()).map_err(Error::msg)
}

/// Cuts a file to at most `length` bytes. A missing file stays missing.
pub fn truncate(path: &str, length: u64) -> Result {
    host::files::truncate(path, length).map_err(Error::msg)
}

/// Moves a file in one step, over any file at `target`.
pub fn rename(source: &str, target: &str) -> Result {
    host::files::rename(source, target).map_err(Error::msg)
}

/// Removes a file, or a folder with all that it holds. A missing one is no error.
pub fn remove(path: &str) -> Result {
    host::files::remove(path).map_err(Error::msg)
}

/// The sorted names in a folder, with `/` after those of folders. The plugin's own is `""`.
pub fn list(path: &str) -> Result<Vec<String>> {
    host::files::list_folder(path).map_err(Error::msg)
}

/// A file's size in bytes, or `None` if it is missing.
pub fn size(path: &str) -> Result<Option<u64>> {
    host::files::size(path).map_err(Error::msg)
}

pub(crate) fn read_chunks(chunk_at: impl Fn(u64) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let mut whole = Vec::new();
    loop {
        let chunk = chunk_at(whole.len() as u64)?;
        whole.extend_from_slice(&chunk);
        if (chunk.len() as u64) < CHUNK {
            return Ok(whole);
        }
    }
}
