//! The rules about awkward values: those that are not finite, zero, negative, large or small.

use anyhow::{Context, Result};
use roundpen_core::run::Status;
use roundpen_core::tracking::Body;
use serde::de::IgnoredAny;

use super::baseline::{Baseline, straight};
use super::compare::require_all_shown;
use super::history::{History, JournalBuilder, TRAINING, Values, points};
use super::run::{RunOutcome, TrackerRun, Trouble};
use crate::check::output::{Document, Sink, float_forms};
use crate::check::samples::NON_FINITE;
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, fail_with};

const NON_FINITE_FIX: &str = "A NaN is what people most need to see. JSON has no NaN or infinity, so \
    write them as strings, as json_number and the SDK's json= do. If the service cannot hold them, \
    leave them out with a line in the log, or say non_finite = false in service_traits";
const VALUE_FIX: &str = "Write each value as it is: any number may be logged, and a learning rate \
    needs all its decimals";

/// The steps at which a curve gets an awkward value.
const AWKWARD_STEPS: [u64; 3] = [410, 450, 480];

/// The usual history, with `value` or nothing at the awkward steps of `curve`.
fn with_value(baseline: &Baseline, curve: &str, value: Option<f64>) -> History {
    baseline.history.with_scalars(|step, name, usual| {
        if name == curve && AWKWARD_STEPS.contains(&step) { value } else { Some(usual) }
    })
}

/// What stays the same between two runs with the same records: the counts of tokens and of numbers,
/// or for a binary format its size.
fn shape(run: &RunOutcome, sink: Sink) -> (usize, usize) {
    let of_one = |document: &Document| match &document.binary {
        Some(bytes) => (bytes.len(), 0),
        None => {
            let is_number = |token: &&str| token.parse::<f64>().is_ok_and(f64::is_finite);
            (document.tokens().count(), document.tokens().filter(is_number).count())
        }
    };
    run.output.of(sink).iter().map(of_one).fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
}

pub fn non_finite(subject: &Subject) -> Result<Verdict> {
    takes_extremes(subject)?;
    let baseline = Baseline::of(subject)?;
    let mut verdict = baseline.blind_spots(subject);
    for sink in Sink::BOTH {
        if let Some(curve) = baseline.whole_curve(sink) {
            for value in NON_FINITE {
                let result = keeps_non_finite(subject, sink, curve, value);
                verdict = verdict.and(result.with_context(|| format!("with the value {value:?}"))?);
            }
        }
    }
    Ok(verdict)
}

/// No value may make a call fail, nor may a state that holds it.
fn takes_extremes(subject: &Subject) -> Result<()> {
    let (mut run, mut builder) =
        (TrackerRun::new(subject)?, JournalBuilder::started(subject, Values::Usual));
    let values = NON_FINITE.into_iter().chain([f64::MAX, f64::MIN, 5e-324, -0.0, 0.5]);
    run.send(&builder.take())?;
    for (step, value) in (1..).zip(values) {
        let names = ["train/loss", "val/loss"].into_iter().chain(subject.named_metrics());
        let values =
            names.map(|name| (name.into(), value)).chain([("never/finite".into(), f64::NAN)]);
        builder.add(step, Body::Scalars { values: values.collect() });
        let sent = run.send_with(&builder.take(), Some(Trouble::Restart));
        sent.with_context(|| format!("with the value {value:?}"))?;
    }
    builder.finish(Status::Finished);
    run.send(&builder.take()).and_then(|()| run.close())
}

