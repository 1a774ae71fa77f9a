//! The files of one checkpoint.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use roundpen_core::engine::EngineState;
use roundpen_core::ranks::Ranks;
use roundpen_core::storage;
use roundpen_core::weights::{self, TensorFile, TensorFiles, TensorSource};

use super::saved::Saved;
use super::tensors::Tensors;
use crate::peers::all_gather_json;

/// The newest format. It differs from format 1 only in that a set of tensors is a folder of shards, so
/// a checkpoint without shards is still written as format 1.
const FORMAT: u32 = 2;
const MANIFEST: &str = "manifest.json";
const STATE: &str = "state.json";
/// The sets of tensors. Each is `SET.safetensors`, or `SET/shard-RANK.safetensors`.
const MODEL: &str = "model";
const AVERAGED: &str = "ema";
const OPTIMIZER: &str = "optimizer";

/// The SHA-256 of files, by their paths in the checkpoint.
pub(crate) type Checksums = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// The SHA-256 of each other file.
    files: Checksums,
}

/// Why a folder gave no checkpoint.
pub(super) enum Unreadable {
    /// The run can resume from an older one.
    Damaged(anyhow::Error),
    /// It may be intact, so it must not be skipped: its format is too new, or the file system failed.
    Unavailable(anyhow::Error),
}

