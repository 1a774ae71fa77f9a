//! The rules for trackers.
//!
//! A tracker's format is unknown, so loss is found by traces: each step has a name and a value of
//! its own, and those that show after a straight run must also show after a troubled one.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail};
use roundpen_core::run::Status;
use roundpen_core::tracking::{Artifact, Body, Histogram, Image, Record, Table, TrackerError};
use serde_json::json;

use super::rule::{Rule, Verdict};
use super::samples::{self, LONG_RUN, NON_FINITE, PNG, metrics_named};
use super::shared;
use super::subject::Subject;
use super::tracker_run::TrackerRun;

pub(super) const RULES: &[Rule] = &[
    Rule {
        name: "call-order",
        demand: "It takes its calls in every order that the contract allows",
        fix: "Let save and close work at any time after start, and write take any number of records",
        run: call_order,
    },
    Rule {
        name: "empty-run",
        demand: "It takes a run that ends before any step",
        fix: "Do not count on scalars or config before finish",
        run: |subject| TrackerRun::started(subject)?.finish(0, Status::Finished).map(pass),
    },
    Rule {
        name: "record-kinds",
        demand: "It takes every kind of record",
        fix: "Drop a kind that it has no use for, instead of failing",
        run: |subject| every_kind(&mut TrackerRun::started(subject)?, &["sample".into()]).map(pass),
    },
    Rule {
        name: "non-finite",
        demand: "It takes NaN, infinities and extreme numbers",
        fix: "JSON has no NaN or infinity: write them as strings, or drop them",
        run: non_finite,
    },
    Rule {
        name: "unicode",
        demand: "It takes names and texts in any script, with quotes, slashes and dots",
        fix: "Treat names as text: escape them, and never use one as a path unchanged",
        run: |subject| {
            every_kind(&mut TrackerRun::started(subject)?, &samples::unicode_names()).map(pass)
        },
    },
    Rule {
        name: "long-names",
        demand: "It takes names of 4,096 bytes",
        fix: "Shorten a name where its target has a limit, at the boundary of a character",
        run: |subject| {
            every_kind(&mut TrackerRun::started(subject)?, &samples::long_names()).map(pass)
        },
    },
    Rule {
        name: "many-keys",
        demand: "It takes 10,000 keys in one record",
        fix: "Look keys up in a map, and split what its service limits",
        run: many_keys,
    },
    Rule {
        name: "state",
        demand: "It loses nothing across a save, a crash and a restore",
        fix: "Save all that it holds back, and in start append to its files instead of emptying them",
        run: state,
    },
    Rule {
        name: "rewind",
        demand: "On resume it keeps the earlier steps and takes the repeated ones",
        fix: "On a rewind record, go back to its step: later steps will come again with new values",
        run: rewind,
    },
    Rule {
        name: "failed-run",
        demand: "It keeps the records of a run that failed, stopped or was interrupted",
        fix: "Treat every status of the finish record as an end, and write out what it holds",
        run: failed_run,
    },
    Rule {
        name: "server-down",
        demand: "While its server is busy it asks to retry, and afterwards nothing is missing",
        fix: "Answer \"retry later\" to 429, 5xx and an unreachable server; the records come again",
        run: server_down,
    },
    Rule { name: "limits", demand: shared::LIMITS_DEMAND, fix: shared::LIMITS_FIX, run: limits },
    Rule { name: "grants", demand: shared::GRANTS_DEMAND, fix: shared::GRANTS_FIX, run: grants },
];

const STEPS: u64 = 6;
const HALF: u64 = 3;

fn pass<T>(_: T) -> Verdict {
    Verdict::Pass
}

/// A name and a value that only this step of this attempt has. The value is exact as an `f32`.
fn trace(attempt: u64, step: u64) -> (String, f64) {
    (format!("attempt{attempt}step{step}"), (2 * (attempt * 8 + step) + 1) as f64 / 64.0)
}

fn traced(run: &mut TrackerRun, attempt: u64, steps: RangeInclusive<u64>) -> Vec<Record> {
    let record = |step| {
        let (name, value) = trace(attempt, step);
        run.record(
            step,
            Body::Scalars { values: [(name, 1.0), ("train/loss".into(), value)].into() },
        )
    };
    steps.map(record).collect()
}

