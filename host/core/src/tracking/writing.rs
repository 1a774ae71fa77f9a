//! Writes a record, and a whole file.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use super::record::{Body, Mark, Record};

pub(super) fn write_line(
    mut to: impl Write,
    Mark { seq, step, epoch }: Mark,
    body: Body,
    tracker: Option<&str>,
) -> Result<()> {
    let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let time = since_1970.as_micros() as f64 / 1e6;
    let record = Record { seq, body, step, epoch, time, tracker: tracker.map(str::to_owned) };
    serde_json::to_writer(&mut to, &record)?;
    Ok(to.write_all(b"\n")?)
}

/// Replaces `target` atomically. `storage::replace` will not do: the main rank deletes its temporary
/// files at start-up, while the other ranks are opening their journals in the same folder.
pub(super) fn write_atomically(
    journal: &Path,
    target: &Path,
    fill: impl FnOnce(&mut File) -> Result<()>,
) -> Result<()> {
    let temporary = journal.with_extension("partial");
    let write = || -> Result<()> {
        let mut file = File::create(&temporary)?;
        fill(&mut file)?;
        file.sync_all()?;
        Ok(fs::rename(&temporary, target)?)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .with_context(|| format!("cannot write {}", target.display()))
}
