//! The rules for hooks.

mod effects;
mod model;
mod run;

use anyhow::{Context, Result, bail};
use roundpen_core::plugin::Requests;

use self::run::{BATCHES, EPOCHS, HookRun, Reaction, whole_run};
use super::rule::Rule;
use super::samples::{self, LONG_RUN, NON_FINITE, metrics_named};
use super::shared;
use super::subject::Subject;
use super::verdict::{Verdict, fail_with};

pub(super) const RULES: &[Rule] = &[
    Rule {
        name: shared::CALL_ORDER,
        demand: "It takes the events of a whole run, and a save between any two epochs",
        fix: "Mend the error shown. Let save work at any time, and expect no metric before its first value or in the sanity pass",
        run: |subject| {
            let mut run = HookRun::started(subject)?;
            run.save()?;
            run.play(EPOCHS).map(|()| Verdict::Pass)
        },
    },
    Rule {
        name: "empty-run",
        demand: "It takes a run that ends before any step",
        fix: "Do not count on a batch or a metric before fit-end",
        run: |subject| HookRun::started(subject)?.end().map(|()| Verdict::Pass),
    },
    Rule {
        name: "declared-requests",
        demand: "It makes only the requests that its subscriptions declare",
        fix: "Mend the error shown. Hooks run on every rank, and not every rank has trackers",
        run: declared_requests,
    },
    Rule {
        name: "non-finite",
        demand: "It takes NaN and infinite metrics and tensors",
        fix: "Leave out values that are not finite before it sorts, bins or saves them",
        run: non_finite,
    },
    Rule {
        name: "unicode",
        demand: "It takes metrics with names in any script",
        fix: "Treat names as text, and never use one as a path unchanged",
        run: |subject| with_metrics(subject, &samples::unicode_names()),
    },
    Rule {
        name: "long-names",
        demand: "It takes metrics with names of 4,096 bytes",
        fix: "Shorten a name before it adds to it, at the boundary of a character",
        run: |subject| with_metrics(subject, &samples::long_names()),
    },
    Rule {
        name: "many-keys",
        demand: "It takes a run with 10,000 metrics",
        fix: "Ask for the metrics that it needs by name",
        run: |subject| with_metrics(subject, &samples::many_names()),
    },
    Rule {
        name: "state",
        demand: "Resumed from any checkpoint, it does what it does in a straight run",
        fix: "Put all that it remembers between events into its saved state",
        run: state,
    },
    Rule {
        name: "rewind",
        demand: "After a resume its files hold what came before the checkpoint, and no line twice",
        fix: "Mend the error shown. Its files may be ahead of the state that it is restored to",
        run: effects::rewind,
    },
    Rule {
        name: "server-down",
        demand: "It lets the run go on while its server is down or busy",
        fix: "Catch the error of each request, log a warning and go on: an error from a hook ends the run",
        run: effects::server_down,
    },
    Rule {
        name: "ranks",
        demand: "It sends a message once, and not once from each rank",
        fix: "Send only where run.rank is 0, or say in each message which rank it is from",
        run: effects::ranks,
    },
    Rule {
        name: "no-op-handle",
        demand: "It behaves the same where the tracker handle does nothing",
        fix: "Use is-active only to skip preparing records, never for requests, reports or state",
        run: no_op_handle,
    },
    Rule {
        name: "failed-run",
        demand: "It takes the failure event at any point",
        fix: "At failure, count on no earlier event and no metric",
        run: failed_run,
    },
    Rule { name: "limits", demand: shared::LIMITS_DEMAND, fix: shared::LIMITS_FIX, run: limits },
    Rule {
        name: "grants",
        demand: shared::GRANTS_DEMAND,
        fix: shared::GRANTS_FIX,
        run: |subject| {
            let mut run = HookRun::new(subject, 0, true)?;
            let result = run.start().and_then(|()| run.play(EPOCHS));
            shared::check_grants(&run.plugin, result)
        },
    },
];

pub(super) fn ordinary_run(subject: &Subject) -> Result<()> {
    whole_run(subject, 0, true).map(drop)
}

/// The requests in a reaction. Reporting metrics and listing checkpoints to keep are requests too.
fn requests_of(reaction: &Reaction) -> Requests {
    let when = |holds: bool, request| if holds { request } else { Requests::empty() };
    reaction.response.requests
        | when(!reaction.response.metrics.is_empty(), Requests::REPORT)
        | when(reaction.response.keep.is_some(), Requests::KEEP)
}

fn all_declared(run: &HookRun) -> Result<Verdict> {
    for reaction in &run.reactions {
        let declared = run.declared_requests(reaction.event).unwrap_or_else(Requests::empty);
        if let Some(request) = requests_of(reaction).difference(declared).names().first() {
            let (event, step) = (reaction.event.name(), reaction.step);
            return fail_with(
                format!("at {event}, step {step}, it makes the undeclared request \"{request}\""),
                "Add the request to that event's subscription, so that ranks vote there",
            );
        }
    }
    Ok(Verdict::Pass)
}