impl Unreadable {
    /// A missing file is damage, unless a link is broken. Any other OS error may be temporary.
    fn new(folder: &Path, error: anyhow::Error, if_damaged: String) -> Self {
        let causes = || error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
        let is_missing = causes().any(|cause| cause.kind() == io::ErrorKind::NotFound);
        let may_be_temporary = if is_missing {
            let mut files = fs::read_dir(folder).into_iter().flatten().flatten();
            is_broken_link(folder) || files.any(|file| is_broken_link(&file.path()))
        } else {
            causes().any(|cause| cause.raw_os_error().is_some())
        };
        if !may_be_temporary {
            return Self::Damaged(error.context(if_damaged));
        }
        Self::Unavailable(anyhow!(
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
    fn from((Unreadable::Damaged(error) | Unreadable::Unavailable(error)): Unreadable) -> Self {
        error
    }
}

/// The weights in a checkpoint's folder, with the engine's own values if it has them. If `averaged`,
/// they are the moving averages, where it has those.
pub(super) fn read_weights(folder: &Path, averaged: bool) -> Result<(TensorFiles, Value)> {
    let mut files = open_files(folder)?;
    let extra = files.remove(STATE).map(read_state).transpose()?.map(|saved| saved.engine);
    let weights = match take_set(&mut files, AVERAGED)?.filter(|_| averaged) {
        Some(averages) => {
            tracing::info!("using the averaged weights of {}", folder.display());
            averages
        }
        None => take_set(&mut files, MODEL)?.context("it has no weights")?,
    };
    Ok((weights, extra.unwrap_or_default()))
}

/// The paths of a checkpoint's files, within its folder.
pub(super) fn file_names(folder: &Path) -> Result<Vec<String>> {
    let Manifest { files, .. } = serde_json::from_slice(&fs::read(folder.join(MANIFEST))?)?;
    Ok(files.into_keys().chain([MANIFEST.into()]).collect())
}

fn is_in_set(path: &str, set: &str) -> bool {
    path.strip_prefix(set).is_some_and(|rest| rest == ".safetensors" || rest.starts_with('/'))
}

fn take_set(files: &mut BTreeMap<String, File>, set: &str) -> Result<Option<TensorFiles>> {
    let own = files.extract_if(.., |path, _| is_in_set(path, set));
    let own: Vec<_> = own.map(|(path, file)| TensorFile::new(file).context(path)).collect();
    (!own.is_empty()).then(|| TensorFiles::new(own.into_iter().collect::<Result<_>>()?)).transpose()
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
        return Err(Unreadable::Unavailable(anyhow!(
            "checkpoint {shown} has format {format}, and this roundpen reads up to {FORMAT}; upgrade roundpen"
        )));
    }
    let check = || {
        let Manifest { files, .. } = serde_json::from_value(manifest).context(MANIFEST)?;
        let has_model = files.keys().any(|path| is_in_set(path, MODEL));
        ensure!(has_model, "{MANIFEST} does not list {MODEL}.safetensors");
        let open = |(name, checksum): (String, String)| {
            let read = || -> io::Result<_> {
                let mut file = File::open(folder.join(&name))?;
                let found = storage::sha256_of(&file)?;
                file.rewind()?;
                Ok((file, found))
            };
            let is_inside =
                Path::new(&name).components().all(|own| matches!(own, Component::Normal(_)));
            ensure!(is_inside, "{MANIFEST} lists {name}, which is outside the folder");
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
    averaged: Option<Tensors>,
    optimizer: Tensors,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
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
            let saved = read_state(files.remove(STATE).context("it holds weights alone")?)?;
            let mut take = |set| take_set(&mut files, set)?.map(Tensors::new).transpose();
            let (weights, averaged) = (take(MODEL)?.context(MODEL)?, take(AVERAGED)?);
            let optimizer = take(OPTIMIZER)?.context("it holds weights alone")?;
            anyhow::Ok(Self { path: folder.into(), saved, weights, averaged, optimizer })
        };
        let refusal = format!("cannot resume from {}", folder.display());
        parse().map_err(|error| Unreadable::new(folder, error, refusal))
    }

    /// The updates made before it.
    pub fn step(&self) -> u64 {
        self.saved.state.progress.step
    }

    pub(crate) fn has_weight(&self, name: &str) -> bool {
        self.weights.has(name)
    }

    /// Collective: gives every rank the main rank's checkpoint, apart from its tensors.
    pub(crate) fn share(own: Option<Self>, ranks: &dyn Ranks) -> Result<Option<Self>> {
        let message = ranks.broadcast(serde_json::to_vec(&own)?)?;
        Ok(if ranks.rank() == 0 { own } else { serde_json::from_slice(&message)? })
    }

    pub(crate) fn engine_state<'a>(&'a self, ranks: &'a dyn Ranks) -> EngineState<'a> {
        EngineState {
            weights: self.weights.broadcast(ranks),
            averaged: self.averaged.as_ref().map(|own| own.broadcast(ranks)),
            optimizer: Some(self.optimizer.broadcast(ranks)),
            extra: self.saved.engine.clone(),
        }
    }
}

fn sets<'a>(state: &'a EngineState<'_>) -> Vec<(&'static str, &'a dyn TensorSource)> {
    let mut sets: Vec<(_, &'a dyn TensorSource)> = vec![(MODEL, &*state.weights)];
    for (name, set) in [(AVERAGED, &state.averaged), (OPTIMIZER, &state.optimizer)] {
        if let Some(set) = set {
            sets.push((name, &**set));
        }
    }
    sets
}

/// Fills the empty `folder`, and flushes it to disk. Without `saved` it holds the weights alone.
pub(super) fn write(folder: &Path, state: &EngineState<'_>, saved: Option<&Saved>) -> Result<()> {
    let mut files = Checksums::new();
    for (set, tensors) in sets(state) {
        let name = format!("{set}.safetensors");
        files
            .insert(name.clone(), write_file(folder, &name, |file| weights::write(tensors, file))?);
    }
    write_state_and_manifest(folder, Manifest { format: 1, files }, saved)
}

/// Collective: as [`write`], where each rank writes its own shards.
pub(super) fn write_sharded(
    folder: &Path,
    state: &EngineState<'_>,
    saved: Option<&Saved>,
    ranks: &dyn Ranks,
) -> Result<()> {
    let files = write_shards(folder, sets(state), ranks)?;
    if ranks.rank() > 0 {
        return Ok(());
    }
    write_state_and_manifest(folder, Manifest { format: FORMAT, files }, saved)
}

/// Collective: has each rank write its shards of `sets` to the disk, and lists the files of all.
pub(crate) fn write_shards<'a>(
    folder: &Path,
    sets: impl IntoIterator<Item = (&'a str, &'a dyn TensorSource)>,
    ranks: &dyn Ranks,
) -> Result<Checksums> {
    let mut files = Checksums::new();
    for (set, tensors) in sets {
        let name = format!("{set}/shard-{:05}.safetensors", ranks.rank());
        let write = || {
            fs::create_dir_all(folder.join(set))?;
            let fill =
                |file: &mut dyn Write| weights::write_shards(tensors, ranks.rank() == 0, file);
            let checksum = write_file(folder, &name, fill)?;
            File::open(folder.join(set))?.sync_all()?;
            anyhow::Ok(checksum)
        };
        let checksum = write().with_context(|| format!("cannot write {name}"))?;
        files.insert(name, checksum);
    }
    Ok(all_gather_json(ranks, &files)?.into_iter().flatten().collect())
}

/// Adds the loop's state and the manifest to a folder that has its tensors.
fn write_state_and_manifest(
    folder: &Path,
    mut manifest: Manifest,
    saved: Option<&Saved>,
) -> Result<()> {
    if let Some(saved) = saved {
        let fill = |file: &mut dyn Write| Ok(serde_json::to_writer_pretty(file, saved)?);
        manifest.files.insert(STATE.into(), write_file(folder, STATE, fill)?);
    }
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
