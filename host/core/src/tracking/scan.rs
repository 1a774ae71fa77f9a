//! Reads a whole journal once, with no tracker and no saved position.

use std::path::Path;

use anyhow::{Context, Result};

use super::reader::Reader;
use super::record::Record;

const BATCH_RECORDS: usize = 4096;

/// Gives `take` each record of the journal at `path`, as the file is at this moment. Returns how many
/// lines were damaged or of an unknown kind.
pub fn scan(path: &Path, mut take: impl FnMut(Record)) -> Result<u64> {
    let mut reader = Reader::open(path)?;
    let (mut seq, mut unreadable) = (0, 0);
    loop {
        let batch = reader.batch_after(seq, BATCH_RECORDS);
        let batch = batch.with_context(|| format!("cannot read {}", path.display()))?;
        unreadable += batch.unreadable;
        batch.records.into_iter().for_each(&mut take);
        let Some(last_seq) = batch.last_seq else { return Ok(unreadable) };
        seq = last_seq;
    }
}
