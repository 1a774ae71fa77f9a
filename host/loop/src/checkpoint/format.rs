//! The files of one checkpoint.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use roundpen_core::array::{Array, DType};
use roundpen_core::engine::EngineState;
use roundpen_core::ranks::Ranks;
use roundpen_core::storage;
use roundpen_core::weights::{self, TensorFile, TensorSource};

use super::saved::Saved;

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
    /// It may be whole, and must not be passed over: it is too new, or the file system has failed.
    NotNow(anyhow::Error),
}

impl Unreadable {
    /// A file that is missing is damage. Any other failure of the system may pass.
    fn new(folder: &Path, error: anyhow::Error, if_damaged: String) -> Self {
        let causes = || error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
        let is_missing = causes().any(|cause| cause.kind() == io::ErrorKind::NotFound);
        let may_pass = if is_missing {
            let mut files = fs::read_dir(folder).into_iter().flatten().flatten();
            is_broken_link(folder) || files.any(|file| is_broken_link(&file.path()))
        } else {
            causes().any(|cause| cause.raw_os_error().is_some())
        };
        if !may_pass {
            return Self::Damaged(error.context(if_damaged));
        }
        Self::NotNow(anyhow!(
            "cannot read checkpoint {}: {error:#}. Try again once it can be read, or name an earlier one",
            folder.display()
        ))
    }
}

/// Whether `path` is a link to nowhere, as to a disk that is not mounted.
pub(super) fn is_broken_link(path: &Path) -> bool {
    path.is_symlink() && !path.exists()
}

/// Whether two folders hold the same checkpoint.
pub(super) fn are_equal(one: &Path, other: &Path) -> bool {
    let manifest = |folder: &Path| fs::read(folder.join(MANIFEST)).ok();
    manifest(one).is_some_and(|own| Some(own) == manifest(other))
}

impl From<Unreadable> for anyhow::Error {
    fn from((Unreadable::Damaged(error) | Unreadable::NotNow(error)): Unreadable) -> Self {
        error
    }
}

/// The weights in a checkpoint's folder, with the engine's own values if it has them.
pub(super) fn read_weights(folder: &Path) -> Result<EngineState<'static>> {
    let mut files = open_files(folder)?;
    let extra = files.remove(STATE).map(read_state).transpose()?.map(|saved| saved.engine);
    let weights = Box::new(TensorFile::new(files.remove(MODEL).context(MODEL)?)?);
    Ok(EngineState { weights, optimizer: None, extra: extra.unwrap_or_default() })
}

fn read_state(file: File) -> Result<Saved> {
    serde_json::from_str(&io::read_to_string(file).context(STATE)?).context(STATE)
}

/// Each file that a checkpoint's manifest lists, open and checked against its checksum.
fn open_files(folder: &Path) -> Result<BTreeMap<String, File>, Unreadable> {
    let shown = folder.display();
    let damaged = |error| Unreadable::new(folder, error, format!("checkpoint {shown} is damaged"));
    let manifest: serde_json::Value = fs::read(folder.join(MANIFEST))
        .with_context(|| format!("cannot read {MANIFEST}"))
        .and_then(|bytes| serde_json::from_slice(&bytes).context(MANIFEST))
        .map_err(damaged)?;
    if let Some(format) = manifest["format"].as_u64().filter(|&format| format > FORMAT.into()) {
        return Err(Unreadable::NotNow(anyhow!(
            "checkpoint {shown} has format {format}, and this roundpen reads up to {FORMAT}; upgrade roundpen"
        )));
    }
    let check = || {
        let Manifest { files, .. } = serde_json::from_value(manifest).context(MANIFEST)?;
        ensure!(files.contains_key(MODEL), "{MANIFEST} does not list {MODEL}");
        let open = |(name, checksum): (String, String)| {
            let read = || -> io::Result<_> {
                let mut file = File::open(folder.join(&name))?;
                let found = storage::sha256_of(&file)?;
                file.rewind()?;
                Ok((file, found))
            };
            ensure!(!name.contains('/'), "{MANIFEST} lists {name}, which is outside the folder");
            let (file, found) = read().with_context(|| format!("cannot read {name}"))?;
            ensure!(found == checksum, "{name} does not match its checksum");
            Ok((name, file))
        };
        files.into_iter().map(open).collect::<Result<_>>()
    };
    check().map_err(damaged)
}

/// A whole checkpoint. Its tensors stay in their files until the engine takes them, one by one.
#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    /// Its folder, on the node that read it.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    pub(crate) saved: Saved,
    weights: Tensors,
    optimizer: Tensors,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
}

/// One of a checkpoint's tensor files. Every rank has its index, and the main rank has the file.
#[derive(Serialize, Deserialize)]
struct Tensors {
    index: BTreeMap<String, (DType, Vec<usize>)>,
    #[serde(skip)]
    file: Option<TensorFile>,
}

impl Tensors {
    fn new(file: File) -> Result<Self> {
        let file = TensorFile::new(file)?;
        let index = weights::file_order(&file)?.into_iter();
        Ok(Self {
            index: index.map(|(name, dtype, shape)| (name, (dtype, shape))).collect(),
            file: Some(file),
        })
    }
}

/// Reading a tensor is collective: the main rank sends it to the others, so nodes need no shared folder.
struct Broadcast<'a>(&'a Tensors, &'a dyn Ranks);

impl TensorSource for Broadcast<'_> {
    fn names(&self) -> Vec<String> {
        self.0.index.keys().cloned().collect()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        self.0.index.get(name).cloned().with_context(|| format!("the checkpoint lacks {name}"))
    }

    fn read(&self, name: &str) -> Result<Array> {
        let (dtype, shape) = self.describe(name)?;
        let own = self.0.file.as_ref().map(|file| file.read(name)).transpose()?;
        Array::new(dtype, shape, self.1.broadcast(own.map(Array::into_bytes).unwrap_or_default())?)
    }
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
        let mut files = open_files(folder)?;
        let mut parse = || {
            let mut take = |name| files.remove(name).context("it holds weights alone");
            let saved = read_state(take(STATE)?)?;
            let (weights, optimizer) =
                (Tensors::new(take(MODEL)?)?, Tensors::new(take(OPTIMIZER)?)?);
            anyhow::Ok(Self { path: folder.into(), saved, weights, optimizer })
        };
        let refusal = format!("cannot resume from {}", folder.display());
        parse().map_err(|error| Unreadable::new(folder, error, refusal))
    }

    /// The updates made before it.
    pub fn step(&self) -> u64 {
        self.saved.state.progress.step
    }

    pub(crate) fn has_weight(&self, name: &str) -> bool {
        self.weights.index.contains_key(name)
    }

    /// Collective: gives every rank the main rank's checkpoint, apart from its tensors.
    pub(crate) fn share(own: Option<Self>, ranks: &dyn Ranks) -> Result<Option<Self>> {
        let message = ranks.broadcast(serde_json::to_vec(&own)?)?;
        Ok(if ranks.rank() == 0 { own } else { serde_json::from_slice(&message)? })
    }

    pub(crate) fn engine_state<'a>(&'a self, ranks: &'a dyn Ranks) -> EngineState<'a> {
        EngineState {
            weights: Box::new(Broadcast(&self.weights, ranks)),
            optimizer: Some(Box::new(Broadcast(&self.optimizer, ranks))),
            extra: self.saved.engine.clone(),
        }
    }
}

/// Fills the empty `folder`, and flushes it to disk. Without `rest` it holds the weights alone.
pub(super) fn write(
    folder: &Path,
    model: &dyn TensorSource,
    rest: Option<(&dyn TensorSource, &Saved)>,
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
