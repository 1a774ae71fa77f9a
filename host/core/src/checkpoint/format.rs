//! The files of one checkpoint.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Saved;
use crate::array::NamedArrays;
use crate::engine::Snapshot;
use crate::ranks::Ranks;
use crate::{storage, weights};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const STATE: &str = "state.json";
const OPTIMIZER: &str = "optimizer.safetensors";
const MODEL: &str = "model.safetensors";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// The SHA-256 of each other file.
    files: BTreeMap<String, String>,
}

/// Why a folder gave no checkpoint.
pub(super) enum Unreadable {
    /// An older one may do.
    Damaged(anyhow::Error),
    /// It is whole, and must not be passed over.
    TooNew(anyhow::Error),
}

impl From<Unreadable> for anyhow::Error {
    fn from((Unreadable::Damaged(error) | Unreadable::TooNew(error)): Unreadable) -> Self {
        error
    }
}

/// The weights in a checkpoint's folder, with the engine's own values if it has them.
pub(super) fn read_weights(folder: &Path) -> Result<Snapshot> {
    let files = read_files(folder)?;
    let saved = files.get(STATE).map(|bytes| serde_json::from_slice::<Saved>(bytes)).transpose()?;
    let extra = saved.map(|saved| saved.engine).unwrap_or_default();
    Ok(Snapshot { weights: weights::read(&files[MODEL])?, optimizer: Vec::new(), extra })
}

/// The checked files of a checkpoint's folder.
fn read_files(folder: &Path) -> Result<BTreeMap<String, Vec<u8>>, Unreadable> {
    let shown = folder.display();
    let damaged = |error: anyhow::Error| {
        Unreadable::Damaged(error.context(format!("checkpoint {shown} is damaged")))
    };
    let read =
        |name: &str| fs::read(folder.join(name)).with_context(|| format!("cannot read {name}"));
    let manifest: serde_json::Value = read(MANIFEST)
        .and_then(|bytes| serde_json::from_slice(&bytes).context(MANIFEST))
        .map_err(damaged)?;
    if let Some(format) = manifest["format"].as_u64().filter(|&format| format > FORMAT.into()) {
        return Err(Unreadable::TooNew(anyhow!(
            "checkpoint {shown} has format {format}, and this roundpen reads up to {FORMAT}; upgrade roundpen"
        )));
    }
    let check = || {
        let Manifest { files, .. } = serde_json::from_value(manifest).context(MANIFEST)?;
        ensure!(files.contains_key(MODEL), "{MANIFEST} does not list {MODEL}");
        let mut whole = BTreeMap::new();
        for name in [MODEL, OPTIMIZER, STATE] {
            if let Some(checksum) = files.get(name) {
                let bytes = read(name)?;
                ensure!(storage::sha256(&bytes) == *checksum, "{name} does not match its checksum");
                whole.insert(name.to_owned(), bytes);
            }
        }
        ensure!(whole.len() == files.len(), "{MANIFEST} lists an unknown file");
        Ok(whole)
    };
    check().map_err(damaged)
}

/// A whole checkpoint, read into memory.
pub struct Checkpoint {
    /// Its folder, on the node that read it.
    pub path: PathBuf,
    pub(crate) saved: Saved,
    /// The bytes of its two tensor files.
    tensors: [Vec<u8>; 2],
}

impl Checkpoint {
    /// Reads and checks the checkpoint in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        ensure!(
            folder.join(MANIFEST).exists(),
            "{} is no checkpoint; name a folder such as OUT/checkpoints/step-00000500",
            folder.display()
        );
        Ok(Self::read(folder)?)
    }

    pub(super) fn read(folder: &Path) -> Result<Self, Unreadable> {
        let mut files = read_files(folder)?;
        let mut parse = || {
            let mut take = |name| files.remove(name).context("it holds weights alone");
            let saved = serde_json::from_slice(&take(STATE)?).context(STATE)?;
            anyhow::Ok(Self {
                path: folder.into(),
                saved,
                tensors: [take(MODEL)?, take(OPTIMIZER)?],
            })
        };
        parse()
            .with_context(|| format!("cannot resume from {}", folder.display()))
            .map_err(Unreadable::Damaged)
    }

    /// The updates made before it.
    pub fn step(&self) -> u64 {
        self.saved.state.progress.step
    }

    /// The first of `weights` that it does not hold.
    pub fn first_lacking<'a>(&self, weights: &'a NamedArrays) -> Result<Option<&'a str>> {
        let own = SafeTensors::deserialize(&self.tensors[0]).context(MODEL)?;
        Ok(weights.iter().map(|(name, _)| name.as_str()).find(|name| own.tensor(name).is_err()))
    }

    /// Collective: gives every rank the main rank's checkpoint, so nodes need no shared folder.
    pub(crate) fn share(own: Option<Self>, ranks: &dyn Ranks) -> Result<Option<Self>> {
        let head =
            serde_json::to_vec(&own.as_ref().map(|own| (own.path.to_string_lossy(), &own.saved)))?;
        let head: Option<(PathBuf, Saved)> = serde_json::from_slice(&ranks.broadcast(head)?)?;
        let Some((path, saved)) = head else { return Ok(None) };
        let [model, optimizer] = own.map(|own| own.tensors).unwrap_or_default();
        Ok(Some(Self {
            path,
            saved,
            tensors: [ranks.broadcast(model)?, ranks.broadcast(optimizer)?],
        }))
    }

    /// Takes out the engine's part.
    pub(crate) fn take_snapshot(&mut self) -> Result<Snapshot> {
        let [weights, optimizer] =
            std::mem::take(&mut self.tensors).map(|bytes| weights::read(&bytes));
        Ok(Snapshot { weights: weights?, optimizer: optimizer?, extra: self.saved.engine.take() })
    }
}

/// Fills the empty `folder`, and flushes it to disk. Without `rest` it holds the weights alone.
pub(super) fn write(
    folder: &Path,
    model: &NamedArrays,
    rest: Option<&(NamedArrays, Saved)>,
) -> Result<()> {
    let mut files = BTreeMap::new();
    files.insert(MODEL.into(), write_file(folder, MODEL, |file| weights::write(model, file))?);
    if let Some((optimizer, saved)) = rest {
        files.insert(
            OPTIMIZER.into(),
            write_file(folder, OPTIMIZER, |file| weights::write(optimizer, file))?,
        );
        files.insert(
            STATE.into(),
            write_file(folder, STATE, |file| Ok(serde_json::to_writer_pretty(file, saved)?))?,
        );
    }
    let manifest = Manifest { format: FORMAT, files };
    write_file(folder, MANIFEST, |file| Ok(serde_json::to_writer_pretty(file, &manifest)?))?;
    Ok(File::open(folder)?.sync_all()?)
}

/// Writes one file and gives its checksum.
fn write_file(
    folder: &Path,
    name: &str,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<String> {
    let mut writer = BufWriter::new(Hashing(File::create(folder.join(name))?, Sha256::new()));
    fill(&mut writer)?;
    let Hashing(file, digest) = writer.into_inner().map_err(io::IntoInnerError::into_error)?;
    file.sync_all()?;
    Ok(format!("{:x}", digest.finalize()))
}

struct Hashing(File, Sha256);

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
