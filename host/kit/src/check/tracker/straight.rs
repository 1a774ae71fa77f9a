//! The rule `records`: in a run without failures, each value arrives once and with its step.

use anyhow::{Context, Result};
use roundpen_core::run::Status;
use roundpen_core::tracking::Body;

use super::baseline::{Baseline, straight};
use super::compare::{STEP_FIX, require_all_shown};
use super::history::{JournalBuilder, Point, TRAINING, Values, points};
use super::repeats::copies;
use super::run::TrackerRun;
use crate::check::output::{Sink, are_identical};
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, count_of_values, fail_with, with_examples};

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
                require_all_shown(&seen, sink, |point| point.series == series, TAIL_FIX)?;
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
    fail_with(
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
        if seen.documents_with_points().iter().any(|&i| seen.documents[i].binary.is_some()) {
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
        let summary =
            format!("{} have {} without their steps", sink.name(), count_of_values(&wrong));
        return fail_with(with_examples(summary, wrong), STEP_FIX);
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
    let mut builder = JournalBuilder::started(subject, Values::Usual);
    for step in 1..=STEPS {
        let value = 100.0625 + (step * 389 % STEPS) as f64 / 4.0;
        builder.add(step, Body::Scalars { values: [(curve.into(), value)].into() });
    }
    builder.finish(Status::Finished);
    let (records, mut verdict) = (builder.take(), Verdict::Pass);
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
            require_all_shown(&seen, sink, |_| true, TAIL_FIX)?;
        } else {
            let note = format!("of {STEPS} steps, {} have {count}", sink.name());
            verdict = verdict.and(Verdict::Note(note));
        }
    }
    Ok(verdict)
}
