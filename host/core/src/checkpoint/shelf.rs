//! The `checkpoints` folder of a run: naming, finding, placing and pruning.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Checkpoint;
use super::format::{self, Unreadable};
use crate::engine::Snapshot;
use crate::weights;

/// Where a checkpoint is written before it gets its name, and where one goes to be removed.
const DRAFT: &str = ".draft";

/// The name for the weights after `step` updates. Inside a window, `batches` batches into it,
/// the folder can hold no more than the weights.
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

fn shelf(out: &Path) -> PathBuf {
    out.join("checkpoints")
}

/// What the shelf holds, newest first.
fn list(out: &Path) -> Vec<Entry> {
    let parse = |name: String| {
        let (step, resumable) = match name.split('-').collect::<Vec<_>>()[..] {
            ["step", step] => (step.parse().ok()?, true),
            ["weights", step, _] => (step.parse().ok()?, false),
            _ => return None,
        };
        Some(Entry { step, name, resumable })
    };
    let names = fs::read_dir(shelf(out)).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        names.filter_map(|e| parse(e.file_name().into_string().ok()?)).collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.step));
    entries
}

/// Whether the run in `out` has saved a checkpoint, whole or not.
pub fn has_any(out: &Path) -> bool {
    list(out).iter().any(|entry| entry.resumable)
}

/// The newest whole checkpoint of the run in `out`. Each damaged one before it is named.
pub fn newest(out: &Path) -> Result<Option<Checkpoint>> {
    for entry in list(out).iter().filter(|entry| entry.resumable) {
        match Checkpoint::read(&shelf(out).join(&entry.name)) {
            Ok(checkpoint) => return Ok(Some(checkpoint)),
            Err(Unreadable::Damaged(error)) => tracing::warn!("{error:#}; trying the one before"),
            Err(Unreadable::TooNew(error)) => return Err(error),
        }
    }
    Ok(None)
}

/// The weights in a checkpoint, in a run folder's newest checkpoint, or in a safetensors file.
/// The snapshot has no optimizer tensors.
pub fn load_weights(path: &Path) -> Result<Snapshot> {
    let shown = path.display();
    if !path.is_dir() {
        let bytes =
            fs::read(path).with_context(|| format!("cannot read the checkpoint {shown}"))?;
        let weights =
            weights::read(&bytes).with_context(|| format!("{shown} is no safetensors file"))?;
        return Ok(Snapshot { weights, ..Snapshot::default() });
    }
    if shelf(path).is_dir() {
        let newest = newest(path)?.with_context(|| format!("{shown} has no whole checkpoint"))?;
        return format::read_weights(&newest.path);
    }
    format::read_weights(path)
}

/// Moves what was saved after `step`, or all, out of the way of the run that goes on from there.
pub(crate) fn set_aside_after(out: &Path, step: Option<u64>) -> Result<()> {
    let later =
        |entry: &Entry| step.is_none_or(|step| (entry.step, !entry.resumable) > (step, false));
    let aside = shelf(out).join("set-aside");
    for entry in list(out).into_iter().filter(later) {
        let names = (1..).map(|n| aside.join(format!("{}.{n}", entry.name)));
        let target = names.into_iter().find(|path| !path.exists()).context("no free name")?;
        fs::create_dir_all(&aside)
            .and_then(|()| fs::rename(shelf(out).join(&entry.name), &target))
            .with_context(|| format!("cannot move checkpoint {} aside", entry.name))?;
        tracing::info!("checkpoint {} is now {}", entry.name, target.display());
    }
    Ok(())
}

/// Gives the shelf a folder `name` that `fill` wrote, whole or not at all.
pub(super) fn place(out: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let (draft, target) = (shelf(out).join(DRAFT), shelf(out).join(name));
    let write = || {
        fs::remove_dir_all(&draft).ok();
        fs::create_dir_all(&draft)?;
        fill(&draft)?;
        if !(target.exists() && exchange(&draft, &target)?) {
            fs::remove_dir_all(&target).ok();
            fs::rename(&draft, &target)?;
        }
        anyhow::Ok(File::open(shelf(out))?.sync_all()?)
    };
    let written = write().with_context(|| format!("cannot save checkpoint {}", target.display()));
    fs::remove_dir_all(&draft).ok();
    written
}

/// Swaps two folders in one step, where the file system can.
fn exchange(one: &Path, other: &Path) -> Result<bool> {
    let [one, other] = [one, other].map(|path| CString::new(path.as_os_str().as_bytes()));
    let (one, other, here) = (one?, other?, libc::AT_FDCWD);
    // SAFETY: both pointers are to C strings that outlive the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_renameat2,
            here,
            one.as_ptr(),
            here,
            other.as_ptr(),
            libc::RENAME_EXCHANGE,
        )
    };
    Ok(result == 0)
}

/// Removes all but the newest `keep` checkpoints and those that are `spared`.
pub(super) fn prune(out: &Path, keep: usize, spared: &BTreeSet<String>) -> Result<()> {
    let (resumable, weights): (Vec<_>, Vec<_>) = list(out).into_iter().partition(|e| e.resumable);
    let draft = shelf(out).join(DRAFT);
    // An attempt that was killed may have left one.
    fs::remove_dir_all(&draft).ok();
    for entry in resumable.iter().skip(keep).chain(&weights).filter(|e| !spared.contains(&e.name)) {
        // Renamed first, so that a crash leaves no half checkpoint under a real name.
        fs::rename(shelf(out).join(&entry.name), &draft)
            .and_then(|()| fs::remove_dir_all(&draft))
            .with_context(|| format!("cannot remove the old checkpoint {}", entry.name))?;
    }
    Ok(())
}
