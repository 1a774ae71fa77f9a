//! A file that grows at its end, and is replaced in one step when it is written anew.

use roundpen_sdk::prelude::*;

const DRAFT: &str = ".draft";
/// Where a draft waits while it is copied into the next.
const OLD_DRAFT: &str = ".draft-old";
const SPILL: usize = 1 << 20;

/// A file of a body, which only grows, and a tail, which the next flush may replace.
/// One at a time may be written anew.
#[derive(Default, Serialize, Deserialize)]
pub struct Output {
    path: String,
    /// The bytes of the body in the file.
    body: u64,
    /// The bytes of the tail in the file.
    tail: u64,
    /// Bytes of the body that are not in the file yet.
    #[serde(skip)]
    pub pending: Vec<u8>,
    #[serde(skip)]
    is_draft: bool,
}

impl Output {
    /// An empty file, which takes the place of `path` at the first flush.
    pub fn anew(path: &str) -> Result<Self> {
        files::remove(DRAFT)?;
        Ok(Self { path: path.into(), is_draft: true, ..Self::default() })
    }

    /// Begins the file anew with `head` in place of its first `skipped` bytes. The rest of the body
    /// is copied through `convert`, piece by piece.
    pub fn rewrite(
        &mut self,
        skipped: u64,
        head: Vec<u8>,
        mut convert: impl FnMut(&[u8], &mut Vec<u8>),
    ) -> Result {
        let old = std::mem::take(self);
        let source = if old.is_draft { OLD_DRAFT } else { &old.path };
        if old.is_draft && old.body > 0 {
            files::rename(DRAFT, OLD_DRAFT)?;
        }
        *self = Self { pending: head, ..Self::anew(&old.path)? };
        for offset in (skipped..old.body).step_by(SPILL) {
            let piece = files::read_at(source, offset, (old.body - offset).min(SPILL as u64))?;
            convert(&piece, &mut self.pending);
            self.spill()?;
        }
        convert(&old.pending[skipped.saturating_sub(old.body) as usize..], &mut self.pending);
        files::remove(OLD_DRAFT)
    }

    /// Whether the file has the length that it had at the last flush.
    pub fn is_intact(&self) -> Result<bool> {
        Ok(!self.path.is_empty() && files::size(&self.path)? == Some(self.body + self.tail))
    }

    /// The length of the body.
    pub fn length(&self) -> u64 {
        self.body + self.pending.len() as u64
    }

    /// Writes the pending bytes if they are many, which keeps memory flat.
    pub fn spill(&mut self) -> Result {
        if self.pending.len() < SPILL { Ok(()) } else { self.write(&[]) }
    }

    /// Writes the pending bytes and then `tail`, in place of the earlier tail.
    pub fn flush(&mut self, tail: &[u8]) -> Result {
        self.write(tail)?;
        if std::mem::take(&mut self.is_draft) { files::rename(DRAFT, &self.path) } else { Ok(()) }
    }

    fn write(&mut self, tail: &[u8]) -> Result {
        let path = if self.is_draft { DRAFT } else { &self.path };
        let mut bytes = std::mem::take(&mut self.pending);
        let body = self.body + bytes.len() as u64;
        bytes.extend_from_slice(tail);
        // Mostly the old tail has just joined the body. Then a reader never sees the file shrink.
        let mut kept = 0;
        if self.tail > 0 {
            if bytes.starts_with(&files::read_at(path, self.body, self.tail)?) {
                kept = self.tail as usize;
            } else {
                files::truncate(path, self.body)?;
            }
        }
        // A draft must exist even if it is empty; any other file would be synced for nothing.
        if self.is_draft || kept < bytes.len() {
            files::append(path, &bytes[kept.min(bytes.len())..])?;
        }
        (self.body, self.tail) = (body, tail.len() as u64);
        Ok(())
    }
}
