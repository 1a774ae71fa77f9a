//! The journal and the feeds, with trackers that follow a script.

mod feeds;
mod journal;

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::{Record, Tracking, journal_path};
use crate::run::RunInfo;

const LONG: Duration = Duration::from_secs(60);

fn run(rank: usize) -> RunInfo {
    RunInfo { id: "0".repeat(32), name: "test".into(), rank, ranks: 2, ..RunInfo::default() }
}

fn log_steps(tracking: &Tracking, steps: impl IntoIterator<Item = u64>) {
    for step in steps {
        tracking.set_position(step, 0);
        tracking.handle().log_scalars([("loss".into(), step as f64)].into()).unwrap();
    }
}

fn read(path: &Path) -> Vec<Record> {
    let text = fs::read_to_string(path).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Each record as `SEQ:KIND@STEP`.
fn outline(records: &[Record]) -> String {
    let word = |record: &Record| {
        let json = serde_json::to_value(record).unwrap();
        format!("{}:{}@{}", record.seq, json["kind"].as_str().unwrap(), record.step)
    };
    records.iter().map(word).collect::<Vec<_>>().join(" ")
}

fn journal(out: &Path) -> String {
    outline(&read(&journal_path(out, 0)))
}