fn write_traced(run: &mut TrackerRun, attempt: u64, steps: RangeInclusive<u64>) -> Result<()> {
    let records = traced(run, attempt, steps);
    run.write(&records)
}

fn traces(attempt: u64, steps: RangeInclusive<u64>) -> Vec<String> {
    steps
        .map(|step| trace(attempt, step))
        .flat_map(|(name, value)| [name, value.to_string()])
        .collect()
}

/// Compares a troubled run with a straight one, whose second half is that of `last_attempt`.
fn nothing_lost(subject: &Subject, troubled: TrackerRun, last_attempt: u64) -> Result<Verdict> {
    let all = [traces(1, 1..=HALF), traces(last_attempt, HALF + 1..=STEPS)].concat();
    let void = if last_attempt == 1 { Vec::new() } else { traces(1, HALF + 1..=STEPS) };
    let shown = troubled.shown(&[&all[..], &void].concat())?;

    let mut straight = TrackerRun::started(subject)?;
    write_traced(&mut straight, 1, 1..=HALF)?;
    write_traced(&mut straight, last_attempt, HALF + 1..=STEPS)?;
    straight.finish(STEPS, Status::Finished)?;
    let expected = straight.shown(&all)?;

    let lost = (1..).zip(all.chunks(2)).filter(|(_, traces)| {
        traces.iter().any(|trace| expected.contains(trace) && !shown.contains(trace))
    });
    let lost: Vec<String> = lost.map(|(step, _)| format!("{step}")).collect();
    Ok(if !lost.is_empty() {
        bail!("its output lacks step {}, which a straight run shows", lost.join(", "))
    } else if expected.is_empty() {
        Verdict::Note("the check cannot read its output, so it saw only that no call failed".into())
    } else if void.chunks(2).any(|traces| shown.contains(&traces[1])) {
        Verdict::Note("the values that the rewind made void stay in its output".into())
    } else {
        Verdict::Pass
    })
}

fn call_order(subject: &Subject) -> Result<Verdict> {
    let mut run = TrackerRun::new(subject)?;
    run.open(None)?;
    let state = run.close().context("before any record")?;
    run.open(Some(&state))?;
    run.begin()?;
    for record in traced(&mut run, 1, 1..=HALF) {
        run.write(&[record])?;
        run.save()?;
        run.save()?;
    }
    // A step may have several records, and a batch may end the run.
    let mut records = traced(&mut run, 1, HALF + 1..=STEPS);
    records.push(run.record(STEPS, Body::Scalars { values: [("val/loss".into(), 0.25)].into() }));
    records.push(run.record(STEPS, Body::Finish { status: Status::Finished }));
    run.write(&records)?;
    let state = run.close()?;
    run.open(Some(&state)).and_then(|()| run.close()).context("after the run has ended").map(pass)
}

/// Writes a record of each kind under each of `names`, and ends the run.
fn every_kind(run: &mut TrackerRun, names: &[String]) -> Result<()> {
    let (png, file) = (run.attach("image.png", PNG)?, run.attach("artifact", b"\0\xff file")?);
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
        ] {
            let shown: String = name().chars().take(24).collect();
            let more = if shown.len() < name().len() { "…" } else { "" };
            run.log(step, body).with_context(|| format!("under the name \"{shown}{more}\""))?;
        }
    }
    run.finish(names.len() as u64, Status::Finished).map(drop)
}

fn non_finite(subject: &Subject) -> Result<Verdict> {
    let mut run = TrackerRun::started(subject)?;
    let values = NON_FINITE.into_iter().chain([f64::MAX, f64::MIN, 5e-324, -0.0, 0.5]);
    for (step, value) in (1..).zip(values) {
        let values = [("train/loss".into(), value), ("never/finite".into(), f64::NAN)].into();
        run.log(step, Body::Scalars { values })
            .with_context(|| format!("with the value {value:?}"))?;
    }
    let state = run.save()?;
    run.open(Some(&state))?;
    run.finish(8, Status::Finished).map(pass)
}

