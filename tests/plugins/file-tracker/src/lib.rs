//! A tracker with several file layouts, each right unless `fault` names a mistake.

mod layouts;

use std::collections::BTreeMap;

use mischief::picker::{Picker, Row};
use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct FileTracker {
    layout: String,
    keeps: String,
    /// How it keeps an appended record once: `helper`, `replay`, or else by lengths in its state.
    method: String,
    fault: String,
    #[serde(skip)]
    state: Saved,
    #[serde(skip)]
    pending: Vec<Row>,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    picker: Picker,
    lengths: BTreeMap<String, u64>,
    /// For the layouts that are written whole.
    rows: Vec<Row>,
}

impl FileTracker {
    fn append(&mut self, at: At, path: &str, bytes: &[u8]) -> Result {
        if self.method == "helper" {
            return output::append(path, at, bytes);
        }
        *self.state.lengths.entry(path.into()).or_default() += bytes.len() as u64;
        files::append(path, bytes)
    }

    fn write_pending(&mut self) -> Result {
        let pending = match self.fault.as_str() {
            "never-clears" => self.pending.clone(),
            _ => std::mem::take(&mut self.pending),
        };
        let limit = if self.fault == "thousand-a-batch" { 1000 } else { usize::MAX };
        let rows = &pending[..pending.len().min(limit)];
        layouts::pieces(&self.layout, rows)
            .iter()
            .try_for_each(|(path, bytes)| self.append(At::default(), path, bytes))
    }
}

impl Tracker for FileTracker {
    fn state(&mut self) -> Option<&mut dyn State> {
        (self.fault != "no-state").then_some(&mut self.state)
    }

    fn start(&mut self, _: &Run) -> Result {
        if self.method == "replay" {
            request_replay();
        }
        if layouts::is_whole(&self.layout) || !self.method.is_empty() {
            return Ok(());
        }
        for path in files::list("")? {
            let length = self.state.lengths.get(&path).copied().unwrap_or(0);
            match self.fault.as_str() {
                "no-cut" => {}
                "no-cut-of-texts" if path == "texts.txt" => {}
                "empties-at-start" => files::remove(&path)?,
                _ if length == 0 => files::remove(&path)?,
                _ => files::truncate(&path, length)?,
            }
        }
        Ok(())
    }

    fn journal_start(&mut self, _: At) -> Result {
        if self.fault == "replay-without-reset" {
            return Ok(());
        }
        (self.state, self.pending) = Default::default();
        files::list("")?.iter().try_for_each(|path| files::remove(path.trim_end_matches('/')))
    }

    fn scalars(&mut self, at: At, values: &[(String, f64)]) -> Result {
        let rows = self.state.picker.rows(&self.keeps, &self.fault, at, values);
        if layouts::is_whole(&self.layout) {
            self.state.rows.extend(rows);
        } else if self.method == "helper" {
            for (path, bytes) in layouts::pieces(&self.layout, &rows) {
                self.append(at, &path, &bytes)?;
            }
        } else {
            self.pending.extend(rows);
        }
        Ok(())
    }

    fn text(&mut self, at: At, text: &Text) -> Result {
        if self.layout != "lines" {
            return Ok(());
        }
        self.append(at, "texts.txt", format!("{} {:?}\n", at.step, text.text).as_bytes())
    }

    fn rewind(&mut self, at: At, kept_seq: u64) -> Result {
        match self.fault.as_str() {
            "ignores-rewind" => {}
            "rewinds-by-step" => self.state.rows.retain(|row| row.step <= at.step),
            "rewinds-too-far" => self.state.rows.retain(|row| row.seq < kept_seq),
            "rewind-forgets-all" => self.state.rows.clear(),
            _ if self.method == "helper" => output::rewind(kept_seq)?,
            _ if layouts::is_whole(&self.layout) => self.state.rows.retain(|r| r.seq <= kept_seq),
            _ => _ = request_replay(),
        }
        Ok(())
    }

    fn finish(&mut self, _: At, status: Status) -> Result {
        match (self.fault.as_str(), status) {
            ("buffer-outside-state", _) | ("only-when-finished", Status::Finished) => {
                self.write_pending()
            }
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> Result {
        if layouts::is_whole(&self.layout) {
            let (path, content) = layouts::whole(&self.layout, &self.fault, &self.state.rows);
            return files::replace(path, content);
        }
        let least = match self.fault.as_str() {
            "buffer-outside-state" | "only-when-finished" => usize::MAX,
            "keeps-last-buffer" => 20,
            _ => 1,
        };
        if self.pending.len() >= least { self.write_pending() } else { Ok(()) }
    }
}

export_tracker!(FileTracker);
