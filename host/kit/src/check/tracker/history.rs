//! The made-up journals, in which each value is one that no other record has.
//!
//! Steps, epochs, `seq`s and values lie in ranges of their own, so that a number in a tracker's
//! output can be only one of them. Steps are uneven, which exposes a tracker that counts them
//! itself.

use std::fmt;
use std::sync::LazyLock;
use std::time::SystemTime;

use roundpen_core::run::Status;
use roundpen_core::tracking::{Artifact, Body, Record, Table};
use serde_json::json;

use crate::check::run_id::RUN_ID;
use crate::check::subject::Subject;

/// The steps up to the checkpoint, and those after it.
pub const KEPT_STEPS: [u64; 8] = [400, 407, 410, 415, 420, 421, 422, CHECKPOINT];
pub const LATER_STEPS: [u64; 8] = [440, 450, 453, 460, 475, 480, 490, 500];
pub const CHECKPOINT: u64 = 430;

/// The metrics of every step, and those that have a record of their own at some steps.
pub const TRAINING: [&str; 3] = ["train/loss", "train/acc", "lr"];
const VALIDATION: [&str; 2] = ["val/loss", "val/acc"];
pub const EPOCH_LOSS: &str = "train/loss_epoch";

/// The text before the value in an artifact's content.
pub const FILE_PREFIX: &str = "score is ";

/// Where the `seq`s of the kept records, of void ones and of the later ones begin.
pub const KEPT_SEQ: u64 = 52_000;
pub const VOID_SEQ: u64 = 53_000;
const LATER_SEQ: u64 = 54_000;

/// A day ago, so that a record's time cannot be taken for the clock's.
static RUN_START_TIME: LazyLock<u64> = LazyLock::new(|| now().saturating_sub(86_400));

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// One of three sets of values that have none in common.
#[derive(Clone, Copy)]
pub enum Values {
    Usual = 0,
    Other = 1,
    Void = 2,
}

/// Makes a journal's records one by one.
pub struct JournalBuilder {
    pub records: Vec<Record>,
    next_seq: u64,
    next_value: u64,
    training: Vec<String>,
    validation: Vec<String>,
}

impl JournalBuilder {
    pub fn new(subject: &Subject, first_seq: u64, values: Values) -> Self {
        let mut training: Vec<String> = TRAINING.map(String::from).into();
        let mut validation: Vec<String> = VALIDATION.map(String::from).into();
        for name in subject.named_metrics().take(2) {
            let names = if name.starts_with("val/") { &mut validation } else { &mut training };
            if name != EPOCH_LOSS && names.iter().all(|known| known != name) {
                names.push(name.into());
            }
        }
        let next_value = values as u64 * 112;
        Self { records: Vec::new(), next_seq: first_seq, next_value, training, validation }
    }

    /// A journal that has its `start` and `config` records.
    pub fn started(subject: &Subject, values: Values) -> Self {
        let mut builder = Self::new(subject, 1, values);
        builder.add(0, Body::Start { format: 1, run_id: RUN_ID.into(), name: "check".into() });
        builder.next_seq = KEPT_SEQ;
        builder.add(0, Body::Config { values: [("seed".into(), json!(0))].into_iter().collect() });
        builder
    }

    pub fn add(&mut self, step: u64, body: Body) {
        let seq = self.next_seq;
        let time = (*RUN_START_TIME + 2 * seq.saturating_sub(KEPT_SEQ)) as f64;
        let epoch = if step == 0 { 0 } else { 70 + step / 40 };
        self.records.push(Record { seq, body, step, epoch, time, tracker: None });
        self.next_seq += 1;
    }

    /// The next value, between 12 and 97 in no order. It is exact as an `f32`, and can be told from
    /// the others with a single decimal.
    pub fn value(&mut self) -> f64 {
        self.next_value += 1;
        let (slot, jitter) = (self.next_value * 97 % 337, self.next_value * 7 % 16);
        12.0625 + slot as f64 / 4.0 + jitter as f64 / 1024.0
    }

    pub fn scalars(&mut self, step: u64, names: &[impl AsRef<str>]) {
        let values = names.iter().map(|name| (name.as_ref().into(), self.value())).collect();
        self.add(step, Body::Scalars { values });
    }

