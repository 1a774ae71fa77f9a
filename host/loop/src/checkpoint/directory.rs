//! The `checkpoints` folder of a run: naming, finding, writing and pruning.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use roundpen_core::engine::{Engine, EngineState};
use roundpen_core::folder::FolderGuard;
use roundpen_core::ranks::Ranks;
use roundpen_core::storage;
use roundpen_core::weights::TensorFiles;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::format::{self, Checkpoint, Unreadable};
use super::saved::Saved;
use super::tensors::Tensors;

/// Where a checkpoint is written before it gets its name, and where one goes to be removed.
const TEMPORARY: &str = ".draft";

/// The name of the checkpoint after `step` updates and `batches` more accumulated batches. In the
/// middle of a step only the weights can be saved, and the name says so.
pub(crate) fn name_at(step: u64, batches: u64) -> String {
    match batches {
        0 => format!("step-{step:08}"),
        _ => format!("weights-{step:08}-{batches}"),
    }
}

struct Entry {
    step: u64,
    name: String,
    resumable: bool,
}

fn directory(out: &Path) -> PathBuf {
    out.join("checkpoints")
}

/// What the directory holds, newest first.
fn list(out: &Path) -> Result<Vec<Entry>> {
    list_in(&directory(out))
}

fn list_in(folder: &Path) -> Result<Vec<Entry>> {
    let parse = |name: String| {
        let (step, resumable) = match name.split('-').collect::<Vec<_>>()[..] {
            ["step", step] => (step.parse().ok()?, true),
            ["weights", step, _] => (step.parse().ok()?, false),
            _ => return None,
        };
        Some(Entry { step, name, resumable })
    };
    let found = match fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Err(e) if e.kind() == ErrorKind::NotFound && !format::is_broken_link(folder) => Vec::new(),
        found => found.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    let mut entries: Vec<_> =
        found.iter().filter_map(|e| parse(e.file_name().into_string().ok()?)).collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.step));
    Ok(entries)
}

/// Whether the run in `out` may have saved a checkpoint, whole or not.
pub fn has_any(out: &Path) -> bool {
    list(out).map_or(true, |entries| entries.iter().any(|entry| entry.resumable))
}

/// Whether `checkpoint`, or a copy of it, is among those of the run in `out`.
pub(crate) fn contains(out: &Path, checkpoint: &Checkpoint) -> bool {
    format::are_equal(&checkpoint.path, &directory(out).join(name_at(checkpoint.step(), 0)))
}

/// Copies into `out` the checkpoints that `start` pins and that lie beside it in another folder. Gives
/// the names of those that are in neither place.
pub(crate) fn copy_pinned(out: &Path, start: &Checkpoint) -> Result<Vec<String>> {
    let own_name = name_at(start.step(), 0);
    let beside = start.path.canonicalize()?.parent().map(Path::to_owned).unwrap_or_default();
    // Hooks choose the names, so a name is used as a path only if the folder's listing has it.
    let has = |entries: &[Entry], name: &str| entries.iter().any(|entry| entry.name == name);
    let (here, there) = (list(out)?, list_in(&beside).unwrap_or_default());
    let pinned: BTreeSet<&String> = start.saved.state.pins.values().flatten().collect();
    let (mut wanted, missing): (Vec<_>, Vec<_>) = (pinned.into_iter())
        .filter(|name| !has(&here, name))
        .cloned()
        .partition(|name| *name == own_name || has(&there, name));
    // `start` goes first, so that the newest checkpoint in `out` is never an earlier one.
    if !wanted.is_empty() && !has(&here, &own_name) {
        wanted.retain(|name| *name != own_name);
        wanted.insert(0, own_name.clone());
    }
    for name in wanted {
        let source = if name == own_name { start.path.clone() } else { beside.join(&name) };
        let copy = |folder: &Path| Ok(storage::copy_folder(&source, folder)?);
        write_atomically(out, &name, &FolderGuard::new(out), copy)?;
        tracing::info!("copied checkpoint {} to {}", source.display(), directory(out).display());
    }
    Ok(missing)
}

/// The newest whole checkpoint of the run in `out`. It warns of each newer one that is damaged.
pub fn newest(out: &Path) -> Result<Option<Checkpoint>> {
    for entry in list(out)?.iter().filter(|entry| entry.resumable) {
        match Checkpoint::read(&directory(out).join(&entry.name)) {
            Ok(checkpoint) => return Ok(Some(checkpoint)),
            Err(Unreadable::Damaged(error)) => tracing::warn!("{error:#}; trying the one before"),
            Err(Unreadable::Unavailable(error)) => return Err(error),
        }
    }
    Ok(None)
}

/// The weights in a checkpoint, in a run folder's newest checkpoint, or in safetensors files. If
/// `averaged`, those of a checkpoint are its moving averages, where it has any.
pub fn load_weights(path: &Path, averaged: bool) -> Result<EngineState<'static>> {
    let shown = path.display();
    let (weights, extra) = if !path.is_dir() {
        File::open(path).with_context(|| format!("cannot read the checkpoint {shown}"))?;
        let files = TensorFiles::open(path);
        (files.with_context(|| format!("{shown} is no safetensors file"))?, Default::default())
    } else if directory(path).is_dir() {
        let newest = newest(path)?.with_context(|| format!("{shown} has no whole checkpoint"))?;
        format::read_weights(&newest.path, averaged)?
    } else {
        format::read_weights(path, averaged)?
    };
    Ok(EngineState { extra, ..EngineState::of_weights(Box::new(weights)) })
}

