//! The records of a journal.

use serde::{Deserialize, Serialize};

use crate::metrics::{Metrics, numbers};
use crate::run::Status;

/// One line of a journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Rises with each record, and is never reused, not even after a rewind.
    pub seq: u64,
    /// What the record says.
    #[serde(flatten)]
    pub body: Body,
    /// The updates made so far.
    pub step: u64,
    /// The epoch, from 0.
    pub epoch: u64,
    /// Seconds since 1970.
    pub time: f64,
    /// The one tracker that it is for; without it, it is for all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tracker: Option<String>,
}

/// What a record says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Body {
    /// The first record of a journal.
    Start {
        format: u32,
        run_id: String,
        name: String,
    },
    /// Settings or hyperparameters; later records add to earlier ones.
    Config {
        values: serde_json::Map<String, serde_json::Value>,
    },
    Scalars {
        #[serde(with = "numbers")]
        values: Metrics,
    },
    Text {
        name: String,
        text: String,
    },
    Image(Image),
    Histogram(Histogram),
    Table(Table),
    Artifact(Artifact),
    /// The run resumed from the record's step: records after `kept_seq`, up to this one, are void.
    Rewind {
        kept_seq: u64,
    },
    /// Stands for records that the file has lost: those since the record before, up to this one's
    /// `seq` and step. They are not void, so a tracker that has them keeps them.
    Gap,
    /// This attempt at the run ended.
    Finish {
        status: Status,
    },
}

/// A picture.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Image {
    pub name: String,
    pub width: u32,
    pub height: u32,
    /// 1 for grey, 3 for RGB, 4 for RGBA.
    pub channels: u8,
    /// The PNG file, relative to the run folder.
    pub file: String,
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
    pub rows: Vec<Vec<serde_json::Value>>,
}

/// A file that belongs to the run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Artifact {
    /// A relative path, such as `plots/roc.svg`.
    pub name: String,
    pub size: u64,
    /// The stored copy, relative to the run folder.
    pub file: String,
}

/// A place in one rank's journal, as a checkpoint records it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The last record before this place.
    pub seq: u64,
    /// The updates made so far.
    pub step: u64,
    /// The epoch, from 0.
    pub epoch: u64,
}

impl Mark {
    /// The end of this mark's step in any journal: for a rank that has no mark of its own.
    pub fn by_step(self) -> Self {
        Self { seq: u64::MAX, ..self }
    }
}
