//! Where each file of a run lies, and whether a folder can take a run.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub(super) const LOCK: &str = ".lock";

const JOURNAL: &str = "journal.jsonl";

const CHECKPOINTS: &str = "checkpoints";

pub(crate) const SUMMARY: &str = "summary.json";

/// The file that holds a run's final weights.
pub const FINAL_WEIGHTS: &str = "model.safetensors";

/// What a run would overwrite.
const RUN_FILES: [&str; 5] = [JOURNAL, CHECKPOINTS, SUMMARY, "run.toml", FINAL_WEIGHTS];

/// A free path for a result called `name` that is about to be replaced: `OUT/earlier/1-NAME`, or the
/// next number.
pub fn earlier_path(out: &Path, name: &str) -> Result<PathBuf> {
    let folder = out.join("earlier");
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let mut paths = (1..).map(|number| folder.join(format!("{number}-{name}")));
    paths.find(|path| !path.exists()).context("no free name")
}

/// The folder in which one rank's instance of a plugin writes.
pub fn plugin_folder(out: &Path, name: &str, rank: usize) -> PathBuf {
    let folder = out.join("plugins").join(name);
    if rank == 0 { folder } else { folder.join(format!("rank-{rank}")) }
}

/// Refuses a folder in which a run would overwrite something.
pub fn check_usable(out: &Path, resuming: bool) -> Result<()> {
    let shown = out.display();
    ensure!(!out.is_file(), "the run folder {shown} is a file; choose a folder with --out");
    let Some(found) = RUN_FILES.iter().find(|name| out.join(name).exists()) else { return Ok(()) };
    let is_a_run = [LOCK, JOURNAL, CHECKPOINTS].iter().any(|name| out.join(name).exists());
    ensure!(is_a_run, "{shown} is no run folder, but has a {found}; choose another with --out");
    ensure!(
        resuming,
        "{shown} already holds a run; add --resume to continue it, or choose another folder with --out"
    );
    Ok(())
}