fn keeps_non_finite(subject: &Subject, sink: Sink, curve: &str, value: f64) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let history = with_value(baseline, curve, Some(value));
    let (run, others) = (straight(subject, &history)?, points(&history.records()));
    let fix = "Deal with each value by itself, and keep the others of its record";
    let seen = baseline.find(&others, &run.output, sink);
    require_all_shown(&seen, sink, |point| baseline.keeps_all(sink, &point.series), fix)?;

    let has_more = |count: &dyn Fn(&Document) -> usize| {
        let total = |run: &RunOutcome| run.output.of(sink).iter().map(count).sum::<usize>();
        total(&run) >= total(baseline.usual()) + AWKWARD_STEPS.len()
    };
    if has_more(&|document| count_non_finite(document, value)) {
        let json_bodies = |run: &RunOutcome| {
            let is_json = |r: &&Document| serde_json::from_str::<IgnoredAny>(r.content()).is_ok();
            run.output.requests.iter().filter(is_json).count()
        };
        let doubt = "it sends NaN or Infinity as a bare word in JSON, which is right only if the \
            service takes that; most refuse the whole request";
        let breaks_json =
            sink == Sink::Service && json_bodies(&run) < json_bodies(baseline.usual());
        return Ok(if breaks_json { Verdict::Unverified(doubt.into()) } else { Verdict::Pass });
    } else if has_more(&|d| d.tokens().filter(|t| matches!(*t, "null" | "None" | "nil")).count()) {
        return Ok(Verdict::Note(
            "it writes null for NaN or infinity, so they cannot be told apart".into(),
        ));
    }
    let shape_with = |value| {
        Ok::<_, anyhow::Error>(shape(
            &straight(subject, &with_value(baseline, curve, value))?,
            sink,
        ))
    };
    let location = format!("of {curve} at the steps {AWKWARD_STEPS:?}");
    if shape(&run, sink) == shape_with(None)? {
        let says_so = sink == Sink::Service && run.log_lines > baseline.usual().log_lines;
        if says_so || !subject.description.service_traits.non_finite {
            return Ok(Verdict::Note(
                "it leaves out values that are not finite, and says so".into(),
            ));
        }
        fail_with(format!("{} lack the values {location}", sink.name()), NON_FINITE_FIX)
    } else if shape(&run, sink) == shape_with(Some(0.0))? {
        fail_with(
            format!("{} have a finite number for the values {location}", sink.name()),
            NON_FINITE_FIX,
        )
    } else {
        Ok(Verdict::Note("it marks values that are not finite in a way of its own".into()))
    }
}

/// How often a document has a word or a float that is not finite. An infinity may also be the largest
/// number that the format has.
fn count_non_finite(document: &Document, value: f64) -> usize {
    let text = document.text.to_lowercase();
    let words: usize = ["nan", "inf", "∞"].iter().map(|word| text.matches(word).count()).sum();
    let huge = document.numbers.iter().filter(|n| value.is_infinite() && n.value > 1e38).count();
    let forms = [value, -value].into_iter().flat_map(float_forms);
    words + huge + forms.map(|form| document.count_bytes(&form)).sum::<usize>()
}

pub fn values(subject: &Subject) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let mut verdict = baseline.blind_spots(subject);
    let scaled = |factor: f64| -> Result<_> {
        let records = baseline.history.with_scalars(|_, _, value| Some(value * factor)).records();
        Ok((TrackerRun::new(subject)?.play([&records[..]], None)?.output, points(&records)))
    };
    let [large, ordinary, negative, tiny] =
        [scaled(1e6)?, scaled(0.01)?, scaled(-1.0)?, scaled(1e-7)?];
    for sink in Sink::BOTH {
        let seen = [&large, &ordinary, &negative, &tiny]
            .map(|(output, points)| baseline.find(points, output, sink));
        // If a tracker rounds to whole numbers, its curves can be found only in the large values.
        let curve = baseline
            .whole_curve(sink)
            .or(TRAINING.into_iter().find(|name| seen[0].shows_all(name)));
        let Some(curve) = curve else { continue };
        for (sightings, what) in
            seen.iter().zip(["large values", "values below 1", "negative values"])
        {
            require_all_shown(sightings, sink, |point| point.series == curve, VALUE_FIX)
                .with_context(|| format!("of {what}, to three digits"))?;
        }
        if !seen[3].shows_all(curve) {
            let note = "it rounds to a fixed number of decimals, so a value such as 1e-6 is lost";
            verdict = verdict.and(Verdict::Note(note.into()));
        }
        let zero = straight(subject, &with_value(baseline, curve, Some(0.0)))?;
        let none = straight(subject, &with_value(baseline, curve, None))?;
        // A binary format may well leave out a field that is 0.
        let is_text = zero.output.of(sink).iter().all(|document| document.binary.is_none());
        if is_text && shape(&zero, sink) == shape(&none, sink) {
            let what = format!(
                "{} lack the value 0 of {curve} at the steps {AWKWARD_STEPS:?}",
                sink.name()
            );
            return fail_with(what, "Tell 0 from a missing value: `if value` is false for both");
        }
    }
    Ok(verdict)
}
