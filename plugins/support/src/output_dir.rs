//! A tracker's folder, whose files can be written anew while the old ones stay readable.

use std::collections::BTreeSet;

use roundpen_sdk::prelude::*;

use crate::copy_or_warn;

const STAGING: &str = ".staging";

/// Writes files in place or, during a replay, into a staging folder.
#[derive(Default)]
pub struct OutputDir {
    is_staging: bool,
    /// The paths written during the replay.
    staged: BTreeSet<String>,
    /// The attachments met during the replay. They may be large, so they are never staged.
    attachments: BTreeSet<String>,
}

impl OutputDir {
    pub(crate) fn staged() -> Result<Self> {
        files::remove(STAGING)?;
        Ok(Self { is_staging: true, ..Self::default() })
    }

    /// Adds to the end of a file.
    pub fn append(&mut self, path: &str, content: impl AsRef<[u8]>) -> Result {
        files::append(&self.target(path), content)
    }

    /// Makes `content` the whole file.
    pub fn replace(&mut self, path: &str, content: impl AsRef<[u8]>) -> Result {
        files::replace(&self.target(path), content)
    }

    /// Copies an image or artifact, and returns the copy's size. A replay keeps the earlier copy of a
    /// file that the user has since deleted from the run's `media/`.
    pub fn copy(&mut self, file: Attachment, path: &str) -> Option<u64> {
        let kept = file.read_at(0, 0).is_err().then(|| self.keep(path)).flatten();
        kept.or_else(|| copy_or_warn(file, path).then(|| self.keep(path).unwrap_or(file.size)))
    }

    /// Like [`OutputDir::copy`], for a path that no other record has: a replay need not copy again.
    pub fn copy_once(&mut self, file: Attachment, path: &str) -> Option<u64> {
        self.keep(path).or_else(|| self.copy(file, path))
    }

    /// Deletes what the replay did not write in `outputs`, and moves the staged files into place.
    pub(crate) fn publish(&mut self, outputs: &[String]) -> Result {
        outputs.iter().try_for_each(|path| self.remove_stale(path).map(drop))?;
        for path in std::mem::take(self).staged {
            files::rename(&format!("{STAGING}/{path}"), &path)?;
        }
        files::remove(STAGING)
    }

    /// During a replay, keeps the file at `path` if there is one, and returns its size.
    fn keep(&mut self, path: &str) -> Option<u64> {
        let size = self.is_staging.then(|| files::size(path).ok().flatten())??;
        self.attachments.insert(path.into());
        Some(size)
    }

    fn target(&mut self, path: &str) -> String {
        if !self.is_staging {
            return path.into();
        }
        self.staged.insert(path.into());
        format!("{STAGING}/{path}")
    }

    /// Takes a file, or a folder with `/` at its end. Says whether anything of it is left.
    fn remove_stale(&self, path: &str) -> Result<bool> {
        let mut is_kept = self.staged.contains(path) || self.attachments.contains(path);
        if path.ends_with('/') {
            for name in files::list(path)? {
                is_kept |= self.remove_stale(&format!("{path}{name}"))?;
            }
        }
        if !is_kept {
            files::remove(path)?;
        }
        Ok(is_kept)
    }
}