    /// The records of these steps. At every fourth a text, a table, a file and a validation follow.
    pub fn steps(&mut self, steps: &[u64]) {
        for (count, &step) in (1..).zip(steps) {
            self.scalars(step, &self.training.clone());
            if count % 4 == 0 {
                let text = format!("the score was {} here", self.value());
                self.add(step, Body::Text { name: "notes".into(), text });
                let rows = vec![vec![json!("cat"), json!(self.value())]];
                let columns = vec!["class".into(), "score".into()];
                self.add(step, Body::Table(Table { name: "classes".into(), columns, rows }));
                // The file holds its own name.
                let file = format!("{FILE_PREFIX}{}", self.value());
                let (name, size) = ("score.txt".into(), file.len() as u64);
                self.add(step, Body::Artifact(Artifact { name, size, file }));
                let mut names = self.validation.clone();
                names.extend((step != CHECKPOINT).then(|| EPOCH_LOSS.into()));
                self.scalars(step, &names);
            }
        }
    }

    pub fn finish(&mut self, status: Status) {
        self.add(self.records.last().map_or(0, |last| last.step), Body::Finish { status });
    }

    /// The records made since the last call.
    pub fn take(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.records)
    }
}

/// The run that most rules play: the records up to a checkpoint, and the rest. Between them there is
/// room for the `seq`s of an attempt that a resume takes back.
#[derive(Clone)]
pub struct History {
    pub kept: Vec<Record>,
    pub later: Vec<Record>,
}

impl History {
    /// How many records make a batch, where a rule has no reason for another size.
    pub const BATCH: usize = 4;

    pub fn new(subject: &Subject, values: Values) -> Self {
        let mut builder = JournalBuilder::started(subject, values);
        builder.steps(&KEPT_STEPS);
        let kept = builder.take();
        builder.next_seq = LATER_SEQ;
        builder.steps(&LATER_STEPS);
        builder.finish(Status::Finished);
        Self { kept, later: builder.take() }
    }

    pub fn records(&self) -> Vec<Record> {
        [&self.kept[..], &self.later].concat()
    }

    /// The last batch is a full one, so that trouble at the run's end meets values too.
    pub fn batches(&self) -> impl Iterator<Item = &[Record]> {
        self.kept.chunks(Self::BATCH).chain(self.later.rchunks(Self::BATCH).rev())
    }

    pub fn kept_seq(&self) -> u64 {
        self.kept.last().map_or(0, |last| last.seq)
    }

    /// The same run, with what `change` makes of each scalar; `None` leaves one out.
    pub fn with_scalars(&self, mut change: impl FnMut(u64, &str, f64) -> Option<f64>) -> Self {
        let mut changed = self.clone();
        for Record { step, body, .. } in changed.kept.iter_mut().chain(&mut changed.later) {
            if let Body::Scalars { values } = body {
                values.retain(|name, value| {
                    change(*step, name, *value).map(|v| *value = v).is_some()
                });
            }
        }
        changed
    }
}

/// One value of a record, which the check looks for in the output.
#[derive(Clone, Debug)]
pub struct Point {
    /// The name of the metric, the text, the table or the artifact.
    pub series: String,
    pub is_scalar: bool,
    pub value: f64,
    pub seq: u64,
    pub step: u64,
    pub epoch: u64,
    pub time: f64,
}

/// The values of `records` that can be looked for.
pub fn points(records: &[Record]) -> Vec<Point> {
    let of_record = |&Record { seq, ref body, step, epoch, time, .. }: &Record| {
        let values: Vec<(&String, Option<f64>)> = match body {
            Body::Scalars { values } => values.iter().map(|(name, v)| (name, Some(*v))).collect(),
            Body::Text { name, text } => vec![(name, text.split(' ').find_map(|w| w.parse().ok()))],
            Body::Table(Table { name, rows, .. }) => vec![(name, rows[0][1].as_f64())],
            Body::Artifact(Artifact { name, file, .. }) => {
                vec![(name, file.strip_prefix(FILE_PREFIX).and_then(|rest| rest.parse().ok()))]
            }
            _ => Vec::new(),
        };
        let is_scalar = matches!(body, Body::Scalars { .. });
        let point = |(name, value): (&String, Option<f64>)| {
            let value = value.filter(|value| value.is_normal())?;
            Some(Point { series: name.clone(), is_scalar, value, seq, step, epoch, time })
        };
        values.into_iter().filter_map(point).collect::<Vec<_>>()
    };
    records.iter().flat_map(of_record).collect()
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { series, value, seq, step, .. } = self;
        let relation = if self.is_scalar { "=" } else { "with" };
        write!(f, "seq {seq}, step {step}: {series:.40} {relation} {value}")
    }
}
