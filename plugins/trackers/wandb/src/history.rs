//! A live run's history: the rows that wait to be sent, and how many the server has.

use std::collections::VecDeque;

use roundpen_sdk::prelude::*;

use crate::row::{Row, builtin_entries};

/// A request may have 10 MiB, of which the summary takes a part, and JSON's escapes.
const MAX_REQUEST_BYTES: usize = 2 << 20;
const MAX_LINE_BYTES: usize = 4 << 20;

/// The rows that are not sent yet. W&B takes one row a step, so the last waits for a later step.
#[derive(Default, Serialize, Deserialize)]
pub struct History {
    rows: VecDeque<StepRow>,
    bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct StepRow {
    first_seq: u64,
    last: At,
    values: Row,
    bytes: usize,
}

/// What the server has of the history.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sent {
    /// The offset of the next line. A line that is sent again has the same one, and so counts once.
    pub lines: u64,
    /// The lowest `_step` that the next line may have.
    pub next_index: u64,
    /// Whether the `_step` of some line is not its step.
    pub is_renumbered: bool,
    /// The last record in those lines.
    pub seq: u64,
    /// The first step that a rewind removed at the server. It is set until the replay has rebuilt
    /// the rows that must be sent again.
    pub taken_back_from: Option<u64>,
}

impl History {
    pub fn add(&mut self, at: At, entries: &[(String, String)]) {
        let mut row = self.rows.pop_back_if(|row| row.last.step == at.step).unwrap_or(StepRow {
            first_seq: at.seq,
            last: at,
            values: Row::new(),
            bytes: 0,
        });
        for (key, value) in entries {
            let size = key.len() + value.len() + 8;
            if row.bytes + size > MAX_LINE_BYTES {
                log::WARN.once(format!("\"{key:.100}\" is left out where its step has over 4 MiB"));
                continue;
            }
            (row.bytes, self.bytes) = (row.bytes + size, self.bytes + size);
            row.values.insert(key.clone(), value.clone());
        }
        row.last = at;
        self.rows.push_back(row);
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() > 1 && self.bytes + self.rows.len() * 128 >= MAX_REQUEST_BYTES
    }

    /// Forgets the rows that the server has.
    pub fn discard(&mut self, sent: &Sent) {
        let is_taken_back =
            |row: &StepRow| sent.taken_back_from.is_some_and(|s| row.last.step >= s);
        while let Some(row) =
            self.rows.pop_front_if(|row| row.last.seq <= sent.seq && !is_taken_back(row))
        {
            self.bytes -= row.bytes;
        }
    }

    /// Calls `send` with the offset and the lines of each request. `start` is the run's first time.
    pub fn send(
        &mut self,
        sent: &mut Sent,
        start: f64,
        is_last: bool,
        mut send: impl FnMut(u64, Vec<String>) -> Result,
    ) -> Result {
        if let (Some(_), Some(first)) = (sent.taken_back_from.take(), self.rows.front()) {
            sent.seq = first.first_seq - 1;
        }
        while self.rows.len() > usize::from(!is_last) {
            let (mut after, mut lines, mut bytes) = (*sent, Vec::new(), 0);
            for row in self.rows.range(..self.rows.len() - usize::from(!is_last)) {
                if !lines.is_empty() && bytes + row.bytes > MAX_REQUEST_BYTES {
                    break;
                }
                let index = row.last.step.max(after.next_index);
                let line =
                    object(row.values.iter().chain(&builtin_entries(index, row.last, start)));
                bytes += line.len();
                lines.push(line);
                after.is_renumbered |= index != row.last.step;
                (after.lines, after.next_index) = (after.lines + 1, index + 1);
                after.seq = row.last.seq;
            }
            send(sent.lines, lines)?;
            *sent = after;
            self.discard(sent);
        }
        Ok(())
    }
}

/// A JSON object of values that are JSON already.
pub fn object<'a>(entries: impl Iterator<Item = (&'a String, &'a String)>) -> String {
    let entries = entries.map(|(key, value)| format!("{}:{value}", Value::from(key.as_str())));
    format!("{{{}}}", entries.collect::<Vec<_>>().join(","))
}
