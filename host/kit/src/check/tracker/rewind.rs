//! The rule `rewind`: the usual history, with attempts in between that a resume takes back.
//!
//! The records of those attempts are called void.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use roundpen_core::run::Status;
use roundpen_core::tracking::{Body, Record};

use super::baseline::{Baseline, count_near, precise_numbers};
use super::compare::{Cause, Comparison};
use super::history::{
    CHECKPOINT, EPOCH_LOSS, History, JournalBuilder, KEPT_STEPS, LATER_STEPS, Point, VOID_SEQ,
    Values, points,
};
use super::repeats::{KeyFinder, replaces, undoes_earlier};
use super::run::{RunOutcome, TrackerRun, Trouble};
use crate::check::mock::Failure;
use crate::check::output::{Document, Sink, are_identical, file_paths, has_digit};
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, count_of_values, fail_with, with_examples};

const REWIND: Cause = Cause {
    lost_fix: "Drop the records after kept_seq and no others, and then take steps that it has seen \
        before: they come again with new values",
    repeated_fix: "Write each record once, with output.append. If it asks for a replay, empty its \
        output at the journal's start record",
    forces_resending: true,
};
const FILES_FIX: &str = "At a rewind, drop all that the records after kept_seq wrote, some of which \
    may be at the rewind's own step: call output.rewind, or write the files anew after request_replay";
const SERVICE_FIX: &str = "Tell the service of a rewind, with its kept_seq, and answer \"retry later\" \
    if that fails. If it cannot take steps back, say rewind = false in service_traits, or pass \
    --service rewind=false";
const SUMMARY_FIX: &str = "At a rewind, call request_replay, and work the summary out anew from the \
    journal's start record on";

/// How a run came to be resumed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Resume {
    AfterFailure,
    AfterKill,
    Twice,
    FromStart,
    WithServerDown,
    /// The tracker is fed afterwards, when the void records have left the journal.
    Replayed,
}

impl Resume {
    const ALL: [(Self, &str); 6] = [
        (Self::AfterFailure, "resumed after a failure"),
        (Self::AfterKill, "resumed after a kill, and ending sooner than the first attempt did"),
        (Self::Twice, "resumed twice, the second time from an earlier checkpoint"),
        (Self::FromStart, "begun again after a kill before the first checkpoint"),
        (Self::WithServerDown, "resumed while the server answers 503"),
        (Self::Replayed, "fed the whole journal of a resumed run in one batch"),
    ];
}

struct Resumed {
    run: RunOutcome,
    /// The void points that the tracker was given.
    void: Vec<Point>,
    /// The last record that the last rewind keeps.
    kept_seq: u64,
    /// The number of requests, and the files, before that rewind.
    earlier_requests: usize,
    earlier_files: BTreeSet<String>,
}

pub fn rewind(subject: &Subject) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let mut verdict = baseline.blind_spots(subject);
    for (resume, how) in Resume::ALL {
        if resume != Resume::WithServerDown || subject.server.is_some() {
            let checked =
                play(subject, resume, Values::Void).and_then(|r| check_resumed(subject, &r));
            verdict = verdict.and(checked.context(how)?);
        }
    }
    if subject.description.service_traits.rewind {
        void_values_leave_no_trace(subject).context(Resume::ALL[0].1)?;
    }
    Ok(verdict)
}

fn play(subject: &Subject, resume: Resume, void_values: Values) -> Result<Resumed> {
    let History { mut kept, mut later } = Baseline::of(subject)?.history.clone();
    let (mut first_seq, mut step) = (VOID_SEQ, CHECKPOINT);
    if resume == Resume::FromStart {
        later.splice(..0, kept.split_off(1));
        (first_seq, step) = (100, 0);
    }
    let kept_seq = kept.last().map_or(0, |last| last.seq);
    let mut builder = JournalBuilder::new(subject, first_seq, void_values);
    let mut run = TrackerRun::new(subject)?;
    let mut void = Vec::new();
    if resume != Resume::Replayed {
        kept.chunks(History::BATCH).try_for_each(|batch| run.send(batch))?;
        kept.clear();
        run.kill();
        void = first_attempts(&mut run, &mut builder, resume, void_values)?;
    }

    let (earlier_requests, earlier_files) = (run.request_count(), file_paths(&run.folder())?);
    builder.add(step, Body::Rewind { kept_seq });
    let (joining, trouble) = match resume {
        Resume::AfterKill => (3, Some(Trouble::Crash)),
        Resume::WithServerDown => (0, Some(Trouble::Outage(Failure::Status(503), 2))),
        Resume::Replayed => (later.len(), None),
        _ => (0, None),
    };
    run.send_with(&[&kept[..], &builder.take(), &later[..joining]].concat(), trouble)?;
    let run = run.play(later[joining..].chunks(History::BATCH), None)?;
    Ok(Resumed { run, void: points(&void), kept_seq, earlier_requests, earlier_files })
}

