//! The rules about what arrives in a run without trouble: each value once, with its step and name.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use roundpen_core::run::Status;
use roundpen_core::tracking::{Body, Record};

use super::baseline::{Baseline, straight};
use super::compare::{STEP_FIX, values};
use super::history::{History, KEPT_STEPS, LATER_STEPS, Point, TRAINING, Values, Writer, points};
use super::repeats::copies;
use super::run::TrackerRun;
use super::sightings::Sightings;
use crate::check::output::{Sink, are_identical, tokens};
use crate::check::rule::{Verdict, found, with_examples};
use crate::check::subject::Subject;

const TAIL_FIX: &str = "Write out all that it holds by the end of each batch, or at the latest in \
    close, however many records a batch has";

pub fn records(subject: &Subject) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let mut verdict = baseline.blind_spots(subject);
    for sink in Sink::BOTH {
        let seen = baseline.find(&baseline.points, &baseline.usual().output, sink);
        for series in TRAINING {
            let shown = seen.of_series(series);
            let leading = shown.iter().take_while(|shown| **shown).count();
            if leading >= 4 && !shown[leading..].contains(&true) {
                all_show(&seen, sink, |point| point.series == series, TAIL_FIX)?;
            }
        }
        if let Some(curve) = baseline.whole_curve(sink) {
            once_in_any_batches(subject, sink, curve)?;
            verdict = verdict.and(with_their_steps(subject, sink)?);
        } else if baseline.expected(sink).most.iter().any(|&count| count > 0) {
            let kept = baseline.expected(sink).least.iter().filter(|&&least| least > 0).count();
            verdict = verdict.and(Verdict::Note(format!(
                "it samples or summarises: whatever the batches, {} have {kept} of {} values, and only \
                 those are required of it",
                sink.name(),
                baseline.points.len()
            )));
        }
    }
    Ok(verdict.and(long_curve(subject).context("in a long run")?))
}

/// Fails unless each point that `counts` shows.
pub fn all_show(
    seen: &Sightings,
    sink: Sink,
    counts: impl Fn(&Point) -> bool,
    fix: &'static str,
) -> Result<()> {
    let missing = (0..seen.points.len()).filter(|&i| counts(&seen.points[i]) && !seen.shows(i));
    let missing: Vec<String> = missing.map(|index| seen.describe(index)).collect();
    // A binary format may cut a value in two at the end of a block.
    let binary = seen.documents.iter().filter_map(|document| document.binary.as_ref());
    if missing.len() <= binary.map(|bytes| bytes.len() / (16 << 10)).sum() {
        return Ok(());
    }
    found(with_examples(format!("{} lack {}", sink.name(), values(&missing)), missing), fix)
}

/// Finds a tracker that writes its earlier values again with each batch.
fn once_in_any_batches(subject: &Subject, sink: Sink, curve: &str) -> Result<()> {
    let baseline = Baseline::of(subject)?;
    let [singly, _, whole] =
        baseline.runs.each_ref().map(|run| baseline.find(&baseline.points, &run.output, sink));
    let is_repeated = |&index: &usize| {
        let has_seq = |&[first, _]: &[usize; 2]| {
            singly.documents[first].has_integer(singly.points[index].seq)
        };
        match sink {
            Sink::Files => singly.count(index) >= whole.count(index) + 8,
            Sink::Service => {
                copies(&singly, index).iter().filter(|pair| !has_seq(pair)).count() >= 8
            }
        }
    };
    let repeated =
        (0..singly.points.len()).filter(|&i| singly.points[i].series == curve).filter(is_repeated);
    let repeated: Vec<String> = repeated.map(|index| singly.describe(index)).collect();
    if repeated.len() < 4 || subject.description.service_traits.deduplicate {
        return Ok(());
    }
    found(
        with_examples(format!("{} repeat earlier values with each batch", sink.name()), repeated),
        "Forget what it has written or sent. If each request replaces the one before, use PUT, or say \
         deduplicate = true in service_traits",
    )
}

fn with_their_steps(subject: &Subject, sink: Sink) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    for run in &baseline.runs {
        let seen = baseline.find(&baseline.points, &run.output, sink);
        let is_kept = |point: &Point| point.is_scalar && baseline.keeps_all(sink, &point.series);
        let wrong = seen.without_their_step().into_iter().filter(|&i| is_kept(&seen.points[i]));
        let wrong: Vec<String> = wrong.map(|index| seen.describe(index)).collect();
        // Another number may equal a step by chance.
        if wrong.len() * 4 < seen.points.iter().filter(|point| is_kept(point)).count() {
            continue;
        }
        if seen.carriers().iter().any(|&own| seen.documents[own].binary.is_some()) {
            let mut shifted = baseline.history.clone();
            let records = shifted.kept.iter_mut().chain(&mut shifted.later);
            records.filter(|record| record.step > 0).for_each(|record| record.step += 1200);
            let shifted = straight(subject, &shifted)?.output;
            if !are_identical(shifted.of(sink), baseline.usual().output.of(sink)) {
                return Ok(Verdict::Unverified(format!(
                    "the check cannot read steps in {}",
                    sink.name()
                )));
            }
        }
        let summary = format!("{} have {} without their steps", sink.name(), values(&wrong));
        return found(with_examples(summary, wrong), STEP_FIX);
    }
    Ok(Verdict::Pass)
}

