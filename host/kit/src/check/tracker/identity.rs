//! The rules about which run at the service gets the records: always the same, and one for each rank.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use roundpen_core::run::Status;
use roundpen_core::tracking::Body;

use super::baseline::Baseline;
use super::delivery::with_server;
use super::history::{CHECKPOINT, History, JournalBuilder, VOID_SEQ, Values, now};
use super::run::TrackerRun;
use crate::check::advice::is_deliberate;
use crate::check::mock::{FIRST_ID, MockServer};
use crate::check::output::{Document, Output, Sink, has_digit, tells_ranks_apart};
use crate::check::run_id::RUN_ID;
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, fail_with};

/// The requests that carry scalars. Files may go to another place.
fn requests_with_scalars<'a>(
    baseline: &Baseline,
    output: &'a Output,
) -> Vec<(usize, &'a Document)> {
    let scalars = Vec::from_iter(baseline.points.iter().filter(|point| point.is_scalar).cloned());
    let indices = baseline.find(&scalars, output, Sink::Service).documents_with_points();
    indices.into_iter().map(|index| (index, &output.requests[index])).collect()
}

/// What says where some requests go: the ids that all of them hold.
#[derive(Default)]
struct Destination {
    /// Those that the server gave out.
    issued: BTreeSet<u64>,
    /// Those that the tracker made up or was given, such as the run's.
    chosen: BTreeSet<String>,
}

impl Destination {
    fn of<'a>(requests: impl Iterator<Item = &'a Document>) -> Self {
        let is_the_time =
            |token: &str| token.parse::<u64>().is_ok_and(|t| t.abs_diff(now()) < 3600);
        let is_id = |token: &&str| {
            token.len() >= 6 && has_digit(token) && !token.contains('.') && !is_the_time(token)
        };
        let of_one = |request: &Document| {
            let numbers = request.numbers.iter().map(|number| number.value as u64);
            let issued = numbers.filter(|id| (FIRST_ID..FIRST_ID + 100_000).contains(id)).collect();
            Self { issued, chosen: request.tokens().filter(is_id).map(String::from).collect() }
        };
        let mut each: Vec<Self> = requests.map(of_one).collect();
        if let [only] = &mut each[..] {
            // With nothing to compare it with, a `seq` or a time would pass for an id.
            only.chosen.retain(|token| token.contains(&RUN_ID[..6]));
        }
        let common = |a: Self, b: Self| Self {
            issued: &a.issued & &b.issued,
            chosen: &a.chosen & &b.chosen,
        };
        each.into_iter().reduce(common).unwrap_or_default()
    }

    fn names_the_run(&self) -> bool {
        self.chosen.iter().any(|token| token.contains(&RUN_ID[..6]))
    }

    /// An id of each, if the two are different places.
    fn differs_from(&self, other: &Self) -> Option<(String, String)> {
        if let Some((id, others)) = self.issued.last().zip(other.issued.last()) {
            return self
                .issued
                .is_disjoint(&other.issued)
                .then(|| (id.to_string(), others.to_string()));
        }
        let only_in = |a: &Self, b: &Self| a.chosen.difference(&b.chosen).next().cloned();
        only_in(self, other).zip(only_in(other, self)).filter(|_| !self.names_the_run())
    }
}

pub fn one_run(subject: &Subject) -> Result<Verdict> {
    with_server(subject, || {
        let restarted = same_run_after(subject, false).context("after a restart")?;
        Ok(restarted.and(same_run_after(subject, true).context("after a resume")?))
    })
}

fn same_run_after(subject: &Subject, is_resume: bool) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let History { kept, later } = &baseline.history;
    let mut run = TrackerRun::new(subject)?;
    run.server.into_iter().for_each(MockServer::vary_ids);
    kept.chunks(History::BATCH).try_for_each(|batch| run.send(batch))?;
    let mut builder = JournalBuilder::new(subject, VOID_SEQ, Values::Void);
    if is_resume {
        builder.add(CHECKPOINT, Body::Finish { status: Status::Interrupted });
        run.send(&builder.take()).and_then(|()| run.close())?;
        builder.add(CHECKPOINT, Body::Rewind { kept_seq: baseline.history.kept_seq() });
    }
    run.kill();
    let restart = run.request_count();
    run.send(&builder.take())?;
    let output = run.play(later.chunks(History::BATCH), None)?.output;

    let with_scalars = requests_with_scalars(baseline, &output);
    let (before, after) =
        with_scalars.split_at(with_scalars.partition_point(|(index, _)| *index < restart));
    let [first, second] = [before, after].map(|part| Destination::of(part.iter().map(|(_, r)| *r)));
    let replaces_it = output.requests[restart..].iter().any(|request| request.method == "DELETE");
    if let Some((old, new)) = first.differs_from(&second).filter(|_| !(is_resume && replaces_it)) {
        bail!("its values go to the remote run {new}, but before they went to {old}");
    }

    let (Some((first_values, _)), Some((next_values, _))) = (before.first(), after.first()) else {
        return Ok(baseline.blind_spots(subject));
    };
    // Without a script, the server answers a request that names the run with the same id each time.
    if first.issued.contains(&FIRST_ID) && !first.names_the_run() {
        let [opening, reopening] = [0..*first_values, restart..*next_values];
        return opens_once(subject, &output.requests[opening], &output.requests[reopening]);
    }
    Ok(Verdict::Pass)
}

