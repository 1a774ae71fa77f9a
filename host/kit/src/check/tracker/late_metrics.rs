//! The rule `late-metrics`: names that first come in the middle of a run, or in a step's second
//! record.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use roundpen_core::run::Status;
use roundpen_core::tracking::Record;

use super::baseline::Baseline;
use super::compare::require_all_shown;
use super::history::{History, JournalBuilder, KEPT_STEPS, LATER_STEPS, TRAINING, Values, points};
use super::run::TrackerRun;
use super::sightings::Sightings;
use crate::check::output::{Sink, tokens};
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, count_of_values, fail_with, with_examples};

const LATE_FIX: &str = "A metric may first come at any step, be missing from a record, or come in a \
    second record of the same step. Take each name as it comes, and add a column for it";
/// The metrics that come late, each with a word that no other name has.
const LATE: [(&str, &str); 3] =
    [("aux/entropy", "entropy"), ("val/recall", "recall"), ("train/margin", "margin")];

pub fn late_metrics(subject: &Subject) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let (early, late) = (metrics_from_the_start(subject), metrics_that_come_late(subject));
    let (early_points, late_points) = (points(&early), points(&late));
    let early = TrackerRun::new(subject)?.play([&early[..]], None)?.output;
    for size in [1, History::BATCH] {
        let late = TrackerRun::new(subject)?.play(late.chunks(size), None)?.output;
        for sink in Sink::BOTH {
            let usual = baseline.find(&early_points, &early, sink);
            let seen = baseline.find(&late_points, &late, sink);
            require_all_shown(&seen, sink, |point| usual.shows_all(&point.series), LATE_FIX)
                .context("of metrics that it keeps if every record has them")?;
            for (name, word) in LATE.into_iter().filter(|(name, _)| usual.shows_all(name)) {
                let is_named =
                    |seen: &Sightings| seen.documents.iter().any(|d| d.text.contains(word));
                if is_named(&usual) && !is_named(&seen) {
                    return fail_with(
                        format!("{} have the values of {name}, but not its name", sink.name()),
                        LATE_FIX,
                    );
                }
            }
            let misplaced = in_other_columns(&seen);
            if !misplaced.is_empty() && in_other_columns(&usual).is_empty() {
                let summary = format!(
                    "{} have {} in another metric's column",
                    sink.name(),
                    count_of_values(&misplaced)
                );
                return fail_with(with_examples(summary, misplaced), LATE_FIX);
            }
        }
    }
    Ok(baseline.blind_spots(subject))
}

fn metrics_from_the_start(subject: &Subject) -> Vec<Record> {
    let mut builder = JournalBuilder::started(subject, Values::Usual);
    let names = [&TRAINING[..], &["val/loss", "test/loss"], &LATE.map(|(name, _)| name)].concat();
    KEPT_STEPS.iter().chain(&LATER_STEPS).for_each(|&step| builder.scalars(step, &names));
    builder.finish(Status::Finished);
    builder.take()
}

fn metrics_that_come_late(subject: &Subject) -> Vec<Record> {
    let mut builder = JournalBuilder::started(subject, Values::Usual);
    let [entropy, recall, margin] = LATE.map(|(name, _)| name);
    builder.scalars(0, &TRAINING);
    KEPT_STEPS.iter().for_each(|&step| builder.scalars(step, &TRAINING));
    for (count, step) in (1..).zip(LATER_STEPS) {
        let names: &[&str] =
            if count % 2 == 0 { &[entropy, margin, TRAINING[0]] } else { &TRAINING };
        builder.scalars(step, names);
        if count % 4 == 0 {
            builder.scalars(step, &["val/loss", recall]);
        }
    }
    builder.scalars(LATER_STEPS[7], &["test/loss"]);
    builder.finish(Status::Finished);
    builder.take()
}

/// The values in a delimited table whose column has the name of another metric, or none.
fn in_other_columns(seen: &Sightings) -> Vec<String> {
    let words = |name: &str| tokens(name).map(String::from).collect::<Vec<_>>();
    let series: BTreeMap<_, _> =
        seen.points.iter().map(|p| (words(&p.series), &p.series)).collect();
    let column_of = |document: usize, line: usize, column: usize| {
        let lines: Vec<&str> = seen.documents[document].text.lines().take(line + 1).collect();
        [',', '\t', ';', '|'].into_iter().find_map(|mark| {
            let cells = |row: &str| {
                row.split(mark).map(|cell| series.get(&words(cell))).collect::<Vec<_>>()
            };
            let header = lines[1..line]
                .iter()
                .rev()
                .map(|row| cells(row))
                .find(|names| names.iter().any(Option::is_some))?;
            // A row that has names of its own needs no header.
            let is_plain = cells(lines[line]).iter().all(Option::is_none);
            let position = lines[line].get(..column)?.matches(mark).count();
            is_plain.then(|| header.get(position).copied().flatten().copied())
        })
    };
    let is_misplaced = |&index: &usize| {
        let numbers = seen.locations[index].iter().filter_map(|p| Some((p.document, p.number?)));
        let mut columns =
            numbers.filter(|(_, n)| n.line > 1).filter_map(|(d, n)| column_of(d, n.line, n.column));
        columns.any(|name| name != Some(&seen.points[index].series))
    };
    (0..seen.points.len()).filter(is_misplaced).map(|index| seen.describe(index)).collect()
}