/// Feeds the attempts that will be taken back, up to the death of their process. Gives their records.
fn first_attempts(
    run: &mut TrackerRun,
    builder: &mut JournalBuilder,
    resume: Resume,
    values: Values,
) -> Result<Vec<Record>> {
    if resume == Resume::FromStart {
        builder.steps(&KEPT_STEPS[..4]);
    } else {
        // What a run logs as it ends comes after its last checkpoint, at the same step.
        builder.scalars(CHECKPOINT, &[EPOCH_LOSS]);
        builder.steps(&LATER_STEPS[..5]);
    }
    match resume {
        Resume::AfterKill => builder.steps(&[480, 500, 520, 533]),
        Resume::FromStart => {}
        _ => builder.finish(Status::Failed),
    }
    let mut records = builder.take();
    // A service or a folder keeps a file by its name, whichever attempt it is from.
    let is_no_file = |record: &Record| !matches!(record.body, Body::Artifact(_));
    records.retain(is_no_file);
    add_extremes(&mut records, values);

    let (saved, last) = records.split_at(records.len() - 2);
    saved.chunks(History::BATCH).try_for_each(|batch| run.send(batch))?;
    match resume {
        Resume::AfterKill | Resume::FromStart => run.send_and_crash(last)?,
        _ => run.send(last).and_then(|()| run.close())?,
    }
    if resume == Resume::Twice {
        builder.add(records[2].step, Body::Rewind { kept_seq: records[2].seq });
        builder.steps(&LATER_STEPS[2..6]);
        let second: Vec<Record> = builder.take().into_iter().filter(is_no_file).collect();
        second.chunks(History::BATCH).try_for_each(|batch| run.send(batch))?;
        run.kill();
        records.extend(second);
    }
    Ok(records)
}

/// Makes two steps the lowest and the highest of the run, so that a best value is a void one.
fn add_extremes(records: &mut [Record], values: Values) {
    let shift = values as u64 as f64 / 8.0 - 0.1875;
    for (record, mut extreme) in records[1..].iter_mut().zip([10.25 + shift, 97.25 + shift]) {
        if let Body::Scalars { values } = &mut record.body {
            for value in values.values_mut() {
                *value = extreme;
                extreme += 0.25;
            }
        }
    }
}

fn check_resumed(subject: &Subject, resumed: &Resumed) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let comparison = Comparison { subject, baseline, run: &resumed.run, cause: REWIND };
    if !subject.description.service_traits.rewind {
        // Such a service may refuse a step that it has had, and a summary keeps what it has seen.
        let last_void = resumed.void.iter().map(|point| point.step).max().unwrap_or(0);
        comparison.nothing_lost(|sink, point| {
            baseline.keeps_some(sink, &point.series)
                && (point.seq <= resumed.kept_seq || point.step > last_void)
        })?;
        let note = "it says that its service cannot take steps back, so void values may stay there";
        return Ok(comparison.nothing_repeated()?.and(Verdict::Note(note.into())));
    }
    let verdict = void_in_files(baseline, resumed)?.and(void_at_service(baseline, resumed)?);
    comparison.nothing_lost(|_, _| true)?;
    let doubt = "after a rewind it computes other numbers than in a straight run, as it does if it \
        begins a window anew";
    let computations = match comparison.same_computations() {
        Ok(()) => Verdict::Pass,
        Err(_) => Verdict::Unverified(doubt.into()),
    };
    Ok(verdict.and(comparison.nothing_repeated()?).and(computations))
}

