//! The run folder: who may use it, where replaced results go, and its summary.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::metrics::{Metrics, numbers};
use crate::run::Status;
use crate::storage;
use crate::tracking::{Delivery, Mark};

const LOCK: &str = ".lock";
pub(crate) const SUMMARY: &str = "summary.json";

/// The file that holds a run's final weights.
pub const FINAL_WEIGHTS: &str = "model.safetensors";

/// What a run would overwrite.
const OURS: [&str; 5] = ["journal.jsonl", "checkpoints", SUMMARY, "run.toml", FINAL_WEIGHTS];

/// Sole use of a run folder. It ends when every process that holds it has ended.
#[derive(Debug)]
pub struct FolderLock(File, FolderGuard);

impl FolderLock {
    /// Takes the lock of a folder that has one, and changes nothing.
    pub fn take_existing(out: &Path) -> Result<Option<Self>> {
        if out.join(LOCK).exists() { Self::take(out).map(Some) } else { Ok(None) }
    }

    /// Makes the folder if it is missing, and takes its lock.
    pub fn take(out: &Path) -> Result<Self> {
        let open = || File::options().create(true).append(true).open(out.join(LOCK));
        let file = fs::create_dir_all(out).and_then(|()| open()).with_context(|| {
            format!("cannot write to the run folder {}; choose another with --out", out.display())
        })?;
        let guard = FolderGuard::new(out);
        // A run that was killed a moment ago may still be letting go.
        let patience = Instant::now() + Duration::from_secs(2);
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file, guard)),
                Err(TryLockError::WouldBlock) if Instant::now() < patience => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(TryLockError::WouldBlock) => bail!(
                    "{} is in use by another run; wait for it to end, or choose another folder with --out",
                    out.display()
                ),
                Err(TryLockError::Error(error)) => {
                    tracing::warn!(
                        "cannot lock {} ({error}); start no second run there",
                        out.display()
                    );
                    return Ok(Self(file, guard));
                }
            }
        }
    }

    /// Takes the lock only if the folder has one that is certainly free.
    pub(crate) fn take_if_free(out: &Path) -> Option<Self> {
        let file = File::options().append(true).open(out.join(LOCK)).ok()?;
        file.try_lock().ok().map(|()| Self(file, FolderGuard::new(out)))
    }

    /// The inode of its file, which a copy of the folder does not share.
    pub(crate) fn inode(&self) -> Result<u64> {
        Ok(self.0.metadata()?.ino())
    }

    /// Ends it now, although forked processes may still have its file.
    pub(crate) fn release(self) {
        self.0.unlock().ok();
    }

    /// See [`FolderGuard::check`].
    pub fn check(&self) -> Result<()> {
        self.1.check()
    }
}

/// Notices that a run folder has been removed or moved, after which its path may be another run's.
/// Whatever writes there by path checks one first.
#[derive(Clone, Debug, Default)]
pub struct FolderGuard(Option<Arc<(PathBuf, File)>>);

impl FolderGuard {
    /// Remembers the folder by its lock file, which stays open so that no other file gets its inode.
    /// A folder without one belongs to no run, and passes every check.
    pub fn new(out: &Path) -> Self {
        Self(File::open(out.join(LOCK)).ok().map(|lock| Arc::new((out.into(), lock))))
    }

    /// Fails if the path no longer leads to the same folder.
    pub fn check(&self) -> Result<()> {
        let Some((out, lock)) = self.0.as_deref() else { return Ok(()) };
        let is_gone = match (fs::metadata(out.join(LOCK)), lock.metadata()) {
            (Ok(there), Ok(own)) => (there.dev(), there.ino()) != (own.dev(), own.ino()),
            (Ok(_), Err(error)) => error.kind() == ErrorKind::StaleNetworkFileHandle,
            // A file system that fails for a moment is left for the write itself to report.
            (Err(error), _) => error.kind() == ErrorKind::NotFound,
        };
        ensure!(
            !is_gone,
            "the run folder {}, or its {LOCK}, was removed or moved during the run. Another run may \
             have that path now, so nothing more is written there",
            out.display()
        );
        Ok(())
    }
}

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

impl AsRawFd for FolderLock {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Refuses a folder in which a run would overwrite something.
pub fn check_usable(out: &Path, resuming: bool) -> Result<()> {
    let shown = out.display();
    ensure!(!out.is_file(), "the run folder {shown} is a file; choose a folder with --out");
    let Some(found) = OURS.iter().find(|name| out.join(name).exists()) else { return Ok(()) };
    let is_a_run = [LOCK, OURS[0], OURS[1]].iter().any(|name| out.join(name).exists());
    ensure!(is_a_run, "{shown} is no run folder, but has a {found}; choose another with --out");
    ensure!(
        resuming,
        "{shown} already holds a run; add --resume to continue it, or choose another folder with --out"
    );
    Ok(())
}

/// How a run ended: `summary.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// How it ended.
    pub status: Status,
    /// The updates made.
    pub step: u64,
    /// The epochs completed.
    pub epoch: u64,
    /// The run's id.
    pub run_id: String,
    /// The last value of each metric.
    #[serde(with = "numbers")]
    pub metrics: Metrics,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// What each tracker has and lacks.
    #[serde(default)]
    pub trackers: Vec<Delivery>,
}

impl Summary {
    /// A summary without metrics.
    #[doc(hidden)]
    pub fn new(status: Status, run_id: &str, step: u64, epoch: u64) -> Self {
        let (run_id, metrics) = (run_id.into(), Metrics::new());
        Self { status, step, epoch, run_id, metrics, error: None, trackers: Vec::new() }
    }

    /// Writes it to `out`.
    #[doc(hidden)]
    pub fn write(&self, out: &Path) -> Result<()> {
        storage::replace(
            &out.join(SUMMARY),
            (serde_json::to_string_pretty(self)? + "\n").as_bytes(),
        )
    }

    /// Removes an earlier attempt's, which no longer holds.
    #[doc(hidden)]
    pub fn remove(out: &Path) -> Result<()> {
        let path = out.join(SUMMARY);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove {}", path.display()))
            }
            _ => Ok(()),
        }
    }
}

/// When the summary in `out` was written, if there is one.
pub fn summary_time(out: &Path) -> Option<SystemTime> {
    fs::metadata(out.join(SUMMARY)).and_then(|found| found.modified()).ok()
}

/// Writes the summary of a run whose main rank died at `mark` without writing one.
pub fn summarise_failure(
    out: &Path,
    run_id: &str,
    mark: Mark,
    error: Option<String>,
    trackers: Vec<Delivery>,
) -> Result<()> {
    Summary { error, trackers, ..Summary::new(Status::Failed, run_id, mark.step, mark.epoch) }
        .write(out)
}
