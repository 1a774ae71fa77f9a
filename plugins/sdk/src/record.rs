//! The records that a tracker takes.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bindings::roundpen::plugin::journal::Entry;
use crate::files::{self, CHUNK};
use crate::{Context, Error, Result, host};

/// Settings or hyperparameters, by name.
pub type Settings = serde_json::Map<String, Value>;

/// A number as the journal writes it: one that is not finite is `"NaN"`, `"Infinity"` or
/// `"-Infinity"`, where `json!` would give null.
pub fn json_number(value: f64) -> Value {
    match value {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if value.is_nan() => "NaN".into(),
        _ => value.into(),
    }
}

/// Where in the run a record stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct At {
    /// Rises with each record, and is never reused, not even after a rewind.
    pub seq: u64,
    /// The updates made so far.
    pub step: u64,
    /// The epoch, from 0.
    pub epoch: u64,
    /// Seconds since 1970.
    pub time: f64,
}

/// One record of the journal.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// Where in the run it stands.
    pub at: At,
    /// What it says.
    pub body: Body,
}

/// What a record says. [`Tracker`](crate::Tracker) has a method for each kind.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Body {
    /// The first record of a journal.
    Start,
    /// Settings, which add to earlier ones.
    Config(Settings),
    /// Numbers by name, which may be NaN or infinite.
    Scalars(Vec<(String, f64)>),
    /// A text.
    Text(Text),
    /// A picture.
    Image(Image),
    /// A histogram.
    Histogram(Histogram),
    /// A table.
    Table(Table),
    /// A file.
    Artifact(Artifact),
    /// The run resumed from this record's step.
    Rewind {
        /// The records between this `seq` and the rewind are void.
        kept_seq: u64,
    },
    /// This attempt at the run ended. A rewind may follow.
    Finish(Status),
    /// A kind from a later host.
    Other {
        /// Its `kind` in the journal.
        kind: String,
        /// An object with its other keys.
        details: Value,
    },
}

/// A text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Text {
    /// The name that it was logged under.
    pub name: String,
    /// The text itself.
    pub text: String,
}

impl Text {
    /// A text under `name`.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into() }
    }
}

/// A picture.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Image {
    /// The name that it was logged under.
    pub name: String,
    /// In pixels.
    pub width: u32,
    /// In pixels.
    pub height: u32,
    /// 1 for grey, 3 for RGB, 4 for RGBA.
    pub channels: u8,
    /// The picture as a PNG file.
    pub png: Attachment,
}

impl Image {
    /// A picture under `name`, for a tracker's tests.
    pub fn new(
        name: impl Into<String>,
        width: u32,
        height: u32,
        channels: u8,
        png: Attachment,
    ) -> Self {
        Self { name: name.into(), width, height, channels, png }
    }
}

/// Counts of values between edges.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Histogram {
    /// The name that it was logged under.
    pub name: String,
    /// Finite and rising; one more than there are counts.
    pub edges: Vec<f64>,
    /// How many values lie between each edge and the next.
    pub counts: Vec<u64>,
    /// The sum of the values; finite.
    pub sum: f64,
    /// The sum of their squares; finite.
    pub sum_of_squares: f64,
}

impl Histogram {
    /// A histogram under `name`.
    pub fn new(
        name: impl Into<String>,
        edges: Vec<f64>,
        counts: Vec<u64>,
        sum: f64,
        sum_of_squares: f64,
    ) -> Self {
        Self { name: name.into(), edges, counts, sum, sum_of_squares }
    }
}

/// Rows of cells under named columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Table {
    /// The name that it was logged under.
    pub name: String,
    /// The name of each column.
    pub columns: Vec<String>,
    /// Each has a cell for each column: a string, a number, a boolean or null.
    pub rows: Vec<Vec<Value>>,
}

impl Table {
    /// A table under `name`.
    pub fn new(name: impl Into<String>, columns: Vec<String>, rows: Vec<Vec<Value>>) -> Self {
        Self { name: name.into(), columns, rows }
    }
}

/// A file that belongs to the run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Artifact {
    /// A relative path, such as `plots/roc.svg`.
    pub name: String,
    /// Its content.
    pub file: Attachment,
}