/// The void points in the documents for which `counts` is true. Those that also match something in
/// a straight run are coincidences, and are left out.
fn void_shown(
    baseline: &Baseline,
    resumed: &Resumed,
    sink: Sink,
    counts: impl Fn(usize) -> bool,
) -> Vec<String> {
    let seen = baseline.find(&resumed.void, &resumed.run.output, sink);
    let by_chance =
        baseline.runs.each_ref().map(|run| baseline.find(seen.points, &run.output, sink));
    let shown = (0..seen.points.len()).filter(|&index| {
        seen.documents_of(index).into_iter().any(&counts)
            && by_chance.iter().all(|s| !s.shows(index))
    });
    shown.map(|index| seen.describe(index)).collect()
}

/// Whether a file is where the tracker has put the void records aside.
fn is_set_aside(baseline: &Baseline, resumed: &Resumed, file: &Document) -> bool {
    let is_usual = |run: &RunOutcome| run.output.files.iter().any(|usual| usual.path == file.path);
    !resumed.earlier_files.contains(&file.path) && !baseline.runs.iter().any(is_usual)
}

fn void_in_files(baseline: &Baseline, resumed: &Resumed) -> Result<Verdict> {
    let files = &resumed.run.output.files;
    let counts = |index: usize| !is_set_aside(baseline, resumed, &files[index]);
    let void = void_shown(baseline, resumed, Sink::Files, counts);
    let mentions = |files: &[Document], seq: u64| {
        files.iter().flat_map(|file| &file.numbers).filter(|n| n.value == seq as f64).count()
    };
    let (usual, kept_seq) = (&baseline.usual().output.files, resumed.kept_seq);
    let has_seqs = mentions(usual, baseline.points[0].seq) > 0;
    if void.is_empty() {
        Ok(Verdict::Pass)
    } else if has_seqs && mentions(files, kept_seq) > mentions(usual, kept_seq) {
        let doubt = "void values stay in its files beside a record of the rewind, which is right only \
            if their reader acts on that record";
        Ok(Verdict::Unverified(doubt.into()))
    } else {
        let fix = if baseline.whole_curve(Sink::Files).is_some() { FILES_FIX } else { SUMMARY_FIX };
        let summary =
            format!("its files still hold {} that the rewind made void", count_of_values(&void));
        fail_with(with_examples(summary, void), fix)
    }
}

fn void_at_service(baseline: &Baseline, resumed: &Resumed) -> Result<Verdict> {
    let Resumed { run, earlier_requests, .. } = resumed;
    let requests = &run.output.requests;
    let is_last = |index| index >= run.before_finish && index >= *earlier_requests;
    let sent_last = void_shown(baseline, resumed, Sink::Service, is_last);
    let is_curve = baseline.whole_curve(Sink::Service).is_some();
    if !sent_last.is_empty() && !is_curve {
        let summary = "at the end of the run it sends values that the rewind made void";
        return fail_with(with_examples(summary, sent_last), SUMMARY_FIX);
    }
    let stays = |i: usize| !requests[i + 1..].iter().any(|later| replaces(later, &requests[i]));
    let void = void_shown(baseline, resumed, Sink::Service, stays);
    let is_sampled = baseline.points.iter().any(|p| baseline.keeps_some(Sink::Service, &p.series));
    // A rewind to the start has no step or `seq` by which to know it in a request.
    if void.is_empty() || !is_sampled || resumed.kept_seq == 1 || tells_of_rewind(baseline, resumed)
    {
        Ok(Verdict::Pass)
    } else if reacts_to_rewind(baseline, resumed) {
        let doubt = "it acts on a rewind, but sends neither its step nor its kept_seq, so the check \
            cannot tell whether the service drops the void values";
        Ok(Verdict::Unverified(doubt.into()))
    } else if !is_curve {
        let doubt = "it does not tell its service of a rewind, which is right only if its values are \
            messages that may stay";
        Ok(Verdict::Unverified(doubt.into()))
    } else {
        let summary = format!("its service is not told that {} are void", count_of_values(&void));
        fail_with(with_examples(summary, void), SERVICE_FIX)
    }
}