/// The folder of the checkpoint `name`. Hooks choose names, so it must be in the folder's listing.
fn find(out: &Path, name: &str) -> Result<PathBuf> {
    let exists = list(out)?.iter().any(|entry| entry.name == name);
    ensure!(exists, "{} has no checkpoint {name}", out.display());
    Ok(directory(out).join(name))
}

/// Each file of the checkpoint `name`, by its path within the run folder.
pub(crate) fn files_of(out: &Path, name: &str) -> Result<Vec<String>> {
    let names = format::file_names(&find(out, name)?)?.into_iter();
    Ok(names.map(|file| format!("checkpoints/{name}/{file}")).collect())
}

/// Collective: gives `engine` the weights of the checkpoint `name` in the main rank's `out`.
pub(crate) fn restore_weights(
    (out, name): (Option<&Path>, &str),
    averaged: bool,
    engine: &mut dyn Engine,
    ranks: &dyn Ranks,
) -> Result<()> {
    let read = |out| {
        let (files, extra) = format::read_weights(&find(out, name)?, averaged)?;
        anyhow::Ok((Tensors::new(files)?, extra))
    };
    let own = out.map(read).transpose()?;
    let message = ranks.broadcast(serde_json::to_vec(&own)?)?;
    let (tensors, extra) = own.map_or_else(|| serde_json::from_slice(&message), Ok)?;
    engine.restore(EngineState { extra, ..EngineState::of_weights(tensors.broadcast(ranks)) })
}

/// Collective: the path that the main rank gives.
pub(crate) fn main_ranks_path(own: Option<&Path>, ranks: &dyn Ranks) -> Result<PathBuf> {
    let own = own.map(|path| path.as_os_str().as_bytes().into()).unwrap_or_default();
    Ok(OsString::from_vec(ranks.broadcast(own)?).into())
}

/// Moves what was saved after `step`, or all, out of the way of the run that goes on from there.
pub(crate) fn set_aside_after(out: &Path, step: Option<u64>) -> Result<()> {
    let later =
        |entry: &Entry| step.is_none_or(|step| (entry.step, !entry.resumable) > (step, false));
    let aside = directory(out).join("set-aside");
    for entry in list(out)?.into_iter().filter(later) {
        let names = (1..).map(|n| aside.join(format!("{}.{n}", entry.name)));
        let target = names.into_iter().find(|path| !path.exists()).context("no free name")?;
        fs::create_dir_all(&aside)
            .and_then(|()| fs::rename(directory(out).join(&entry.name), &target))
            .with_context(|| format!("cannot move checkpoint {} aside", entry.name))?;
        tracing::info!("checkpoint {} is now {}", entry.name, target.display());
    }
    Ok(())
}

/// Writes the checkpoint `name`, whole or not at all. Without `saved` it holds the weights alone.
pub(crate) fn write(
    (out, name): (&Path, &str),
    state: &EngineState<'_>,
    saved: Option<&Saved>,
    guard: &FolderGuard,
) -> Result<()> {
    write_atomically(out, name, guard, |folder| format::write(folder, state, saved))
}

/// Collective: writes a checkpoint into the main rank's `out`, each rank its own shards. The
/// checkpoint gets its name only once all ranks have written theirs.
pub(crate) fn write_sharded(
    (out, name): (Option<&Path>, &str),
    state: &EngineState<'_>,
    saved: Option<&Saved>,
    (guard, ranks): (&FolderGuard, &dyn Ranks),
) -> Result<()> {
    let fill = |own: Option<&Path>| {
        format::write_sharded(&main_ranks_path(own, ranks)?, state, saved, ranks)
    };
    match out {
        Some(out) => write_atomically(out, name, guard, |folder| fill(Some(folder))),
        None => fill(None).with_context(|| format!("cannot save checkpoint {name}")),
    }
}

/// Has `fill` write a checkpoint into a temporary folder, and renames that to `name`.
fn write_atomically(
    out: &Path,
    name: &str,
    guard: &FolderGuard,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    guard.check()?;
    let (temporary, target) = (directory(out).join(TEMPORARY), directory(out).join(name));
    let write = || {
        fs::remove_dir_all(&temporary).ok();
        fs::create_dir_all(&temporary)?;
        fill(&temporary)?;
        guard.check()?;
        // An older one of that name is swapped out in one step, where the file system can.
        if renameat_with(CWD, &temporary, CWD, &target, RenameFlags::EXCHANGE).is_err() {
            fs::remove_dir_all(&target).ok();
            fs::rename(&temporary, &target)?;
        }
        anyhow::Ok(File::open(directory(out))?.sync_all()?)
    };
    let written = write().with_context(|| format!("cannot save checkpoint {}", target.display()));
    guard.check()?;
    fs::remove_dir_all(&temporary).ok();
    written
}

/// Removes all but the newest `keep` checkpoints and those that are `pinned`.
pub(crate) fn prune(out: &Path, keep: usize, pinned: &BTreeSet<String>) -> Result<()> {
    let (resumable, weights): (Vec<_>, Vec<_>) = list(out)?.into_iter().partition(|e| e.resumable);
    let temporary = directory(out).join(TEMPORARY);
    // An attempt that was killed may have left one.
    fs::remove_dir_all(&temporary).ok();
    for entry in resumable.iter().skip(keep).chain(&weights).filter(|e| !pinned.contains(&e.name)) {
        // Renamed first, so that a crash leaves no half checkpoint under a real name.
        fs::rename(directory(out).join(&entry.name), &temporary)
            .and_then(|()| fs::remove_dir_all(&temporary))
            .with_context(|| format!("cannot remove the old checkpoint {}", entry.name))?;
    }
    Ok(())
}
