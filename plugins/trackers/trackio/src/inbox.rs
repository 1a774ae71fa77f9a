//! Fragments of JSON lines, which the dashboard imports and then deletes, at any moment.
//!
//! It ignores a `log_id` that it has seen, so a line may be written twice. A fragment is named
//! for the `seq` of its last line.

use roundpen_sdk::prelude::*;
use roundpen_sdk::serde_json;

/// A smaller fragment is folded into the next, so that a long run leaves few files.
const SMALL: usize = 64 << 10;

#[derive(Default)]
pub struct Inbox {
    pub run_id: String,
    pending: String,
    last_seq: u64,
    /// The last fragment's path and content, if it is small.
    small: Option<(String, String)>,
}

impl Inbox {
    pub fn new(run_id: String) -> Self {
        Self { run_id, ..Self::default() }
    }

    pub fn add(&mut self, seq: u64, mut line: Value) {
        line["v"] = 1.into();
        line["kind"] = "metric".into();
        line["run_id"] = self.run_id.as_str().into();
        line["log_id"] = format!("{}-{seq}", self.run_id).into();
        self.pending += &line.to_string();
        self.pending.push('\n');
        self.last_seq = seq;
    }

    pub fn flush(&mut self) -> Result {
        if self.pending.is_empty() {
            return Ok(());
        }
        let (old, mut content) = match self.small.take() {
            Some((old, content)) if files::size(&old)?.is_some() => (Some(old), content),
            _ => (None, String::new()),
        };
        content += &std::mem::take(&mut self.pending);
        let path = format!("inbox/{}/{:012}.jsonl", self.run_id, self.last_seq);
        // After a crash the fragment may be there already, with earlier ones folded into it.
        if old.as_ref() != Some(&path) {
            content.insert_str(0, &files::read_text(&path).unwrap_or_default());
        }
        // The dashboard removes folders that it has emptied, perhaps just now.
        files::replace(&path, &content).or_else(|_| files::replace(&path, &content))?;
        old.filter(|old| *old != path).map_or(Ok(()), |old| files::remove(&old))?;
        self.small = (content.len() < SMALL).then_some((path, content));
        Ok(())
    }

    /// Removes the lines between two records that the dashboard has not imported yet.
    pub fn remove_void_lines(&mut self, kept_seq: u64, rewind_seq: u64) -> Result {
        self.flush()?;
        self.small = None;
        let is_void = |line: &&str| {
            let line: Value = serde_json::from_str(line).unwrap_or_default();
            let seq = line["log_id"].as_str().and_then(|id| id.rsplit('-').next()?.parse().ok());
            seq.is_some_and(|seq| kept_seq < seq && seq < rewind_seq)
        };
        let folder = format!("inbox/{}", self.run_id);
        for name in files::list(&folder)? {
            let last_seq = name.strip_suffix(".jsonl").and_then(|stem| stem.parse::<u64>().ok());
            let path = format!("{folder}/{name}");
            if last_seq.is_some_and(|seq| seq > kept_seq)
                && let Ok(content) = files::read_text(&path)
            {
                let kept: String =
                    content.split_inclusive('\n').filter(|line| !is_void(line)).collect();
                if kept.is_empty() { files::remove(&path)? } else { files::replace(&path, kept)? }
            }
        }
        Ok(())
    }
}
