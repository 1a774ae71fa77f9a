//! Compares the output of a troubled run with that of straight ones.

use anyhow::Result;

use super::baseline::{Baseline, count_near};
use super::history::Point;
use super::repeats;
use super::run::Ended;
use super::sightings::Sightings;
use crate::check::output::{Document, Sink};
use crate::check::rule::{Verdict, found, with_examples};
use crate::check::subject::Subject;

pub const STEP_FIX: &str = "Store each value with the step of its own record, at.step. Steps need \
    not be consecutive, a step may have several records, and a batch may hold many steps";

/// What a kind of trouble explains.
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
    pub run: &'a Ended,
    pub cause: Cause,
}

impl Comparison<'_> {
    /// Fails unless all that straight runs show is there once in effect.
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

    /// Fails if a point that straight runs show, and that `counts`, is missing or at another step.
    pub fn nothing_lost(&self, counts: impl Fn(Sink, &Point) -> bool) -> Result<()> {
        let Baseline { points, .. } = self.baseline;
        for sink in Sink::BOTH {
            let (seen, least) = (self.sightings(sink), &self.baseline.expected(sink).least);
            // A request that was sent for each batch may be sent less often.
            let needed = |i: usize| if sink == Sink::Files { least[i] } else { least[i].min(1) };
            let lost = (0..points.len()).filter(|&i| seen.count(i) < needed(i));
            let lost = lost.filter(|&i| counts(sink, &points[i]));
            let lost = lost.filter(|&i| !self.samples_elsewhere(&seen, sink, &points[i].series));
            let lost: Vec<String> = lost.map(|index| points[index].to_string()).collect();
            if !lost.is_empty() {
                let summary =
                    format!("{} lack {} that a straight run has", sink.name(), values(&lost));
                return found(with_examples(summary, lost), self.cause.lost_fix);
            }

            let usual = self.baseline.find(points, &self.baseline.usual().output, sink);
            let moved = seen.without_their_step().into_iter().filter(|&i| counts(sink, &points[i]));
            let moved = moved.filter(|&i| self.baseline.keeps_all(sink, &points[i].series));
            let moved: Vec<String> = moved.map(|index| seen.describe(index)).collect();
            if moved.len() > usual.without_their_step().len() + 3 {
                let summary = format!("{} have {} at another step", sink.name(), values(&moved));
                return found(with_examples(summary, moved), STEP_FIX);
            }
        }
        Ok(())
    }

    /// Whether a sampler has taken other points of `series` in place of the usual ones, as one does
    /// that begins to count anew after a restart.
    fn samples_elsewhere(&self, seen: &Sightings, sink: Sink, series: &str) -> bool {
        let expected = self.baseline.expected(sink);
        let own = || (0..seen.points.len()).filter(|&i| seen.points[i].series == series);
        let missing = own().filter(|&i| expected.least[i] > 0 && !seen.shows(i)).count();
        let instead = own().filter(|&i| expected.most[i] == 0 && seen.shows(i)).count();
        let is_sparse = self.baseline.taken(sink, series).len() < 5;
        let is_sampled = expected.chooses_by_position && !self.baseline.keeps_all(sink, series);
        let has_moved = (0..seen.points.len()).any(|i| expected.most[i] == 0 && seen.shows(i));
        let is_a_sampler = expected.chooses_by_position && has_moved;
        // A sampler of records may take all of a short series, or none, by chance.
        is_a_sampler && is_sparse || is_sampled && instead > 0 && missing <= instead + 1
    }

    pub fn nothing_repeated(&self) -> Result<Verdict> {
        let (seen, most) = (self.sightings(Sink::Files), &self.baseline.expected(Sink::Files).most);
        let repeated = (0..most.len()).filter(|&index| seen.count(index) > most[index].max(1));
        let repeated: Vec<String> = repeated.map(|index| seen.describe(index)).collect();
        let in_files = if repeated.is_empty() {
            Verdict::Pass
        } else if self.subject.description.service_traits.deduplicate {
            Verdict::Note(repeats::DECLARED.into())
        } else {
            let summary = format!(
                "its files hold {} more often than after a straight run",
                values(&repeated)
            );
            return found(with_examples(summary, repeated), self.cause.repeated_fix);
        };
        Ok(in_files.and(repeats::in_requests(self, &self.sightings(Sink::Service))?))
    }

    /// Fails if a number that it computes from the values, such as a mean, is not as usual.
    pub fn same_computations(&self) -> Result<()> {
        for sink in Sink::BOTH {
            let (documents, expected) = (self.run.output.of(sink), self.baseline.expected(sink));
            let seen = self.sightings(sink);
            let samples_anew =
                (0..seen.points.len()).any(|i| expected.most[i] == 0 && seen.shows(i));
            let may_repeat =
                sink == Sink::Service || self.subject.description.service_traits.deduplicate;
            let difference = |&(value, most): &(f64, usize)| match count_near(documents, value) {
                0 if !(samples_anew && expected.chooses_by_position) => {
                    Some(format!("{value} is missing"))
                }
                count if count > most && !may_repeat => {
                    Some(format!("{value} is there {count} times"))
                }
                _ => None,
            };
            let differences: Vec<String> =
                expected.computed.iter().filter_map(difference).collect();
            if !differences.is_empty() {
                return found(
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
                return found(
                    format!("{} do not say that the run finished", sink.name()),
                    lost_fix,
                );
            } else if usual == [1; 3] && count > 1 && !may_repeat {
                let what = format!("{} say {count} times that the run finished", sink.name());
                return found(what, repeated_fix);
            }
        }
        let last_request = |run: &Ended| {
            let request = run.output.requests.get(run.before_finish..)?.last();
            request.map(Document::label)
        };
        let sends_values = self.baseline.expected(Sink::Service).most.iter().any(|&most| most > 0);
        match last_request(&self.baseline.runs[0]).filter(|_| !sends_values) {
            Some(request) if last_request(self.run).is_none() => found(
                format!("what it sends at the end of a run never arrives: {request}"),
                lost_fix,
            ),
            _ => Ok(()),
        }
    }
}

/// "1 value", or "3 values".
pub fn values(items: &[String]) -> String {
    format!("{} value{}", items.len(), if items.len() == 1 { "" } else { "s" })
}
