//! Read-only access to the files of a run's saved checkpoints.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cap_std::ambient_authority;
use cap_std::fs::Dir;

/// The folder of one checkpoint, out of which no path and no link leads.
pub struct CheckpointDir(Dir);

impl CheckpointDir {
    pub fn open(out: &Path, name: &str) -> Result<Self> {
        // Other names belong to unfinished checkpoints, and to those that a resume has set aside.
        let is_name = name.starts_with("step-") || name.starts_with("weights-");
        ensure!(is_name && !name.contains('/'), "\"{name}\" is no name of a checkpoint");
        let all = Dir::open_ambient_dir(out.join("checkpoints"), ambient_authority());
        let dir = all.and_then(|all| all.open_dir(name));
        dir.map(Self).with_context(|| format!("cannot open the checkpoint {name}"))
    }

    /// Each file's path and size, in order.
    pub fn files(&self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in self.0.entries()? {
            let entry = entry?;
            let (name, metadata) =
                (entry.file_name().to_string_lossy().into_owned(), entry.metadata()?);
            if metadata.is_dir() {
                let inner = Self(entry.open_dir()?).files()?.into_iter();
                files.extend(inner.map(|(path, size)| (format!("{name}/{path}"), size)));
            } else if metadata.is_file() {
                files.push((name, metadata.len()));
            }
        }
        files.sort();
        Ok(files)
    }

    /// Up to `count` bytes from `offset`, once `check` has allowed their number.
    pub fn read(
        &self,
        path: &str,
        (offset, count): (u64, u64),
        check: impl FnOnce(u64) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let mut file = self.0.open(path).with_context(|| format!("cannot open {path}"))?;
        let length = file.metadata()?.len();
        let count = count.min(length.saturating_sub(offset));
        check(count)?;
        let mut bytes = vec![0; usize::try_from(count)?];
        file.seek(SeekFrom::Start(offset.min(length)))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
