//! The rules that inject failures into the delivery of records: crashes, and a server that fails.

use anyhow::{Context, Result};
use roundpen_core::run::Status;
use roundpen_core::tracking::Body;

use super::baseline::{Baseline, straight};
use super::compare::{Cause, Comparison};
use super::run::{RunOutcome, TrackerRun, Trouble};
use crate::check::mock::{Failure, MockServer};
use crate::check::output::{Document, Sink, are_identical};
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, fail_with};

const CRASH: Cause = Cause {
    lost_fix: "Write out or save all that it holds by the end of each batch, and do not empty its \
        files in start, which comes after a crash too",
    repeated_fix: "Records after the saved state come again. Write them with output.append, or keep \
        each file's length in the state and cut it back in start",
    forces_resending: true,
};
const SERVER_FAILURE: Cause = Cause {
    lost_fix: "Do not hide a failed request: answer \"retry later\", as require_success and the \
        SDK's requests do, and count a record as sent only once the server has it",
    repeated_fix: "After \"retry later\" the whole batch comes again. Write it with output.append, or \
        only once the request has succeeded",
    forces_resending: false,
};
/// The server carried out a part of what the tracker has to send again.
const PARTIAL_DELIVERY: Cause = Cause { forces_resending: true, ..SERVER_FAILURE };
const GROWN_BATCH: Cause = Cause {
    lost_fix: "A batch may have grown when it comes again, and the service drops a request whose key \
        it has seen. Give each record its own idempotency key, made from its seq",
    ..PARTIAL_DELIVERY
};

fn troubled(subject: &Subject, trouble: Trouble) -> Result<RunOutcome> {
    let batches = Baseline::of(subject)?.history.batches();
    TrackerRun::new(subject)?.play(batches, Some(trouble))
}

/// Plays the history with `trouble` at each batch, and compares the output with a straight run's.
fn survives(subject: &Subject, trouble: Trouble, cause: Cause, when: &str) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let run = troubled(subject, trouble);
    let verdict = run.and_then(|run| Comparison { subject, baseline, run: &run, cause }.all_once());
    Ok(baseline.blind_spots(subject).and(verdict.context(when.to_owned())?))
}

pub fn state(subject: &Subject) -> Result<Verdict> {
    let restarts = survives(subject, Trouble::Restart, CRASH, "restarted before each batch")?;
    let crashes = survives(subject, Trouble::Crash, CRASH, "after a crash in each batch")?;
    unreadable_files_survive(subject)?;
    Ok(restarts.and(crashes))
}

/// Compares the sizes of files that the check cannot read, provided that they are deterministic.
fn unreadable_files_survive(subject: &Subject) -> Result<()> {
    let baseline = Baseline::of(subject)?;
    if !baseline.expected(Sink::Files).is_unreadable {
        return Ok(());
    }
    let files = |trouble| troubled(subject, trouble).map(|run| run.output.files);
    let size = |files: &[Document]| files.iter().map(Document::size).sum::<usize>();
    let [restarted, crashed] = [files(Trouble::Restart)?, files(Trouble::Crash)?];
    let (usual, again) = (&baseline.usual().output.files, files(Trouble::Restart)?);
    let sizes =
        |actual, other| format!("its files have {actual} bytes, where {other} were expected");
    if !are_identical(&restarted, &again) {
        Ok(())
    } else if size(&restarted) < size(usual) / 2 {
        fail_with(
            format!("after restarts {}", sizes(size(&restarted), size(usual))),
            CRASH.lost_fix,
        )
    } else if size(&crashed) > size(&restarted) * 5 / 4 {
        fail_with(
            format!("after crashes {}", sizes(size(&crashed), size(&restarted))),
            CRASH.repeated_fix,
        )
    } else {
        Ok(())
    }
}

/// Runs `check` if the tracker talks to the mock server.
pub fn with_server(subject: &Subject, check: impl FnOnce() -> Result<Verdict>) -> Result<Verdict> {
    if subject.server.is_none() {
        Ok(subject.without_server())
    } else if Baseline::of(subject)?.runs.iter().all(|run| run.output.requests.is_empty()) {
        Ok(Verdict::no_requests())
    } else {
        check()
    }
}

pub fn server_down(subject: &Subject) -> Result<Verdict> {
    with_server(subject, || {
        let mut verdict = Verdict::Pass;
        // The long outage finds a tracker that gives up after a few tries.
        for (status, tries, times) in [(503, 1, "once"), (429, 2, "twice"), (502, 12, "12 times")] {
            let trouble = Trouble::Outage(Failure::Status(status), tries);
            let when = format!("with the server answering {status} to each batch {times}");
            verdict = verdict.and(survives(subject, trouble, SERVER_FAILURE, &when)?);
        }
        let (trouble, when) = (
            Trouble::Interruptions(Failure::Status(503)),
            "with a 503 in the middle of each batch",
        );
        Ok(verdict.and(survives(subject, trouble, PARTIAL_DELIVERY, when)?))
    })
}

pub fn unreachable(subject: &Subject) -> Result<Verdict> {
    with_server(subject, || {
        let when = "with connections refused at each batch";
        // A tracker cannot tell this from a lost answer, but here nothing has arrived.
        survives(subject, Trouble::Outage(Failure::Refuse, 2), SERVER_FAILURE, when)
    })
}

pub fn lost_answer(subject: &Subject) -> Result<Verdict> {
    with_server(subject, || {
        let when = "with answers lost after the server has acted";
        let verdict =
            survives(subject, Trouble::Interruptions(Failure::LoseAnswer), PARTIAL_DELIVERY, when)?;
        if !subject.server.as_ref().is_some_and(MockServer::has_seen_idempotency_key) {
            return Ok(verdict);
        }
        // Those tries repeat one batch until it is answered, so a key for the whole batch passes
        // them. After a single failed try, the batch comes again with more records.
        let trouble = Trouble::Outage(Failure::LoseAnswer, 1);
        let when = "with an answer lost, and more records in the batch when it comes again";
        Ok(verdict.and(survives(subject, trouble, GROWN_BATCH, when)?))
    })
}

pub fn failed_run(subject: &Subject) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let lost_fix = "Treat every status of the finish record as an end, and write out what it holds";
    for status in [Status::Failed, Status::Stopped, Status::Interrupted] {
        let mut history = baseline.history.clone();
        history.later.last_mut().into_iter().for_each(|last| last.body = Body::Finish { status });
        let end = || {
            super::inputs::empty_run(subject, status)?;
            let (run, cause) = (straight(subject, &history)?, Cause { lost_fix, ..CRASH });
            // A tracker may send a summary or a message only for runs that finish, so only curves
            // count.
            Comparison { subject, baseline, run: &run, cause }
                .nothing_lost(|sink, point| baseline.keeps_some(sink, &point.series))
        };
        end().with_context(|| format!("with the status {status}"))?;
    }
    Ok(baseline.blind_spots(subject))
}
