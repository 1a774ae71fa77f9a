//! What a journal holds, in memory that does not grow with the number of steps.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};

use crate::metrics::Metrics;
use crate::run::Status;
use crate::tracking::reader::Reader;
use crate::tracking::record::{Body, Mark, Record};
use crate::tracking::summary::Summary;

#[derive(Clone, Default)]
pub(super) struct History {
    /// The last record that was read, unless it is a `finish`; the highest step; the last epoch.
    pub end: Mark,
    /// The settings that all trackers have.
    pub config: serde_json::Map<String, serde_json::Value>,
    pub spans: HashMap<String, Span>,
    metrics: Metrics,
}

/// The steps at which one name was logged.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub first: u64,
    pub last: u64,
    /// Whether no step was lower than the one before it.
    pub rises: bool,
}

impl History {
    /// Reads the journal at `path`, up to the record `last_seq`.
    pub fn read(path: &Path, last_seq: u64) -> Result<Self> {
        let mut history = Self::default();
        for record in records(path)? {
            let Record { seq, body, step, epoch, tracker, .. } = record?;
            if seq > last_seq {
                break;
            } else if !matches!(body, Body::Finish { .. }) {
                history.add(&body, tracker.is_none(), step, epoch);
                history.end.seq = seq;
            }
        }
        Ok(history)
    }

    pub fn add(&mut self, body: &Body, is_for_all: bool, step: u64, epoch: u64) {
        (self.end.step, self.end.epoch) = (self.end.step.max(step), epoch);
        for name in names(body) {
            match self.spans.get_mut(name) {
                Some(span) => (span.rises, span.last) = (span.rises && span.last <= step, step),
                None => {
                    self.spans.insert(name.clone(), Span { first: step, last: step, rises: true });
                }
            }
        }
        match body {
            Body::Config { values } if is_for_all => self.config.extend(values.clone()),
            Body::Scalars { values } => {
                for (name, &value) in values {
                    match self.metrics.get_mut(name) {
                        Some(last) => *last = value,
                        None => drop(self.metrics.insert(name.clone(), value)),
                    }
                }
            }
            _ => {}
        }
    }

    /// Whether `name` was last logged at `step`.
    pub fn ends_at(&self, name: &str, step: u64) -> bool {
        self.spans.get(name).is_some_and(|span| span.last == step)
    }

    pub fn summary(&self, status: Status, run_id: &str) -> Summary {
        let empty = Summary::new(status, run_id, self.end.step, self.end.epoch);
        Summary { metrics: self.metrics.clone(), ..empty }
    }
}

/// The names under which a record logs something.
pub(super) fn names(body: &Body) -> impl Iterator<Item = &String> {
    let (several, one) = match body {
        Body::Scalars { values } => (Some(values.keys()), None),
        Body::Text { name, .. } => (None, Some(name)),
        Body::Image(image) => (None, Some(&image.name)),
        Body::Histogram(histogram) => (None, Some(&histogram.name)),
        Body::Table(table) => (None, Some(&table.name)),
        Body::Artifact(artifact) => (None, Some(&artifact.name)),
        _ => (None, None),
    };
    several.into_iter().flatten().chain(one)
}

/// Each record of the journal at `path`, without the lines that are damaged.
pub(super) fn records(path: &Path) -> Result<impl Iterator<Item = Result<Record>>> {
    let mut reader = Reader::open(path)?;
    let mut next = move || -> std::io::Result<Option<Record>> {
        while let Some(line) = reader.read_line()? {
            if let Ok(record) = serde_json::from_slice(line) {
                return Ok(Some(record));
            }
        }
        Ok(None)
    };
    let unreadable = move || format!("cannot read {}", path.display());
    Ok(std::iter::from_fn(move || next().with_context(unreadable).transpose()))
}
