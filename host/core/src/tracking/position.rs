//! How far a tracker has come, stored together with its state where no plugin can write.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use crate::folder::plugin_folder;
use crate::storage;

const FORMAT: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Position {
    /// The last record taken.
    pub seq: u64,
    /// The newest record ever taken, which is ahead of `seq` during a replay. Format 1 lacks it.
    #[serde(default)]
    newest_seq: u64,
    /// Whether the tracker was closed after it.
    pub closed: bool,
    /// Whether the tracker had made its folder by then.
    #[serde(default)]
    pub has_folder: bool,
    /// In Base64; `None` until a record is taken.
    state: Option<String>,
}

impl Position {
    /// The position after a batch that ended at `seq`; with `replay`, the journal's beginning.
    pub fn after(&self, seq: u64, state: &[u8], replay: bool) -> Self {
        let (newest_seq, state) = (self.newest_seq().max(seq), Some(STANDARD.encode(state)));
        Self { seq: if replay { 0 } else { seq }, newest_seq, closed: false, state, ..*self }
    }

    pub fn newest_seq(&self) -> u64 {
        self.newest_seq.max(self.seq)
    }

    pub fn state(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.state.as_ref().map(|state| STANDARD.decode(state)).transpose()?)
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    position: T,
}

/// Where one tracker's position on one rank is stored.
#[derive(Clone)]
pub(super) struct PositionFile(PathBuf);

impl PositionFile {
    pub fn new(out: &Path, name: &str, rank: usize) -> Self {
        let folder = out.join("trackers");
        let folder = if rank == 0 { folder } else { folder.join(format!("rank-{rank}")) };
        Self(folder.join(format!("{name}.json")))
    }

    pub fn read(&self) -> Result<Position> {
        let read = || -> Result<Position> {
            let bytes = match fs::read(&self.0) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Position::default()),
                bytes => bytes?,
            };
            let Versioned { format, position } = serde_json::from_slice(&bytes)?;
            ensure!(format <= FORMAT, "its format is {format}, and this roundpen's is {FORMAT}");
            Ok(position)
        };
        read().with_context(|| {
            format!("cannot read {} (delete it to start the tracker afresh)", self.0.display())
        })
    }

    pub fn write(&self, position: &Position) -> Result<()> {
        storage::replace(&self.0, &serde_json::to_vec(&Versioned { format: FORMAT, position })?)
    }

    /// Takes the lock that lets only one feed serve this tracker; `None` while another holds it. It
    /// is released when the file is closed or its process ends.
    pub fn lock(&self) -> Result<Option<File>> {
        let path = self.0.with_extension("lock");
        let file = fs::create_dir_all(path.parent().unwrap_or(&path))
            .and_then(|()| File::create(&path))
            .with_context(|| format!("cannot write {}", path.display()))?;
        // Some network file systems have no locks; the tracker runs there all the same.
        Ok((!matches!(file.try_lock(), Err(TryLockError::WouldBlock))).then_some(file))
    }
}

/// Deletes a tracker's position, state and output, so that it is next fed from the first record.
pub fn forget(out: &Path, name: &str, rank: usize) -> Result<()> {
    let file = PositionFile::new(out, name, rank);
    let _lock = file.lock()?.with_context(|| {
        format!(
            "tracker \"{name}\" is being fed by another process; wait for it, or use another name"
        )
    })?;
    let folder = plugin_folder(out, name, rank);
    // Without a position file no such tracker has run here, and the folder may belong to a hook.
    if file.0.exists() {
        fs::remove_file(&file.0).with_context(|| format!("cannot delete {}", file.0.display()))?;
        if folder.exists() {
            fs::remove_dir_all(&folder)
                .with_context(|| format!("cannot delete {}", folder.display()))?;
        }
    }
    Ok(())
}
