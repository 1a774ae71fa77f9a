//! The rules about what a hook does outside the run: its files and its requests.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::run::{EPOCHS, HookRun, whole_run};
use crate::check::mock::Failure;
use crate::check::output::{Document, Output, are_identical, tells_ranks_apart};
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, fail_with, with_examples};

const VOID_FIX: &str = "Keep each file's length in the saved state, and cut the file back to it \
    before adding to it; output.append_at does that";
const LOST_FIX: &str = "Do not empty its files in start or at fit-start, which come on resume too; \
    cut them back to a length in the saved state, as output.append_at does";

/// The epochs before the checkpoint.
const KEPT_EPOCHS: u64 = 6;

/// The files of a run that goes on for `lost_epochs` after a checkpoint, and is resumed from it.
fn files_after_resume(subject: &Subject, lost_epochs: u64) -> Result<Vec<Document>> {
    let mut run = HookRun::started(subject)?;
    run.sanity()?;
    run.epochs(KEPT_EPOCHS)?;
    let checkpoint = run.save()?;
    run.epochs(lost_epochs)?;
    run.resume_from(checkpoint)?;
    run.epochs(EPOCHS - KEPT_EPOCHS).and_then(|()| run.end()).context("after a resume")?;
    Ok(run.output()?.files)
}

pub fn rewind(subject: &Subject) -> Result<Verdict> {
    let straight = whole_run(subject, 0, true)?.output()?.files;
    if straight.is_empty() {
        return Ok(Verdict::Pass);
    }
    // A hook may write a line at each start, so the rewound run is compared with another resumed
    // one.
    let clean = files_after_resume(subject, 0)?;
    let rewound = files_after_resume(subject, EPOCHS - KEPT_EPOCHS - 2)?;
    let clean_again = files_after_resume(subject, 0)?;

    if amount(&clean) < amount(&straight) * 9 / 10 {
        let summary = "after a resume its files lack lines that a straight run has";
        return fail_with(with_examples(summary, surplus(&straight, &clean)), LOST_FIX);
    }
    // Where lines hold the time or the like, they can only be counted.
    let is_repeatable = are_identical(&clean, &clean_again);
    let is_steady = amount(&clean) == amount(&clean_again);
    if is_steady && amount(&rewound) > amount(&clean) {
        let summary = "its files keep lines from after the checkpoint that the run resumed from";
        return fail_with(with_examples(summary, surplus(&rewound, &clean)), VOID_FIX);
    } else if is_steady && amount(&rewound) < amount(&clean) {
        let summary = "its files lack lines if the run went on after the checkpoint";
        return fail_with(with_examples(summary, surplus(&clean, &rewound)), LOST_FIX);
    }
    Ok(if !is_steady || is_repeatable && !are_identical(&clean, &rewound) {
        let doubt = "its files differ from run to run in a way that the check cannot judge";
        Verdict::Unverified(doubt.into())
    } else {
        Verdict::Pass
    })
}

/// How much the files hold: words and numbers, or bytes of a binary format.
fn amount(files: &[Document]) -> usize {
    let amount = |file: &Document| file.binary.as_ref().map_or(file.tokens().count(), Vec::len);
    files.iter().map(amount).sum()
}

/// The lines that `files` have more often than `others`.
fn surplus(files: &[Document], others: &[Document]) -> Vec<String> {
    let lines = |files: &[Document]| -> Vec<String> {
        let of_file = |file: &Document| match &file.binary {
            Some(bytes) => vec![format!("{}: {} bytes", file.path, bytes.len())],
            None => file.content().lines().map(|l| format!("{}: {l:.100}", file.path)).collect(),
        };
        files.iter().flat_map(of_file).collect()
    };
    let mut unmatched = BTreeMap::<String, i64>::new();
    lines(others).into_iter().for_each(|line| *unmatched.entry(line).or_default() += 1);
    let is_surplus = |line: &String| {
        let count = unmatched.entry(line.clone()).or_default();
        *count -= 1;
        *count < 0
    };
    lines(files).into_iter().filter(is_surplus).collect()
}

/// Plays a run that finishes and one that diverges and fails, since a hook may send requests in
/// only one of them. Returns how many requests the server failed.
fn both_endings(subject: &Subject, failure: Failure) -> Result<usize> {
    let mut failed_requests = 0;
    for diverges in [false, true] {
        let mut run = HookRun::new(subject, 0, true)?;
        subject.server.iter().for_each(|server| server.fail(failure, 0));
        run.start()?;
        if diverges {
            run.epochs(2)?;
            run.resume()?;
            run.forced_value = Some(f64::NAN);
            run.epochs(1)?;
            run.fail()?;
        } else {
            run.play(EPOCHS)?;
        }
        failed_requests += subject.server.as_ref().map_or(0, |server| server.failed_requests());
    }
    Ok(failed_requests)
}

pub fn server_down(subject: &Subject) -> Result<Verdict> {
    if subject.server.is_none() {
        return Ok(subject.without_server());
    }
    let refused = both_endings(subject, Failure::Refuse);
    let refused = refused.context("while its server refuses connections")?;
    both_endings(subject, Failure::Status(503)).context("while its server answers 503")?;
    Ok(if refused == 0 { Verdict::no_requests() } else { Verdict::Pass })
}

pub fn ranks(subject: &Subject) -> Result<Verdict> {
    if subject.server.is_none() {
        return Ok(subject.without_server());
    }
    let output = |rank| whole_run(subject, rank, rank == 0)?.output();
    let outputs = [output(1)?, output(0)?, output(1)?];
    // Only `POST` and `PATCH` count: any rank may send a `GET`, and a second `PUT` changes nothing.
    fn messages(output: &Output) -> impl Iterator<Item = &Document> {
        output.requests.iter().filter(|request| matches!(&*request.method, "POST" | "PATCH"))
    }
    let shown = |message: &Document| format!("{} {:.100}", message.label(), message.content());
    let repeated: Vec<String> = messages(&outputs[0]).map(shown).collect();
    if !repeated.is_empty() && !tells_ranks_apart(outputs.each_ref().map(messages)) {
        bail!(with_examples("rank 1 sends what rank 0 sends", repeated));
    }
    let is_silent = outputs.iter().all(|output| output.requests.is_empty());
    Ok(if is_silent { Verdict::no_requests() } else { Verdict::Pass })
}
