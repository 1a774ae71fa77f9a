//! A buffered file that grows at its end, and is replaced atomically when it is rewritten.

use roundpen_sdk::prelude::*;

const TEMPORARY: &str = ".draft";
/// Holds the temporary file while a rewrite copies from it.
const OLD_TEMPORARY: &str = ".draft-old";
const BUFFER_BYTES: usize = 1 << 20;

/// The file has a body, which only grows, and a tail, which the next flush may replace. All
/// instances share one temporary file, so only one at a time may be created or rewritten.
#[derive(Default, Serialize, Deserialize)]
pub struct AppendFile {
    path: String,
    /// The bytes of the body in the file.
    body: u64,
    /// The bytes of the tail in the file.
    tail: u64,
    /// Bytes of the body that are not in the file yet.
    #[serde(skip)]
    pub pending: Vec<u8>,
    #[serde(skip)]
    is_temporary: bool,
}

impl AppendFile {
    /// An empty file, which takes the place of `path` at the first flush.
    pub fn create(path: &str) -> Result<Self> {
        files::remove(TEMPORARY)?;
        Ok(Self { path: path.into(), is_temporary: true, ..Self::default() })
    }

    /// Rewrites the file with `head` in place of its first `skipped` bytes. The rest of the body is
    /// copied through `convert`, in chunks.
    pub fn rewrite(
        &mut self,
        skipped: u64,
        head: Vec<u8>,
        mut convert: impl FnMut(&[u8], &mut Vec<u8>),
    ) -> Result {
        let old = std::mem::take(self);
        let source = if old.is_temporary { OLD_TEMPORARY } else { &old.path };
        if old.is_temporary && old.body > 0 {
            files::rename(TEMPORARY, OLD_TEMPORARY)?;
        }
        *self = Self { pending: head, ..Self::create(&old.path)? };
        for offset in (skipped..old.body).step_by(BUFFER_BYTES) {
            let chunk =
                files::read_at(source, offset, (old.body - offset).min(BUFFER_BYTES as u64))?;
            convert(&chunk, &mut self.pending);
            self.write_if_large()?;
        }
        convert(&old.pending[skipped.saturating_sub(old.body) as usize..], &mut self.pending);
        files::remove(OLD_TEMPORARY)
    }

    /// Whether the file has the length that it had at the last flush.
    pub fn is_intact(&self) -> Result<bool> {
        Ok(!self.path.is_empty() && files::size(&self.path)? == Some(self.body + self.tail))
    }

    /// The length of the body.
    pub fn length(&self) -> u64 {
        self.body + self.pending.len() as u64
    }

    /// Writes the pending bytes once they fill the buffer, which bounds the memory used.
    pub fn write_if_large(&mut self) -> Result {
        if self.pending.len() < BUFFER_BYTES { Ok(()) } else { self.write(&[]) }
    }

    /// Writes the pending bytes and then `tail`, in place of the earlier tail.
    pub fn flush(&mut self, tail: &[u8]) -> Result {
        self.write(tail)?;
        if std::mem::take(&mut self.is_temporary) {
            files::rename(TEMPORARY, &self.path)
        } else {
            Ok(())
        }
    }

    fn write(&mut self, tail: &[u8]) -> Result {
        let path = if self.is_temporary { TEMPORARY } else { &self.path };
        let mut bytes = std::mem::take(&mut self.pending);
        let body = self.body + bytes.len() as u64;
        bytes.extend_from_slice(tail);
        // Usually the old tail has become part of the body. It then stays, so that a reader never
        // sees the file shrink.
        let mut kept = 0;
        if self.tail > 0 {
            if bytes.starts_with(&files::read_at(path, self.body, self.tail)?) {
                kept = self.tail as usize;
            } else {
                files::truncate(path, self.body)?;
            }
        }
        // The temporary file must exist even if it is empty. Otherwise an empty append would only
        // cost a sync.
        if self.is_temporary || kept < bytes.len() {
            files::append(path, &bytes[kept.min(bytes.len())..])?;
        }
        (self.body, self.tail) = (body, tail.len() as u64);
        Ok(())
    }
}