fn many_keys(subject: &Subject) -> Result<Verdict> {
    let mut run = TrackerRun::started(subject)?;
    let names = samples::many_names();
    run.log(
        0,
        Body::Config { values: names.iter().map(|name| (name.clone(), json!(1))).collect() },
    )?;
    for step in 1..=2 {
        run.log(step, Body::Scalars { values: metrics_named(&names, step as f64) })?;
    }
    run.finish(2, Status::Finished).map(pass)
}

fn state(subject: &Subject) -> Result<Verdict> {
    let mut run = TrackerRun::started(subject)?;
    write_traced(&mut run, 1, 1..=HALF)?;
    let state = run.save()?;
    let rest = traced(&mut run, 1, HALF + 1..=STEPS);
    run.write(&rest[..1])?;
    run.open(Some(&state))?;
    run.write(&rest).context("after a crash, so that one record comes a second time")?;
    run.finish(STEPS, Status::Finished)?;
    nothing_lost(subject, run, 1)
}

fn rewind(subject: &Subject) -> Result<Verdict> {
    let mut run = TrackerRun::started(subject)?;
    write_traced(&mut run, 1, 1..=HALF)?;
    let kept_seq = run.seq;
    write_traced(&mut run, 1, HALF + 1..=STEPS)?;
    let state = run.finish(STEPS, Status::Failed)?;
    run.open(Some(&state))?;
    run.log(HALF, Body::Rewind { kept_seq })?;
    write_traced(&mut run, 2, HALF + 1..=STEPS).context("after the rewind")?;
    run.finish(STEPS, Status::Finished)?;
    nothing_lost(subject, run, 2)
}

fn failed_run(subject: &Subject) -> Result<Verdict> {
    let end = |status| {
        TrackerRun::started(subject)?.finish(0, status)?;
        let mut run = TrackerRun::started(subject)?;
        write_traced(&mut run, 1, 1..=STEPS)?;
        run.finish(STEPS, status)?;
        nothing_lost(subject, run, 1)
    };
    let mut verdict = Verdict::Pass;
    for status in [Status::Failed, Status::Stopped, Status::Interrupted] {
        verdict = end(status).with_context(|| format!("with the status {status}"))?;
    }
    Ok(verdict)
}

fn server_down(subject: &Subject) -> Result<Verdict> {
    let Some(server) = &subject.server else {
        return Ok(Verdict::Skip("its config has no address at https://example.org"));
    };
    let mut run = TrackerRun::new(subject)?;
    server.set_busy(true);
    if let Err(TrackerError::Fatal(error)) = run.try_open(None) {
        return Err(error.context("starting while the server answers 503 is fatal"));
    }
    server.set_busy(false);
    run.open(None)?;
    run.begin()?;
    write_traced(&mut run, 1, 1..=HALF)?;

    let rest = traced(&mut run, 1, HALF + 1..=STEPS);
    server.set_busy(true);
    let taken = match run.try_write(&rest[..2]) {
        Ok(()) => 2,
        Err(TrackerError::Retry { .. }) => 0,
        Err(TrackerError::Fatal(error)) => return Err(error.context("a 503 is fatal")),
    };
    server.set_busy(false);
    run.write(&rest[taken..])?;
    run.finish(STEPS, Status::Finished)?;
    nothing_lost(subject, run, 1)
}

fn limits(subject: &Subject) -> Result<Verdict> {
    const BATCH: u64 = 100;
    let mut run = TrackerRun::started(subject)?;
    let names = ["train/loss", "train/acc", "lr"].map(String::from);
    for first in (1..=LONG_RUN).step_by(BATCH as usize) {
        let record = |step| {
            run.record(step, Body::Scalars { values: metrics_named(&names, 1.0 / step as f64) })
        };
        let records: Vec<Record> = (first..first + BATCH).map(record).collect();
        run.write(&records)?;
        run.save()?;
    }
    run.finish(LONG_RUN, Status::Finished)?;
    shared::check_usage(&run.plugin, LONG_RUN)
}

fn grants(subject: &Subject) -> Result<Verdict> {
    let mut run = TrackerRun::new(subject)?;
    let result = run.open(None).and_then(|()| run.begin());
    let result = result.and_then(|()| every_kind(&mut run, &["sample".into()]));
    shared::check_grants(&run.plugin, result)
}
