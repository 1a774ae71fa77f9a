//! Files and requests that hold each record once, through crashes, retries and resumes.
//!
//! | To | Use |
//! |---|---|
//! | Write a tracker's records to files | [`append`], and [`rewind`] at a rewind |
//! | Send them to a service | A [`Batch`], to an address that holds [`run_key`] |
//! | Write a hook's lines | [`append_at`] |

use serde_json::{Value, json};

use crate::record::At;
use crate::{Result, Run, files};

/// Holds an index for each file that [`append`] has written, under that file's own path.
const INDEXES: &str = ".index";
/// An index entry is a record's `seq` and the file's length after it, as little-endian `u64`s.
const ENTRY: u64 = 16;

/// Adds what one record contributes to a file, in one call for each record and file. If the record
/// comes again, this replaces what it and later records wrote. It needs no saved state.
pub fn append(path: &str, at: At, content: impl AsRef<[u8]>) -> Result {
    append_under_header(path, "", at, content)
}

/// Like [`append`], for a file that begins with `header`.
pub fn append_under_header(
    path: &str,
    header: impl AsRef<[u8]>,
    at: At,
    content: impl AsRef<[u8]>,
) -> Result {
    let (index, header, content) = (format!("{INDEXES}/{path}"), header.as_ref(), content.as_ref());
    let size = files::size(path)?.unwrap_or(0);
    if size == 0 || files::size(&index)?.is_none() {
        // What a file holds before it has an index belongs to no record, and always stays.
        files::replace(&index, entry(0, size))?;
    }
    let length = cut(path, at.seq.saturating_sub(1))?;
    let added = [if length == 0 { header } else { &[] }, content].concat();
    files::append(path, &added)?;
    files::append(&index, entry(at.seq, length + added.len() as u64))
}

/// Takes back what the records after `kept_seq` wrote, in every file that [`append`] has written.
pub fn rewind(kept_seq: u64) -> Result {
    let mut folders = vec![String::new()];
    while let Some(folder) = folders.pop() {
        for name in files::list(format!("{INDEXES}/{folder}").trim_end_matches('/'))? {
            let path = format!("{folder}{name}");
            if path.ends_with('/') {
                folders.push(path);
            } else if cut(&path, kept_seq)? == 0 {
                files::remove(&path)?;
            }
        }
    }
    Ok(())
}

/// Cuts a file and its index back to the records up to `seq`, and returns the file's length.
fn cut(path: &str, seq: u64) -> Result<u64> {
    let (index, size) = (format!("{INDEXES}/{path}"), files::size(path)?.unwrap_or(0));
    let length_if_kept = |position: u64| -> Result<Option<u64>> {
        let bytes = files::read_at(&index, position * ENTRY, ENTRY)?;
        let [entry_seq, length] = [&bytes[..8], &bytes[8..]]
            .map(|half| half.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)));
        Ok((entry_seq <= seq && length <= size).then_some(length))
    };
    // A binary search that looks at the last entry first, since mostly all are kept.
    let (mut kept, mut end, mut length) = (0, files::size(&index)?.unwrap_or(0) / ENTRY, 0);
    let mut position = end.saturating_sub(1);
    while kept < end {
        match length_if_kept(position)? {
            Some(found) => (kept, length) = (position + 1, found),
            None => end = position,
        }
        position = kept.midpoint(end);
    }
    files::truncate(&index, kept * ENTRY)?;
    files::truncate(path, length)?;
    Ok(length)
}

fn entry(seq: u64, length: u64) -> Vec<u8> {
    [seq.to_le_bytes(), length.to_le_bytes()].concat()
}

/// For hooks: cuts a file to `length`, adds `content`, and returns the new length. Keep that in the
/// saved state, and a resume drops the lines written after its checkpoint.
pub fn append_at(path: &str, length: u64, content: impl AsRef<[u8]>) -> Result<u64> {
    files::truncate(path, length)?;
    files::append(path, content)?;
    Ok(files::size(path)?.unwrap_or(0))
}

/// What a service should call this run: the same after a resume, and different on each rank.
pub fn run_key(run: &Run) -> String {
    if run.rank == 0 { run.id.clone() } else { format!("{}-rank-{}", run.id, run.rank) }
}

/// Records on their way to a service. Each carries its `seq`, by which the service can drop a copy.
#[derive(Clone, Debug, Default)]
pub struct Batch(Vec<Value>);

impl Batch {
    /// Adds the object `content` with the record's `seq` and `step`, in one call for each record.
    /// If the record comes again, this replaces it and later ones.
    pub fn add(&mut self, at: At, content: Value) {
        while self.0.pop_if(|last| last["seq"].as_u64() >= Some(at.seq)).is_some() {}
        let mut item = if content.is_object() { content } else { json!({ "content": content }) };
        (item["seq"], item["step"]) = (at.seq.into(), at.step.into());
        self.0.push(item);
    }

    /// Empties the batch and returns its records. If sending them fails, they come again.
    pub fn take(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(path: &str, seqs: impl IntoIterator<Item = u64>) -> Result<String> {
        for seq in seqs {
            append_under_header(path, "h ", At { seq, ..At::default() }, format!("{seq} "))?;
        }
        files::read_text(path)
    }

    #[test]
    fn a_record_that_comes_again_replaces_itself_and_later_ones() -> Result {
        assert_eq!(write("a", [1, 2, 3, 5, 8, 3, 5])?, "h 1 2 3 5 ");
        assert_eq!(write("a", [1])?, "h 1 ");
        Ok(())
    }

    #[test]
    fn a_rewind_reaches_every_file() -> Result {
        write("a", 1..=9)?;
        write("deep/b", [2, 7])?;
        write("deep/void", [6])?;
        rewind(4)?;
        assert_eq!([write("a", [])?, write("deep/b", [11])?], ["h 1 2 3 4 ", "h 2 11 "]);
        assert_eq!(files::list("deep")?, ["b"]);
        Ok(())
    }

    #[test]
    fn half_written_records_go_and_an_older_file_stays() -> Result {
        files::append("a", "old ")?;
        write("a", [4])?;
        files::append("a", "5")?;
        files::append(".index/a", "torn")?;
        assert_eq!(write("a", [5])?, "old 4 5 ");
        files::remove("a")?;
        assert_eq!(write("a", [6])?, "h 6 ");
        Ok(())
    }

    #[test]
    fn a_batch_holds_a_record_once() {
        let mut batch = Batch::default();
        for seq in [1, 2, 3, 2] {
            batch.add(At { seq, step: 7, ..At::default() }, json!({ "a": seq }));
        }
        let expected = [1, 2].map(|seq| json!({"a": seq, "seq": seq, "step": 7}));
        assert_eq!((batch.take(), batch.take()), (expected.into(), vec![]));
    }
}
