//! The records that a tracker takes.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bindings::roundpen::plugin::journal::Entry;
use crate::files::{self, CHUNK};
use crate::{Context, Error, Result, host};

/// Settings or hyperparameters, by name.
pub type Settings = serde_json::Map<String, Value>;

/// Where in the run a record stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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
#[allow(missing_docs)]
pub enum Body {
    /// The first record of a journal.
    Start,
    Config(Settings),
    Scalars(Vec<(String, f64)>),
    Text(Text),
    Image(Image),
    Histogram(Histogram),
    Table(Table),
    Artifact(Artifact),
    Rewind {
        kept_seq: u64,
    },
    Finish(Status),
    /// A kind from a later host.
    Other {
        kind: String,
        details: Value,
    },
}

/// A text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Text {
    pub name: String,
    pub text: String,
}

/// A picture.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[allow(missing_docs)]
pub struct Image {
    pub name: String,
    pub width: u32,
    pub height: u32,
    /// 1 for grey, 3 for RGB, 4 for RGBA.
    pub channels: u8,
    #[serde(flatten)]
    pub png: Attachment,
}

/// Counts of values between edges.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Histogram {
    pub name: String,
    /// Finite and rising; one more than there are counts.
    pub edges: Vec<f64>,
    pub counts: Vec<u64>,
    pub sum: f64,
    pub sum_of_squares: f64,
}

/// Rows of cells under named columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Table {
    pub name: String,
    pub columns: Vec<String>,
    /// Each cell is a string, a number, a boolean or null.
    pub rows: Vec<Vec<Value>>,
}

/// A file that belongs to the run.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[allow(missing_docs)]
pub struct Artifact {
    /// A relative path, such as `plots/roc.svg`.
    pub name: String,
    #[serde(flatten)]
    pub file: Attachment,
}

/// The file of an image or artifact. It can be read during the `write` that brought its record.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Attachment {
    #[serde(skip)]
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
pub enum Status {
    /// It reached its last step, epoch or second.
    Finished,
    /// A hook asked it to stop.
    Stopped,
    /// A signal stopped it, with a checkpoint saved.
    Interrupted,
    /// It met an error.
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

impl TryFrom<Entry> for Record {
    type Error = Error;

    fn try_from(entry: Entry) -> Result<Self> {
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
        Ok(match kind {
            "start" => Self::Start,
            "config" => Self::Config(from_value(details["values"].take())?),
            "text" => Self::Text(from_value(details)?),
            "image" => {
                let image: Image = from_value(details)?;
                Self::Image(Image { png: Attachment { seq, ..image.png }, ..image })
            }
            "histogram" => Self::Histogram(from_value(details)?),
            "table" => Self::Table(from_value(details)?),
            "artifact" => {
                let artifact: Artifact = from_value(details)?;
                Self::Artifact(Artifact { file: Attachment { seq, ..artifact.file }, ..artifact })
            }
            "rewind" => Self::Rewind { kept_seq: from_value(details["kept_seq"].take())? },
            "finish" => Self::Finish(from_value(details["status"].take())?),
            _ => Self::Other { kind: kind.into(), details },
        })
    }
}
