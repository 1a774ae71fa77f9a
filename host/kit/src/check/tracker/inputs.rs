//! The rules about awkward calls, kinds and names, and about a tracker's limits and grants.

use anyhow::{Context, Result};
use roundpen_core::run::Status;
use roundpen_core::tracking::{Artifact, Body, Histogram, Image, Table};
use serde_json::json;

use super::baseline::Baseline;
use super::compare::require_all_shown;
use super::history::{History, JournalBuilder, TRAINING, Values, points};
use super::run::TrackerRun;
use crate::check::output::Sink;
use crate::check::samples::{self, LONG_RUN, PNG, metrics_named};
use crate::check::shared;
use crate::check::subject::Subject;
use crate::check::verdict::Verdict;

pub fn call_order(subject: &Subject) -> Result<Verdict> {
    let History { kept, later } = History::new(subject, Values::Usual);
    let mut run = TrackerRun::new(subject)?;
    run.save().and_then(|()| run.close()).context("before any record")?;
    for record in kept.chunks(1) {
        run.send(record)?;
        run.save()?;
    }
    // A step may have several records, and a batch may end the run.
    run.send(&later)?;
    run.close()?;
    run.close().context("after the run has ended")?;
    Ok(Verdict::Pass)
}

pub fn empty_run(subject: &Subject, status: Status) -> Result<Verdict> {
    let mut builder = JournalBuilder::started(subject, Values::Usual);
    builder.records.truncate(1);
    builder.finish(status);
    TrackerRun::new(subject)?.play(builder.records.chunks(1), None).map(|_| Verdict::Pass)
}

pub fn record_kinds(subject: &Subject) -> Result<Verdict> {
    every_kind(subject, &mut TrackerRun::new(subject)?, &["sample".into()]).map(|()| Verdict::Pass)
}

/// Every kind of record must take each of `names`, and no value may be lost for its name.
pub fn names(subject: &Subject, names: &[String]) -> Result<Verdict> {
    every_kind(subject, &mut TrackerRun::new(subject)?, names)?;
    let fix = "Escape or shorten a name that its target cannot take, and keep two names apart. If it \
        must leave a metric out, say so in the log";
    keeps_metrics(subject, names, fix)
}

pub fn many_keys(subject: &Subject) -> Result<Verdict> {
    let fix = "Split what its service limits. If it must leave metrics out, say so in the log";
    keeps_metrics(subject, &samples::many_names(), fix)
}

/// Writes a record of each kind under each of `names`, and ends the run.
fn every_kind(subject: &Subject, run: &mut TrackerRun, names: &[String]) -> Result<()> {
    let (png, file) = (run.attach("image.png", PNG)?, run.attach("artifact", b"\0\xff file")?);
    let mut builder = JournalBuilder::started(subject, Values::Usual);
    run.send(&builder.take())?;
    for (step, name) in (1..).zip(names) {
        let text = format!("{name}\nsecond line\t\"quoted\" \\ <i>");
        let settings =
            json!({"lr": 0.1, "on": true, "none": null, "list": [1, "a"], "table": {"a": 1}});
        let artifact = name.replace("..", "up").replace("//", "/").trim_matches('/').to_owned();
        let name = || name.clone();
        for body in [
            Body::Config { values: [(name(), text.as_str().into())].into_iter().collect() },
            Body::Config { values: serde_json::from_value(settings)? },
            Body::Scalars { values: [(name(), 0.5), ("train/loss".into(), 0.25)].into() },
            Body::Text { name: name(), text: text.clone() },
            Body::Image(Image {
                name: name(),
                width: 1,
                height: 1,
                channels: 1,
                file: png.clone(),
            }),
            Body::Histogram(Histogram {
                name: name(),
                edges: vec![0.0, 1.0, 2.0],
                counts: vec![3, 0],
                sum: 1.5,
                sum_of_squares: 0.75,
            }),
            Body::Table(Table {
                name: name(),
                columns: vec![name(), "value".into()],
                rows: vec![vec![json!(text), json!(1.5)], vec![json!(true), json!(null)]],
            }),
            Body::Artifact(Artifact { name: artifact, size: 7, file: file.clone() }),
            Body::Gap,
        ] {
            let shown: String = name().chars().take(24).collect();
            let more = if shown.len() < name().len() { "…" } else { "" };
            builder.add(step, body);
            run.send(&builder.take())
                .with_context(|| format!("under the name \"{shown}{more}\""))?;
        }
    }
    builder.finish(Status::Finished);
    run.send(&builder.take()).and_then(|()| run.close())
}

/// Logs two steps of `names`. A tracker that keeps a metric of any plain name must keep them all.
fn keeps_metrics(subject: &Subject, names: &[String], fix: &'static str) -> Result<Verdict> {
    let play = |names: &[String]| -> Result<_> {
        let mut builder = JournalBuilder::started(subject, Values::Usual);
        builder
            .add(0, Body::Config { values: names.iter().map(|n| (n.clone(), json!(1))).collect() });
        for step in 0..2 {
            let value = |index: usize| 100.0625 + (2 * index + step) as f64 / 4.0;
            let values = names.iter().cloned().zip((0..).map(value)).collect();
            builder.add(step as u64 + 1, Body::Scalars { values });
        }
        builder.finish(Status::Finished);
        let run = TrackerRun::new(subject)?.play([&builder.records[..]], None)?;
        Ok((run, points(&builder.records)))
    };
    let (run, points) = play(names)?;
    let ((plain, plain_points), baseline) = (play(&["plain".into()])?, Baseline::of(subject)?);
    for sink in Sink::BOTH.into_iter().filter(|&sink| baseline.whole_curve(sink).is_some()) {
        let takes_any_name = baseline.find(&plain_points, &plain.output, sink).shows_all("plain");
        let kept = require_all_shown(
            &baseline.find(&points, &run.output, sink),
            sink,
            |_| takes_any_name,
            fix,
        );
        if kept.is_err() && run.log_lines > plain.log_lines {
            return Ok(Verdict::Note("it leaves metrics out, and says so in the log".into()));
        }
        kept?;
    }
    Ok(Verdict::Pass)
}

pub fn limits(subject: &Subject) -> Result<Verdict> {
    let (mut run, mut builder) =
        (TrackerRun::new(subject)?, JournalBuilder::started(subject, Values::Usual));
    let names = TRAINING.map(String::from);
    for step in 1..=LONG_RUN {
        builder.add(step, Body::Scalars { values: metrics_named(&names, 1.0 / step as f64) });
    }
    builder.finish(Status::Finished);
    builder.records.chunks(100).try_for_each(|batch| run.send(batch))?;
    run.close()?;
    shared::check_usage(&run.plugin, LONG_RUN)
}

pub fn grants(subject: &Subject) -> Result<Verdict> {
    let mut run = TrackerRun::new(subject)?;
    let result = every_kind(subject, &mut run, &["sample".into()]);
    shared::check_grants(&run.plugin, result)
}
