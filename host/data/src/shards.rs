//! The mapped files of one dataset: a single file, or its shards in order.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::bytes::{Bytes, in_file};
use crate::cache::Key;
use crate::config::Files;

/// At least one mapped file. None stays open, so there may be more than `ulimit -n` allows.
#[derive(Clone)]
pub struct Shards {
    /// What the run file calls them.
    name: String,
    files: Vec<(PathBuf, Bytes)>,
}

impl Shards {
    /// Expands the patterns and maps each file.
    pub fn open(files: &Files) -> Result<Self> {
        let paths = files.paths()?;
        let mut seen = BTreeSet::new();
        if let Some(path) = paths.iter().find(|path| !seen.insert(*path)) {
            tracing::warn!("{} is listed more than once, so its samples repeat", path.display());
        }
        let name = match &paths[..] {
            [only] => only.display().to_string(),
            _ => files.to_string(),
        };
        let open = |path: PathBuf| in_file(&path, || Bytes::open(&path)).map(|bytes| (path, bytes));
        Ok(Self { name, files: paths.into_iter().map(open).collect::<Result<_>>()? })
    }

    /// Each file's path and content.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Path, &Bytes)> {
        self.files.iter().map(|(path, bytes)| (&**path, bytes))
    }

    /// The first file's path and content.
    pub fn first(&self) -> (&Path, &Bytes) {
        (&self.files[0].0, &self.files[0].1)
    }

    /// Visits each file, and adds its path to any error.
    pub fn for_each(&self, mut visit: impl FnMut(&Path, &Bytes) -> Result<()>) -> Result<()> {
        self.iter().try_for_each(|(path, bytes)| in_file(path, || visit(path, bytes)))
    }

    /// Reads each file, and joins the results in order with `extend`. Any error names its file.
    pub fn join<T>(
        &self,
        read: impl Fn(&Path, &Bytes) -> Result<T>,
        extend: impl Fn(&mut T, T) -> Result<()>,
    ) -> Result<T> {
        let (path, bytes) = self.first();
        let mut all = in_file(path, || read(path, bytes))?;
        for (path, bytes) in self.iter().skip(1) {
            in_file(path, || extend(&mut all, read(path, bytes)?))?;
        }
        Ok(all)
    }

    /// Adds the name of the whole to any error: the path of a single file, or else the pattern.
    pub fn named<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        read().with_context(|| self.name.clone())
    }

    /// Inside [`Self::named`], adds the path of one shard to any error, unless it is the only one.
    pub fn in_shard<T>(&self, path: &Path, read: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.files.len() == 1 { read() } else { in_file(path, read) }
    }

    /// The cache key of what is made from these files under `settings`. It covers their contents
    /// and their extensions, which help to tell formats apart.
    pub fn key(&self, kind: &str, settings: &impl Serialize) -> Result<Key> {
        let extensions = |(path, _): (&Path, _)| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            name.split('.').skip(1).map(String::from).collect::<Vec<_>>()
        };
        let contents: Vec<&[u8]> = self.iter().map(|(_, bytes)| &bytes[..]).collect();
        Key::new(kind, &contents, &(self.iter().map(extensions).collect::<Vec<_>>(), settings))
    }
}