/// Finds a tracker that loses what does not fit into a request, or the rest after its last full buffer.
fn long_curve(subject: &Subject) -> Result<Verdict> {
    const STEPS: u64 = 1237;
    const FIRST_BATCH: usize = 1103;
    let baseline = Baseline::of(subject)?;
    let Some(curve) = Sink::BOTH.into_iter().find_map(|sink| baseline.whole_curve(sink)) else {
        return Ok(Verdict::Pass);
    };
    let mut writer = Writer::started(subject, Values::Usual);
    for step in 1..=STEPS {
        let value = 100.0625 + (step * 389 % STEPS) as f64 / 4.0;
        writer.add(step, Body::Scalars { values: [(curve.into(), value)].into() });
    }
    writer.finish(Status::Finished);
    let (records, mut verdict) = (writer.take(), Verdict::Pass);
    let (points, run) = (points(&records), TrackerRun::new(subject)?);
    let output = run.play(records.chunks(FIRST_BATCH), None)?.output;
    for sink in Sink::BOTH.into_iter().filter(|&sink| baseline.keeps_all(sink, curve)) {
        let seen = baseline.find(&points, &output, sink);
        let shown = seen.of_series(curve);
        let count = shown.iter().filter(|shown| **shown).count();
        let leading = shown.iter().take_while(|shown| **shown).count();
        let trailing = shown.iter().rev().take_while(|shown| **shown).count();
        let has_one_hole =
            leading >= 16 && leading + trailing >= count && !(1..16).contains(&trailing);
        // Thinning and a window of the latest values are by design; a few holes are not.
        if has_one_hole || count * 10 >= shown.len() * 9 && trailing < count {
            all_show(&seen, sink, |_| true, TAIL_FIX)?;
        } else {
            let note = format!("of {STEPS} steps, {} have {count}", sink.name());
            verdict = verdict.and(Verdict::Note(note));
        }
    }
    Ok(verdict)
}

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
            all_show(&seen, sink, |point| usual.shows_all(&point.series), LATE_FIX)
                .context("of metrics that it keeps if every record has them")?;
            for (name, word) in LATE.into_iter().filter(|(name, _)| usual.shows_all(name)) {
                let is_named =
                    |seen: &Sightings| seen.documents.iter().any(|d| d.text.contains(word));
                if is_named(&usual) && !is_named(&seen) {
                    return found(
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
                    values(&misplaced)
                );
                return found(with_examples(summary, misplaced), LATE_FIX);
            }
        }
    }
    Ok(baseline.blind_spots(subject))
}

fn metrics_from_the_start(subject: &Subject) -> Vec<Record> {
    let mut writer = Writer::started(subject, Values::Usual);
    let names = [&TRAINING[..], &["val/loss", "test/loss"], &LATE.map(|(name, _)| name)].concat();
    KEPT_STEPS.iter().chain(&LATER_STEPS).for_each(|&step| writer.scalars(step, &names));
    writer.finish(Status::Finished);
    writer.take()
}

fn metrics_that_come_late(subject: &Subject) -> Vec<Record> {
    let mut writer = Writer::started(subject, Values::Usual);
    let [entropy, recall, margin] = LATE.map(|(name, _)| name);
    writer.scalars(0, &TRAINING);
    KEPT_STEPS.iter().for_each(|&step| writer.scalars(step, &TRAINING));
    for (count, step) in (1..).zip(LATER_STEPS) {
        let own: &[&str] = if count % 2 == 0 { &[entropy, margin, TRAINING[0]] } else { &TRAINING };
        writer.scalars(step, own);
        if count % 4 == 0 {
            writer.scalars(step, &["val/loss", recall]);
        }
    }
    writer.scalars(LATER_STEPS[7], &["test/loss"]);
    writer.finish(Status::Finished);
    writer.take()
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
        let numbers = seen.places[index].iter().filter_map(|p| Some((p.document, p.number?)));
        let mut columns =
            numbers.filter(|(_, n)| n.line > 1).filter_map(|(d, n)| column_of(d, n.line, n.column));
        columns.any(|name| name != Some(&seen.points[index].series))
    };
    (0..seen.points.len()).filter(is_misplaced).map(|index| seen.describe(index)).collect()
}
