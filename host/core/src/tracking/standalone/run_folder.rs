//! How ranks without a process group share a run folder. Each only reads and writes files in
//! `OUT/track`:
//!
//! | File | Holds |
//! |---|---|
//! | `run-id` | The id that the first rank to arrive proposed |
//! | `rank-N` | That rank N has taken part; not empty once it has seen the main rank's journal |
//! | `open` | During an attempt, the inode of the folder's lock |

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::history::History;
use crate::folder::{FolderLock, SUMMARY};
use crate::run::{RunInfo, Status};
use crate::storage;
use crate::tracking::attempt::finish_abandoned;
use crate::tracking::reader::{has_ended, journal_path, run_id};

const SHARED: &str = "track";
const OPEN: &str = "track/open";
const SETTINGS: &str = "run.toml";
/// Tells these settings from those of `roundpen train`, and from a file of the user's.
const HEADING: &str = "# Written by roundpen.track, for `roundpen replay`.\n";

/// One rank's use of a run folder, until it is dropped.
pub struct RunFolder {
    out: PathBuf,
    rank: usize,
    /// Only the main rank holds the lock.
    lock: Option<FolderLock>,
}

impl RunFolder {
    /// Refuses a folder in which the run would overwrite something, and changes nothing.
    pub fn inspect(out: &Path, rank: usize, resumes: bool) -> Result<()> {
        let shown = out.display();
        ensure!(!out.is_file(), "the run folder {shown} is a file; choose a folder");
        // The main rank may be writing these files now, so read them in the reverse of its order.
        let has_summary = out.join(SUMMARY).exists();
        let has_journal = journal_path(out, 0).exists();
        let settings = fs::read_to_string(out.join(SETTINGS)).ok();
        ensure!(
            settings.as_ref().is_none_or(|text| text.starts_with(HEADING)),
            "{shown} has a {SETTINGS} that roundpen.track did not write; choose another folder"
        );
        ensure!(
            has_journal || settings.is_some() || !has_summary,
            "{shown} is no run folder, but has a {SUMMARY}; choose another folder"
        );
        ensure!(
            resumes || !has_journal || (rank > 0 && !is_earlier_run(out, rank, settings)),
            "{shown} already holds a run; pass resume=True to continue it, or choose another folder"
        );
        Ok(())
    }

    /// The id of the run in `out`. A new run gets the first rank's `proposal`, or else a random id.
    pub fn agree_on_id(out: &Path, rank: usize, proposal: Option<String>) -> Result<String> {
        if let Some(id) = run_id(out)? {
            return Ok(id);
        }
        let candidate = proposal.map_or_else(random_id, Ok).context("cannot read /dev/urandom")?;
        let agreed = create_or_read(&out.join(SHARED), "run-id", &candidate).with_context(|| {
            format!("cannot write to the run folder {}; choose another", out.display())
        });
        match agreed {
            // Another node may have no such folder, and needs none.
            Err(error) if rank > 0 => {
                tracing::debug!("{error:#}");
                Ok(candidate)
            }
            agreed => agreed,
        }
    }

    /// Takes the folder, once all input is known to be good. The main rank stores the `settings`.
    pub fn claim(run: &RunInfo, resumes: bool, settings: &toml::Table) -> Result<Self> {
        let (out, rank) = (&run.folder, run.rank);
        if rank > 0 {
            write_rank_file(out, rank);
            return Ok(Self { out: out.clone(), rank, lock: None });
        }
        let lock = FolderLock::take(out)?;
        // Another run may have come and gone since the inspection.
        Self::inspect(out, rank, resumes)?;
        fs::create_dir_all(out.join(SHARED))?;
        storage::replace(&out.join(SETTINGS), format!("{HEADING}{settings}").as_bytes())?;
        storage::replace(&out.join(OPEN), lock.inode()?.to_string().as_bytes())?;
        Ok(Self { out: out.clone(), rank, lock: Some(lock) })
    }

    /// Fails if the main rank's folder was removed or moved.
    pub(super) fn check(&self) -> Result<()> {
        self.lock.as_ref().map_or(Ok(()), FolderLock::check)
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        let Some(lock) = self.lock.take() else { return write_rank_file(&self.out, self.rank) };
        if lock.check().is_ok() && has_ended(&journal_path(&self.out, 0)).unwrap_or(true) {
            fs::remove_file(self.out.join(OPEN)).ok();
        }
        lock.release();
    }
}

fn rank_file(out: &Path, rank: usize) -> PathBuf {
    out.join(SHARED).join(format!("rank-{rank}"))
}

/// A failure is ignored: without this file, the main rank still refuses a used folder.
fn write_rank_file(out: &Path, rank: usize) {
    let seen = if journal_path(out, 0).exists() { "has seen the journal\n" } else { "" };
    fs::write(rank_file(out, rank), seen).ok();
}

/// Whether the journal is certainly from an earlier launch, and not one that the main rank has just
/// begun.
fn is_earlier_run(out: &Path, rank: usize, settings: Option<String>) -> bool {
    let rank_state = fs::read(rank_file(out, rank)).ok();
    let ranks = settings.and_then(|text| {
        text.parse::<toml::Table>().ok()?.get("trainer")?.get("ranks")?.as_integer()
    });
    let had_fewer_ranks = ranks.is_some_and(|ranks| ranks <= rank as i64);
    let is_over = has_ended(&journal_path(out, 0)).unwrap_or(false);
    rank_state.as_ref().is_some_and(|seen| !seen.is_empty())
        || is_over && (rank_state.is_some() || had_fewer_ranks)
}

fn random_id() -> io::Result<String> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Atomically creates a file with `text` unless it exists, and returns what the file then holds.
fn create_or_read(folder: &Path, name: &str, text: &str) -> io::Result<String> {
    fs::create_dir_all(folder)?;
    let mut temporary = storage::temporary_file(folder)?;
    temporary.write_all(text.as_bytes())?;
    temporary.as_file().sync_all()?;
    match temporary.persist_noclobber(folder.join(name)) {
        Err(refused) if refused.error.kind() != ErrorKind::AlreadyExists => Err(refused.error),
        _ => fs::read_to_string(folder.join(name)),
    }
}

/// If the process that tracked a run in `out` was killed, ends its journal with a `failed` record.
/// A copy of the folder is left as it is, since the run may be going on in the original.
pub fn finish_if_killed(out: &Path) -> Result<()> {
    let open = || fs::read_to_string(out.join(OPEN)).ok();
    let Some(lock) = open().and_then(|_| FolderLock::take_if_free(out)) else { return Ok(()) };
    let journal = journal_path(out, 0);
    let Some(id) = run_id(out)? else { return Ok(()) };
    if open() != Some(lock.inode()?.to_string()) || has_ended(&journal)? {
        return Ok(());
    }
    let mut summary = History::read(&journal, u64::MAX)?.summary(Status::Failed, &id);
    summary.error = Some("the process ended without finishing the run".into());
    finish_abandoned(out, &RunInfo::default(), Vec::new(), Duration::ZERO)?;
    summary.write(out)?;
    Ok(fs::remove_file(out.join(OPEN))?)
}