/// Whether a request after the rewind names its place, or takes earlier ones back.
fn tells_of_rewind(baseline: &Baseline, resumed: &Resumed) -> bool {
    let seen = baseline.find(&baseline.points, &resumed.run.output, Sink::Service);
    let at_checkpoint = (0..seen.points.len()).filter(|&i| seen.points[i].step == CHECKPOINT);
    let replayed: BTreeSet<usize> = at_checkpoint.flat_map(|i| seen.documents_of(i)).collect();
    let positions = [resumed.kept_seq, resumed.kept_seq + 1, CHECKPOINT, CHECKPOINT + 1];
    (resumed.earlier_requests..seen.documents.len()).any(|index| {
        let names_position =
            positions.iter().any(|&position| seen.documents[index].has_integer(position));
        undoes_earlier(&seen, index) || names_position && !replayed.contains(&index)
    })
}

/// Whether the requests after the rewind have a word that no other request has, send the run again
/// from its start, or go back to the offset of the first void values.
fn reacts_to_rewind(baseline: &Baseline, resumed: &Resumed) -> bool {
    let output = &resumed.run.output;
    let (before, after) = output.requests.split_at(resumed.earlier_requests);
    let straight = baseline.runs.iter().flat_map(|run| &run.output.requests);
    let known: BTreeSet<&str> = straight.chain(before).flat_map(Document::tokens).collect();
    // A random id may have a part without digits.
    let is_word = |token: &&str| !has_digit(token) && !token.chars().all(|c| c.is_ascii_hexdigit());
    let texts = after.iter().filter(|request| request.binary.is_none());
    let has_new_word = texts.flat_map(Document::tokens).filter(is_word).any(|w| !known.contains(w));

    let all = [&baseline.points[..], &resumed.void].concat();
    let seen = baseline.find(&all, output, Sink::Service);
    let is_after = |request: &usize| *request >= before.len();
    let is_resent =
        |i: usize| all[i].step == KEPT_STEPS[0] && seen.documents_of(i).iter().any(is_after);
    let first_void = (baseline.points.len()..all.len()).flat_map(|i| seen.documents_of(i)).min();
    let pair = first_void.zip(seen.documents_with_points().into_iter().find(is_after));
    has_new_word
        || (0..baseline.points.len()).any(is_resent)
        || pair.is_some_and(|pair| KeyFinder::new(&seen).share_a_key(pair.into()))
}

/// For output that is computed or unreadable: it must be the same whatever the void values were.
fn void_values_leave_no_trace(subject: &Subject) -> Result<()> {
    let baseline = Baseline::of(subject)?;
    let is_unreadable = baseline.expected(Sink::Files).is_unreadable;
    if !is_unreadable && Sink::BOTH.iter().all(|&sink| baseline.expected(sink).computed.is_empty())
    {
        return Ok(());
    }
    let result = |values| -> Result<Vec<Document>> {
        let mut resumed = play(subject, Resume::AfterFailure, values)?;
        let mut documents = std::mem::take(&mut resumed.run.output.files);
        documents.retain(|file| !is_set_aside(baseline, &resumed, file));
        if !baseline.expected(Sink::Service).computed.is_empty() {
            documents.extend(resumed.run.output.requests.split_off(resumed.run.before_finish));
        }
        Ok(documents)
    };
    // The other values go between two equal runs, so that the clock and chance do not count.
    let [one, other, again] =
        [result(Values::Void)?, result(Values::Other)?, result(Values::Void)?];
    let traces =
        precise_numbers(&one).filter(|&n| count_near(&again, n) > 0 && count_near(&other, n) == 0);
    let traces: Vec<String> = traces.map(|number| number.to_string()).collect();
    if !traces.is_empty() {
        let summary = "numbers in its last output depend on values that the rewind made void";
        fail_with(with_examples(summary, traces), SUMMARY_FIX)
    } else if is_unreadable && are_identical(&one, &again) && !are_identical(&one, &other) {
        fail_with("its files depend on values that the rewind made void", FILES_FIX)
    } else {
        Ok(())
    }
}