/// Judges a tracker that asks the service for the run's id again at each start.
fn opens_once(subject: &Subject, opening: &[Document], reopening: &[Document]) -> Result<Verdict> {
    const LOOKUPS: [&str; 8] =
        ["search", "find", "query", "lookup", "get", "upsert", "ensure", "graphql"];
    let opens = |request: &&Document| {
        request.method == "POST" && request.text.contains(RUN_ID) && !request.has_integer(FIRST_ID)
    };
    let is_repeated = |request: &&Document| {
        reopening.iter().filter(opens).any(|r| r.endpoint() == request.endpoint())
    };
    let Some(request) = opening.iter().rfind(opens).filter(is_repeated) else {
        return Ok(Verdict::Pass);
    };
    let what = format!("each start sends {} with the run's id", request.label());
    if subject.description.service_traits.deduplicate {
        Ok(Verdict::Note(format!("{what}, and it says that its service keeps one copy")))
    } else if LOOKUPS.iter().any(|word| request.path.to_lowercase().contains(word)) {
        Ok(Verdict::Unverified(format!("{what}, which is right only if that finds the run")))
    } else {
        fail_with(
            format!("{what}, which may make a new run each time"),
            "Keep the id that the service gave in the saved state. If the service answers with the \
             run that it has already, script that in example_routes, with save and if_saved",
        )
    }
}

pub fn ranks(subject: &Subject) -> Result<Verdict> {
    let baseline = Baseline::of(subject)?;
    let play = |rank| -> Result<Output> {
        let run = TrackerRun::on_rank(subject, rank)?.play(baseline.history.batches(), None);
        Ok(run.with_context(|| format!("on rank {rank}"))?.output)
    };
    let begin_run = || subject.server.iter().for_each(|s| (s.begin_run(), s.vary_ids()).1);
    begin_run();
    let alone = match play(1) {
        Err(error) if is_deliberate(&error) && error.root_cause().to_string().contains("rank") => {
            return Ok(Verdict::Note(format!("it refuses all_ranks: {}", error.root_cause())));
        }
        output => output?,
    };
    // Each rank has a folder of its own, so only requests can mix.
    if subject.server.is_none() || requests_with_scalars(baseline, &alone).is_empty() {
        let is_unseen = subject.has_real_service || baseline.expected(Sink::Service).is_unreadable;
        return Ok(if is_unseen { baseline.blind_spots(subject) } else { Verdict::Pass });
    }
    begin_run();
    let outputs = [alone, play(0)?, play(1)?];
    let values =
        |output| requests_with_scalars(baseline, output).into_iter().map(|(_, request)| request);
    let [_, main, other] = outputs.each_ref().map(|output| Destination::of(values(output)));
    let opens_its_own =
        !main.issued.is_empty() && tells_ranks_apart(outputs.each_ref().map(|o| o.requests.iter()));
    let has_its_own = !other.issued.is_subset(&main.issued) || main.differs_from(&other).is_some();
    if opens_its_own || has_its_own || tells_ranks_apart(outputs.each_ref().map(values)) {
        return Ok(Verdict::Pass);
    }
    let example = values(&outputs[0]).next().map(Document::label).unwrap_or_default();
    let what = format!(
        "with all_ranks, nothing tells the requests of rank 1 from those of rank 0: {example}"
    );
    if baseline.whole_curve(Sink::Service).is_none() {
        return Ok(Verdict::Unverified(format!("{what}; that is right only if they are messages")));
    }
    fail_with(
        what,
        "Give each rank a run of its own at the service, under output.run_key, or send run.rank with the values",
    )
}
