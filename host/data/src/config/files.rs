//! One data file, or a list or a glob of its shards.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// The most shards of one dataset. Each is mapped, and Linux allows a process 65,530 mappings.
const MAX_SHARDS: usize = 20_000;

/// Where a run file names data. Patterns stay as written, and are expanded when the data is opened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Files {
    /// A file, or a pattern such as `train-*.parquet`.
    One(PathBuf),
    /// Files or patterns, in order.
    List(Vec<PathBuf>),
}

impl Files {
    /// The files and patterns as they are written.
    pub fn as_written(&self) -> &[PathBuf] {
        match self {
            Self::One(path) => std::slice::from_ref(path),
            Self::List(paths) => paths,
        }
    }

    /// Each file or pattern, with its own key, where `key` is that of the whole.
    pub(super) fn entries(&mut self, key: &str) -> Vec<(String, &mut PathBuf)> {
        match self {
            Self::One(path) => vec![(key.to_owned(), path)],
            Self::List(paths) => {
                paths.iter_mut().enumerate().map(|(i, path)| (format!("{key}.{i}"), path)).collect()
            }
        }
    }

    /// Every file, in order. There is at least one.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in self.as_written() {
            let found = matching_files(entry).with_context(|| entry.display().to_string())?;
            ensure!(!found.is_empty(), "{}: there is no such file", entry.display());
            paths.extend(found);
            ensure!(
                paths.len() <= MAX_SHARDS,
                "{self}: there are more than {MAX_SHARDS} shards; merge them into fewer files"
            );
        }
        ensure!(!paths.is_empty(), "the list of files is empty");
        Ok(paths)
    }
}

/// The files that `pattern` matches, sorted by name, without hidden ones. The part of it that exists
/// is taken literally, so a file or a folder may have `[` or `*` in its name.
pub fn matching_files(pattern: &Path) -> Result<Vec<PathBuf>> {
    if pattern.exists() {
        return Ok(vec![pattern.to_owned()]);
    }
    let folder = pattern.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new(""));
    let rest = pattern.strip_prefix(folder)?.to_string_lossy();
    if !rest.contains(['*', '?', '[']) {
        return Ok(Vec::new());
    }
    let escaped = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(&*rest);
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut files = Vec::new();
    for path in glob::glob_with(&escaped.to_string_lossy(), options)? {
        files.extend(Some(path?).filter(|path| !path.is_dir()));
        if files.len() > MAX_SHARDS {
            break;
        }
    }
    files.sort();
    Ok(files)
}

impl Default for Files {
    fn default() -> Self {
        Self::One(PathBuf::new())
    }
}

impl From<PathBuf> for Files {
    fn from(path: PathBuf) -> Self {
        Self::One(path)
    }
}

impl fmt::Display for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_written() {
            [] => f.write_str("no files"),
            [only] => only.display().fmt(f),
            [first, others @ ..] => write!(f, "{} and {} more", first.display(), others.len()),
        }
    }
}

impl<'de> Deserialize<'de> for Files {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FilesVisitor)
    }
}

struct FilesVisitor;

impl<'de> Visitor<'de> for FilesVisitor {
    type Value = Files;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, in quotes, or a list of them")
    }

    fn visit_str<E: de::Error>(self, path: &str) -> Result<Files, E> {
        Ok(Files::One(path.into()))
    }

    /// A shell takes the quotes off `--set data.train.file="2024"`.
    fn visit_i64<E: de::Error>(self, name: i64) -> Result<Files, E> {
        Ok(Files::One(name.to_string().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Files, A::Error> {
        let paths = Vec::<PathBuf>::deserialize(de::value::SeqAccessDeserializer::new(items))?;
        if paths.is_empty() {
            return Err(de::Error::custom("the list is empty; name a file or more"));
        }
        Ok(Files::List(paths))
    }
}