impl Artifact {
    /// A file under `name`, for a tracker's tests.
    pub fn new(name: impl Into<String>, file: Attachment) -> Self {
        Self { name: name.into(), file }
    }
}

/// The file of an image or artifact. It can be read for as long as the journal has its record, so
/// a tracker may keep it in its state.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub(crate) seq: u64,
    /// In bytes.
    pub size: u64,
}

impl Attachment {
    /// The whole file. For an artifact, which may be large, prefer [`Attachment::copy_to`].
    pub fn read(self) -> Result<Vec<u8>> {
        files::read_chunks(|offset| self.read_at(offset, CHUNK))
    }

    /// Up to `length` bytes from `offset`; fewer at the file's end.
    pub fn read_at(self, offset: u64, length: u64) -> Result<Vec<u8>> {
        host::journal::read_attachment(self.seq, offset, length).map_err(Error::msg)
    }

    /// Copies it into the plugin's folder, piece by piece. The copy appears whole or not at all.
    pub fn copy_to(self, path: &str) -> Result {
        const PARTIAL: &str = ".attachment.partial";
        files::replace(PARTIAL, self.read_at(0, CHUNK)?)?;
        for offset in (CHUNK..self.size).step_by(CHUNK as usize) {
            files::append(PARTIAL, self.read_at(offset, CHUNK)?)?;
        }
        files::rename(PARTIAL, path)
    }
}

/// How an attempt at the run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It reached its last step, epoch or second.
    Finished,
    /// A hook asked it to stop.
    Stopped,
    /// A signal stopped it, with a checkpoint saved.
    Interrupted,
    /// It met an error, or ended in a way that this version of the SDK does not know.
    #[serde(other)]
    Failed,
}

impl Status {
    /// Its word in the journal.
    pub fn name(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Stopped => "stopped",
            Self::Interrupted => "interrupted",
            Self::Failed => "failed",
        }
    }
}

impl Record {
    #[cfg_attr(not(target_arch = "wasm32"), allow(dead_code))]
    pub(crate) fn of(entry: Entry) -> Result<Self> {
        let Entry { seq, kind, step, epoch, time, scalars, details } = entry;
        let body = match kind.as_str() {
            "scalars" => Body::Scalars(scalars),
            _ => Body::read(seq, &kind, &details)
                .with_context(|| format!("cannot read record {seq}, of the kind {kind}"))?,
        };
        Ok(Self { at: At { seq, step, epoch, time }, body })
    }
}

impl Body {
    fn read(seq: u64, kind: &str, details: &str) -> serde_json::Result<Self> {
        use serde_json::from_value;
        let mut details: Value = serde_json::from_str(details)?;
        let mut key = |key: &str| details.get_mut(key).map(Value::take).unwrap_or_default();
        Ok(match kind {
            "start" => Self::Start,
            "config" => Self::Config(from_value(key("values"))?),
            "text" => Self::Text(from_value(details)?),
            "image" => Self::Image(Image {
                name: from_value(key("name"))?,
                width: from_value(key("width"))?,
                height: from_value(key("height"))?,
                channels: from_value(key("channels"))?,
                png: Attachment { seq, size: from_value(key("size"))? },
            }),
            "histogram" => Self::Histogram(from_value(details)?),
            "table" => Self::Table(from_value(details)?),
            "artifact" => Self::Artifact(Artifact {
                name: from_value(key("name"))?,
                file: Attachment { seq, size: from_value(key("size"))? },
            }),
            "rewind" => Self::Rewind { kept_seq: from_value(key("kept_seq"))? },
            "finish" => Self::Finish(from_value(key("status"))?),
            _ => Self::Other { kind: kind.into(), details },
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_later_host_adds_does_no_harm() {
        let read = |kind, details: Value| Body::read(7, kind, &details.to_string()).unwrap();
        let file = Attachment { seq: 7, size: 3 };
        let artifact = read("artifact", json!({"name": "a", "size": 3, "new": 1}));
        assert_eq!(artifact, Body::Artifact(Artifact::new("a", file)));
        assert_eq!(read("finish", json!({"status": "new"})), Body::Finish(Status::Failed));
        assert!(matches!(read("new", json!({})), Body::Other { kind, .. } if kind == "new"));
    }
}
