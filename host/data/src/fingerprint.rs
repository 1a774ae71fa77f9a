//! A hash of a dataset's files, by which a resumed run notices that they have changed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::bytes::{Bytes, in_file};
use crate::config::{SourceConfig, matching_files};

/// Of the tensor and token files of one dataset, no more than this is read, since a run otherwise
/// starts without reading them at all.
const BYTES_SAMPLED: usize = 256 << 20;
const BLOCK_BYTES: usize = 1 << 16;

impl SourceConfig {
    /// A hash of each file, list of shards or folder that it names, by key. Paths do not count, so
    /// the data may move. Of an image folder, only the files' names and sizes count.
    pub fn fingerprints(&self) -> Result<Vec<(String, String)>> {
        let is_mapped = self.file.is_some() || self.tensors.is_some() || self.tokens.is_some();
        let mut source = self.clone();
        let mut entries: Vec<(String, Vec<PathBuf>)> = Vec::new();
        for (key, path) in source.files() {
            // The shards of a list count as one, under the list's key.
            let is_shard = |split: &(&str, &str)| split.1.parse::<usize>().is_ok();
            let key = key.rsplit_once('.').filter(is_shard).map_or(&*key, |split| split.0);
            let files = matching_files(path)?;
            match entries.last_mut() {
                Some((last, all)) if last.as_str() == key => all.extend(files),
                _ => entries.push((key.to_owned(), files)),
            }
        }
        let hash = |(key, paths): (String, Vec<PathBuf>)| {
            let mut digest = Sha256::new();
            let budget = if is_mapped { BYTES_SAMPLED / paths.len().max(1) } else { usize::MAX };
            for path in &paths {
                in_file(path, || match path.is_dir() {
                    true => hash_listing(path, &mut digest, 0),
                    false => Bytes::open(path).map(|bytes| hash_file(&bytes, budget, &mut digest)),
                })?;
            }
            Ok((key, format!("{:.32x}", digest.finalize())))
        };
        entries.into_iter().map(hash).collect()
    }
}

/// Hashes all `bytes`, or evenly spaced blocks of about `budget` bytes in all.
fn hash_file(bytes: &[u8], budget: usize, digest: &mut Sha256) {
    digest.update((bytes.len() as u64).to_le_bytes());
    let blocks = bytes.chunks(BLOCK_BYTES);
    let step = bytes.len().div_ceil(budget).max(1);
    blocks.step_by(step).for_each(|block| digest.update(block));
}

fn hash_listing(folder: &Path, digest: &mut Sha256, depth: usize) -> Result<()> {
    // Links may form a loop.
    const MAX_DEPTH: usize = 8;
    let mut names: Vec<_> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    for name in names {
        let path = folder.join(&name);
        let Ok(metadata) = fs::metadata(&path) else { continue };
        digest.update(name.as_encoded_bytes());
        match metadata.is_dir() {
            // A subfolder that cannot be listed is no error here.
            true if depth < MAX_DEPTH => drop(hash_listing(&path, digest, depth + 1)),
            true => {}
            false => digest.update(metadata.len().to_le_bytes()),
        }
        digest.update([0]);
    }
    Ok(())
}