fn declared_requests(subject: &Subject) -> Result<Verdict> {
    all_declared(&whole_run(subject, 1, false)?).context("on rank 1")?;
    all_declared(&whole_run(subject, 0, true)?)
}

fn non_finite(subject: &Subject) -> Result<Verdict> {
    // From the first step, and after some finite ones.
    let play = |value, finite_epochs| {
        let mut run = HookRun::started(subject)?;
        run.epochs(finite_epochs)?;
        run.forced_value = Some(value);
        run.epochs(2)?;
        run.resume()?;
        run.epoch(BATCHES)?;
        run.end()?;
        all_declared(&run)
    };
    for value in NON_FINITE {
        play(value, 0).and_then(|_| play(value, 2)).with_context(|| format!("with {value}"))?;
    }
    Ok(Verdict::Pass)
}

fn with_metrics(subject: &Subject, names: &[String]) -> Result<Verdict> {
    let mut run = HookRun::started(subject)?;
    run.metrics.extend(metrics_named(names, 0.5));
    run.play(1).map(|()| Verdict::Pass)
}

/// Describes one part of a reaction, both for comparing runs and for the error message.
type Aspect = fn(&Reaction) -> String;

const DECISIONS: [Aspect; 5] = [
    |reaction| format!("freezes {:?}", reaction.response.frozen),
    |reaction| format!("adds {:?} to its sums", reaction.response.addends),
    |reaction| format!("asks for {:?}", requests_of(reaction).names()),
    |reaction| format!("keeps {:?}", reaction.response.keep.as_deref().unwrap_or_default()),
    |reaction| format!("reports {:?}", reaction.response.metrics.means().collect::<Vec<_>>()),
];
const RECORDS: Aspect = |reaction| format!("logs {}", serde_json::json!(reaction.records));

/// Compares a run with a straight one, except in aspects where two straight runs differ too, as
/// they do if a hook reports the time.
fn same_as_straight(
    subject: &Subject,
    other: &HookRun,
    aspects: &[Aspect],
    how: &str,
) -> Result<Verdict> {
    let (straight, again) = (whole_run(subject, 0, true)?, whole_run(subject, 0, true)?);
    let mut verdict = Verdict::Pass;
    for aspect in aspects {
        let first_difference = |run: &HookRun| {
            let mut pairs = straight.reactions.iter().zip(&run.reactions);
            pairs.position(|(left, right)| aspect(left) != aspect(right))
        };
        if first_difference(&again).is_some() {
            let doubt = "two straight runs differ too, so not all was compared";
            verdict = Verdict::Unverified(doubt.into());
        } else if let Some(index) = first_difference(other) {
            let reaction = &straight.reactions[index];
            let (expected, found) = (aspect(reaction), aspect(&other.reactions[index]));
            let (event, step) = (reaction.event.name(), reaction.step);
            bail!("at {event}, step {step}, it {expected:.200}, but {how} it {found:.200}");
        }
    }
    Ok(verdict)
}

fn state(subject: &Subject) -> Result<Verdict> {
    let mut run = HookRun::started(subject)?;
    run.sanity()?;
    for epoch in 0..EPOCHS {
        run.begin_epoch()?;
        for batch in 0..BATCHES {
            run.batch(batch)?;
            // A checkpoint may fall inside an epoch, and no `epoch-start` follows its resume.
            if (epoch % 4, batch) == (1, 0) {
                run.resume()?;
            }
        }
        run.end_epoch()?;
        run.resume()?;
    }
    run.end()?;
    same_as_straight(subject, &run, &[&DECISIONS[..], &[RECORDS]].concat(), "after a resume")
}

fn no_op_handle(subject: &Subject) -> Result<Verdict> {
    whole_run(subject, 1, false).context("on rank 1")?;
    let run = whole_run(subject, 0, false).context("with a no-op handle")?;
    same_as_straight(subject, &run, &DECISIONS, "with a no-op handle")
}

fn failed_run(subject: &Subject) -> Result<Verdict> {
    for batches in [0, 2] {
        let mut run = HookRun::started(subject)?;
        if batches > 0 {
            run.begin_epoch()?;
        }
        (0..batches).try_for_each(|batch| run.batch(batch))?;
        run.fail()?;
    }
    Ok(Verdict::Pass)
}

fn limits(subject: &Subject) -> Result<Verdict> {
    const LONG_EPOCH: u64 = 300;
    let mut run = HookRun::started(subject)?;
    for _ in 0..LONG_RUN / LONG_EPOCH {
        run.epoch(LONG_EPOCH)?;
        run.reactions.clear();
    }
    run.end()?;
    shared::check_usage(&run.plugin, LONG_RUN)
}
