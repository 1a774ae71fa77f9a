//! The rules for trackers.
//!
//! A tracker's format is unknown, so every value of a made-up run is unique, and is looked for in
//! its files and requests. Straight runs, which have no failure or resume, show which values it
//! keeps: the [`Baseline`]. A run with injected failures must end with the same values, none
//! doubled.

mod baseline;
mod compare;
mod delivery;
mod history;
mod identity;
mod inputs;
mod late_metrics;
mod numbers;
mod repeats;
mod rewind;
mod run;
mod sightings;
mod straight;

use anyhow::Result;
use roundpen_core::run::Status;

use self::baseline::Baseline;
use super::rule::Rule;
use super::subject::Subject;
use super::{samples, shared};

const RETRY_FIX: &str =
    "Answer \"retry later\" to 429, 5xx and an unreachable server; the records come again";

pub(super) const RULES: &[Rule] = &[
    Rule {
        name: shared::CALL_ORDER,
        demand: "It takes its calls in every order that the contract allows",
        fix: "Mend the error shown. Let save and close work at any time after start, and write take any \
            number of records; if it needs other answers from the mock server, give example_routes",
        run: inputs::call_order,
    },
    Rule {
        name: "empty-run",
        demand: "It takes a run that ends before any step",
        fix: "Do not count on scalars or config before finish",
        run: |subject| inputs::empty_run(subject, Status::Finished),
    },
    Rule {
        name: "record-kinds",
        demand: "It takes every kind of record",
        fix: "Drop a kind that it has no use for, instead of failing",
        run: inputs::record_kinds,
    },
    Rule {
        name: "records",
        demand: "Each value that it takes arrives once and with its step, whatever the batches",
        fix: "Let write take any number of records, of any steps",
        run: straight::records,
    },
    Rule {
        name: "values",
        demand: "Small, large, negative and zero values arrive as they are",
        fix: "Expect any number: do not divide by a value or take its logarithm unchecked",
        run: numbers::values,
    },
    Rule {
        name: "late-metrics",
        demand: "It keeps metrics that come late, or in a second record of a step",
        fix: "Expect any names in any record: do not count on those of the first",
        run: late_metrics::late_metrics,
    },
    Rule {
        name: "non-finite",
        demand: "It keeps NaN and infinities, and takes extreme numbers",
        fix: "JSON has no NaN or infinity: write them as strings, in its output and in its state",
        run: numbers::non_finite,
    },
    Rule {
        name: "unicode",
        demand: "It takes names and texts in any script, with quotes, slashes and dots",
        fix: "Treat names as text: escape them, and never use one as a path unchanged",
        run: |subject| inputs::names(subject, &samples::unicode_names()),
    },
    Rule {
        name: "long-names",
        demand: "It takes names of 4,096 bytes",
        fix: "Shorten a name where its target has a limit, at the boundary of a character",
        run: |subject| inputs::names(subject, &samples::long_names()),
    },
    Rule {
        name: "many-keys",
        demand: "It takes 10,000 keys in one record",
        fix: "Look keys up in a map, and split what its service limits",
        run: inputs::many_keys,
    },
    Rule {
        name: "state",
        demand: "After a crash nothing is lost, and nothing is there twice",
        fix: "Set up in configure or start all that is not in its state, and expect files that are \
            ahead of that state",
        run: delivery::state,
    },
    Rule {
        name: "rewind",
        demand: "On resume it keeps the earlier records, drops the void ones and takes the new ones",
        fix: "A rewind may come to a new instance, more than once, and with any kept_seq; steps then \
            come again",
        run: rewind::rewind,
    },
    Rule {
        name: "failed-run",
        demand: "It keeps the records of a run that failed, stopped or was interrupted",
        fix: "Treat every status of the finish record as an end, even before the first step",
        run: delivery::failed_run,
    },
    Rule {
        name: "server-down",
        demand: "While its server is busy it asks to retry, and afterwards all is there once",
        fix: RETRY_FIX,
        run: delivery::server_down,
    },
    Rule {
        name: "unreachable",
        demand: "The same holds while its server refuses connections",
        fix: RETRY_FIX,
        run: delivery::unreachable,
    },
    Rule {
        name: "lost-answer",
        demand: "When it sends again after a lost answer, the service can tell the copy",
        fix: RETRY_FIX,
        run: delivery::lost_answer,
    },
    Rule {
        name: "one-run",
        demand: "After a restart or a resume it goes on with the same run at its service",
        fix: "Name the remote run by output.run_key, or keep the id that the service gave in the saved \
            state, through a finish record too",
        run: identity::one_run,
    },
    Rule {
        name: "ranks",
        demand: "With all_ranks, the values of different ranks stay apart",
        fix: "Work on any rank, or refuse the others in start with an error that says so",
        run: identity::ranks,
    },
    Rule {
        name: "limits",
        demand: shared::LIMITS_DEMAND,
        fix: shared::LIMITS_FIX,
        run: inputs::limits,
    },
    Rule {
        name: "grants",
        demand: shared::GRANTS_DEMAND,
        fix: shared::GRANTS_FIX,
        run: inputs::grants,
    },
];

pub(super) fn ordinary_run(subject: &Subject) -> Result<()> {
    Baseline::of(subject).map(drop)
}
