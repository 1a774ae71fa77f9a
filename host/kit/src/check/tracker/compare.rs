//! Compares the output of a troubled run with that of straight ones.

use anyhow::Result;

use super::baseline::{Baseline, count_near};
use super::history::Point;
use super::repeats;
use super::run::RunOutcome;
use super::sightings::Sightings;
use crate::check::output::{Document, Sink};
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, count_of_values, fail_with, with_examples};

pub const STEP_FIX: &str = "Store each value with the step of its own record, at.step. Steps need \
    not be consecutive, a step may have several records, and a batch may hold many steps";

/// For one kind of injected failure: the advice to give, and whether sending again is excused.
#[derive(Clone, Copy)]
pub struct Cause {
    /// How to mend lost values, and repeated ones.
    pub lost_fix: &'static str,
    pub repeated_fix: &'static str,
    /// Whether the tracker can have sent something without being able to know that it arrived.
    pub forces_resending: bool,
}

pub struct Comparison<'a> {
    pub subject: &'a Subject,
    pub baseline: &'a Baseline,
    pub run: &'a RunOutcome,
    pub cause: Cause,
}

impl Comparison<'_> {
    /// Fails if anything that straight runs show is lost, or is repeated in a way that does harm.
    pub fn all_once(&self) -> Result<Verdict> {
        self.nothing_lost(|_, _| true)?;
        let verdict = self.nothing_repeated()?;
        self.same_computations()?;
        self.end_arrives()?;
        Ok(verdict)
    }

    fn sightings(&self, sink: Sink) -> Sightings<'_> {
        self.baseline.find(&self.baseline.points, &self.run.output, sink)
    }

    /// Fails if a point that straight runs show is missing or at another step. Only points for
    /// which `counts` is true are checked.
    pub fn nothing_lost(&self, counts: impl Fn(Sink, &Point) -> bool) -> Result<()> {
        let Baseline { points, .. } = self.baseline;
        for sink in Sink::BOTH {
            let (seen, least) = (self.sightings(sink), &self.baseline.expected(sink).least);
            // How often a value is sent may depend on the number of batches, so once is enough
            // there.
            let needed = |i: usize| if sink == Sink::Files { least[i] } else { least[i].min(1) };
            let lost = (0..points.len()).filter(|&i| seen.count(i) < needed(i));
            let lost = lost.filter(|&i| counts(sink, &points[i]));
            let lost = lost.filter(|&i| !self.samples_elsewhere(&seen, sink, &points[i].series));
            let lost: Vec<String> = lost.map(|index| points[index].to_string()).collect();
            if !lost.is_empty() {
                let summary = format!(
                    "{} lack {} that a straight run has",
                    sink.name(),
                    count_of_values(&lost)
                );
                return fail_with(with_examples(summary, lost), self.cause.lost_fix);
            }

            let usual = self.baseline.find(points, &self.baseline.usual().output, sink);
            let moved = seen.without_their_step().into_iter().filter(|&i| counts(sink, &points[i]));
            let moved = moved.filter(|&i| self.baseline.keeps_all(sink, &points[i].series));
            let moved: Vec<String> = moved.map(|index| seen.describe(index)).collect();
            if moved.len() > usual.without_their_step().len() + 3 {
                let summary =
                    format!("{} have {} at another step", sink.name(), count_of_values(&moved));
                return fail_with(with_examples(summary, moved), STEP_FIX);
            }
        }
        Ok(())
    }

    /// Whether a sampler has taken other points of `series` in place of the usual ones, as one does
    /// that begins to count anew after a restart.
    fn samples_elsewhere(&self, seen: &Sightings, sink: Sink, series: &str) -> bool {
        let expected = self.baseline.expected(sink);
        let indices = || (0..seen.points.len()).filter(|&i| seen.points[i].series == series);
        let missing = indices().filter(|&i| expected.least[i] > 0 && !seen.shows(i)).count();
        let instead = indices().filter(|&i| expected.most[i] == 0 && seen.shows(i)).count();
        let is_sparse = self.baseline.taken(sink, series).len() < 5;
        let is_sampled = expected.chooses_by_position && !self.baseline.keeps_all(sink, series);
        // A sampler of records may take all of a short series, or none, by chance.
        expected.is_sampled_differently(seen) && is_sparse
            || is_sampled && instead > 0 && missing <= instead + 1
    }

    pub fn nothing_repeated(&self) -> Result<Verdict> {
        let (seen, most) = (self.sightings(Sink::Files), &self.baseline.expected(Sink::Files).most);
        let repeated = (0..most.len()).filter(|&index| seen.count(index) > most[index].max(1));
        let repeated: Vec<String> = repeated.map(|index| seen.describe(index)).collect();
        let in_files = if repeated.is_empty() {
            Verdict::Pass
        } else if self.subject.description.service_traits.deduplicate {
            Verdict::Note(repeats::DEDUPLICATED_NOTE.into())
        } else {
            let summary = format!(
                "its files hold {} more often than after a straight run",
                count_of_values(&repeated)
            );
            return fail_with(with_examples(summary, repeated), self.cause.repeated_fix);
        };
        let (sent, is_forced) = (self.sightings(Sink::Service), self.cause.forces_resending);
        Ok(in_files.and(repeats::in_requests(self.subject, self.baseline, &sent, is_forced)?))
    }

    /// Fails if a number that it computes from the values, such as a mean, is not as usual.
    pub fn same_computations(&self) -> Result<()> {
        for sink in Sink::BOTH {
            let (documents, expected) = (self.run.output.of(sink), self.baseline.expected(sink));
            let is_sampled_differently = expected.is_sampled_differently(&self.sightings(sink));
            let may_repeat =
                sink == Sink::Service || self.subject.description.service_traits.deduplicate;
            let difference = |&(value, most): &(f64, usize)| match count_near(documents, value) {
                0 if !is_sampled_differently => Some(format!("{value} is missing")),
                count if count > most && !may_repeat => {
                    Some(format!("{value} is there {count} times"))
                }
                _ => None,
            };
            let differences: Vec<String> =
                expected.computed.iter().filter_map(difference).collect();
            if !differences.is_empty() {
                return fail_with(
                    with_examples(
                        format!("what it computes for {} differs from a straight run", sink.name()),
                        differences,
                    ),
                    "Keep its sums in the saved state, and count a record once: after \"retry \
                     later\" the same instance gets it again, so skip each seq that it has counted",
                );
            }
        }
        Ok(())
    }

    /// Fails if the run's end is told less or more often than in a straight run. For a tracker that
    /// only notifies, this is all that can be lost.
    fn end_arrives(&self) -> Result<()> {
        let Cause { lost_fix, repeated_fix, forces_resending } = self.cause;
        let mentions = |documents: &[Document]| {
            let words = documents.iter().flat_map(Document::tokens);
            words.filter(|word| word.eq_ignore_ascii_case("finished")).count()
        };
        for sink in Sink::BOTH {
            let usual = self.baseline.runs.each_ref().map(|run| mentions(run.output.of(sink)));
            let count = mentions(self.run.output.of(sink));
            let may_repeat = self.subject.description.service_traits.deduplicate
                || sink == Sink::Service && forces_resending;
            if count == 0 && !usual.contains(&0) {
                return fail_with(
                    format!("{} do not say that the run finished", sink.name()),
                    lost_fix,
                );
            } else if usual == [1; 3] && count > 1 && !may_repeat {
                let what = format!("{} say {count} times that the run finished", sink.name());
                return fail_with(what, repeated_fix);
            }
        }
        let last_request = |run: &RunOutcome| {
            let request = run.output.requests.get(run.before_finish..)?.last();
            request.map(Document::label)
        };
        let sends_values = self.baseline.expected(Sink::Service).most.iter().any(|&most| most > 0);
        match last_request(&self.baseline.runs[0]).filter(|_| !sends_values) {
            Some(request) if last_request(self.run).is_none() => fail_with(
                format!("what it sends at the end of a run never arrives: {request}"),
                lost_fix,
            ),
            _ => Ok(()),
        }
    }
}

/// Fails unless the output has every point for which `counts` is true.
pub fn require_all_shown(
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
    fail_with(
        with_examples(format!("{} lack {}", sink.name(), count_of_values(&missing)), missing),
        fix,
    )
}
