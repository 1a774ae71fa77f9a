//! What a tracker makes of straight runs, from which the check learns what to expect of it.
//!
//! It may keep every value, sample them, send only the latest, summarise them or ignore them. The
//! values that appear in its output with every batch size must also appear after any injected
//! failure.

use anyhow::Result;

use super::history::{History, Point, TRAINING, Values, points};
use super::run::{RunOutcome, TrackerRun};
use super::sightings::{Constants, Sightings};
use crate::check::output::{Document, Output, Sink, are_identical};
use crate::check::subject::Subject;
use crate::check::verdict::Verdict;

pub struct Baseline {
    pub history: History,
    pub points: Vec<Point>,
    /// The history in batches of one record, in the usual batches, and as one batch.
    pub runs: [RunOutcome; 3],
    files: Expected,
    service: Expected,
}

/// What the straight runs show in one sink.
pub struct Expected {
    pub constants: Constants,
    /// How often each point shows, in the run where that is least and most.
    pub least: Vec<usize>,
    pub most: Vec<usize>,
    /// Numbers that it computes from the values, such as a mean, with how often each shows at most.
    pub computed: Vec<(f64, usize)>,
    /// Whether it shows the same places of the run whatever the values are, as a sampler does and a
    /// tracker of the best value does not.
    pub chooses_by_position: bool,
    /// Whether its output changes with the values, although nothing in it can be read.
    pub is_unreadable: bool,
}

impl Baseline {
    /// The subject's baseline, which is worked out once.
    pub fn of(subject: &Subject) -> Result<&Self> {
        subject.baseline(Self::new)
    }

    fn new(subject: &Subject) -> Result<Self> {
        let [history, other] = [Values::Usual, Values::Other].map(|v| History::new(subject, v));
        let (records, other_points) = (history.records(), points(&other.records()));
        let singly = TrackerRun::new(subject)?.play(records.chunks(1), None)?;
        // The control run has other values. It goes between the others, so that a timestamp which
        // they share is in it too, and is not mistaken for a number computed from the values.
        let control = straight(subject, &other)?.output;
        let usual = straight(subject, &history)?;
        let runs = [singly, usual, TrackerRun::new(subject)?.play([&records[..]], None)?];
        let points = points(&records);
        let [files, service] =
            Sink::BOTH.map(|sink| Expected::new(sink, (&points, &runs), (&other_points, &control)));
        Ok(Self { history, points, runs, files, service })
    }

    pub fn expected(&self, sink: Sink) -> &Expected {
        match sink {
            Sink::Files => &self.files,
            Sink::Service => &self.service,
        }
    }

    /// The run in the usual batches.
    pub fn usual(&self) -> &RunOutcome {
        &self.runs[1]
    }

    /// Where `points` show in one sink of `output`.
    pub fn find<'a>(&self, points: &'a [Point], output: &'a Output, sink: Sink) -> Sightings<'a> {
        Sightings::find(points, output.of(sink), &self.expected(sink).constants)
    }

    /// Whether each point of `series` shows in all straight runs.
    pub fn taken(&self, sink: Sink, series: &str) -> Vec<bool> {
        let counts = self.points.iter().zip(&self.expected(sink).least);
        counts.filter(|(point, _)| point.series == series).map(|(_, least)| *least > 0).collect()
    }

    /// Whether it keeps every value of `series`.
    pub fn keeps_all(&self, sink: Sink, series: &str) -> bool {
        let taken = self.taken(sink, series);
        !taken.is_empty() && !taken.contains(&false)
    }

    /// Whether it keeps every value of `series`, or a sample of them.
    pub fn keeps_some(&self, sink: Sink, series: &str) -> bool {
        let count = self.taken(sink, series).into_iter().filter(|taken| *taken).count();
        self.keeps_all(sink, series) || count >= 3 && self.expected(sink).chooses_by_position
    }

    /// A metric of every step whose whole curve it keeps. A tracker without one may be sending
    /// messages to people, which no service can take back or tell from a copy.
    pub fn whole_curve(&self, sink: Sink) -> Option<&str> {
        let steps = self.taken(sink, TRAINING[0]).len();
        let named = self.points.iter().map(|point| point.series.as_str());
        let mut names = TRAINING.into_iter().chain(named);
        names.find(|name| self.taken(sink, name).len() == steps && self.keeps_all(sink, name))
    }

    /// `Unverified` if the check finds no values in this tracker's output, and otherwise `Pass`.
    pub fn blind_spots(&self, subject: &Subject) -> Verdict {
        let shows = |expected: &Expected| {
            expected.most.iter().any(|&n| n > 0) || !expected.computed.is_empty()
        };
        let unreadable = Sink::BOTH.into_iter().find(|&sink| self.expected(sink).is_unreadable);
        let doubt = if subject.has_real_service && subject.server.is_none() {
            return subject.without_server();
        } else if shows(&self.files) || shows(&self.service) {
            return Verdict::Pass;
        } else if let Some(sink) = unreadable {
            format!(
                "the check cannot read values in {}, so it saw little more than that no call failed",
                sink.name()
            )
        } else {
            "no value shows in its files or requests, which is right only if it just notifies"
                .into()
        };
        Verdict::Unverified(doubt)
    }
}

/// Plays `history` in the usual batches, with no trouble.
pub fn straight(subject: &Subject, history: &History) -> Result<RunOutcome> {
    TrackerRun::new(subject)?.play(history.batches(), None)
}

impl Expected {
    /// Whether the tracker samples by position, and `seen` has a point that no straight run has.
    pub fn is_sampled_differently(&self, seen: &Sightings) -> bool {
        self.chooses_by_position
            && (0..seen.points.len()).any(|i| self.most[i] == 0 && seen.shows(i))
    }

    fn new(
        sink: Sink,
        (points, runs): (&[Point], &[RunOutcome; 3]),
        (other_points, control): (&[Point], &Output),
    ) -> Self {
        let (outputs, control) = (runs.each_ref().map(|run| run.output.of(sink)), control.of(sink));
        let constants = Constants::of(outputs[1], control);
        let seen = outputs.map(|documents| Sightings::find(points, documents, &constants));
        let counts = |index| seen.iter().map(move |sightings| sightings.count(index));
        let least = (0..points.len()).map(|index| counts(index).min().unwrap_or(0)).collect();
        let most: Vec<_> = (0..points.len()).map(|i| counts(i).max().unwrap_or(0)).collect();

        let is_point = |value: &f64| {
            let mut numbers =
                seen[1].locations.iter().flatten().filter_map(|location| location.number);
            numbers.any(|number| number.value == *value)
        };
        let mut computed: Vec<f64> = precise_numbers(outputs[1]).collect();
        computed.sort_by(f64::total_cmp);
        computed.dedup();
        computed.retain(|value| !is_point(value) && count_near(control, *value) == 0);
        let with_count = |value| {
            let counts = outputs.map(|documents| count_near(documents, value));
            (!counts.contains(&0)).then(|| (value, counts.into_iter().max().unwrap_or(0)))
        };
        let computed: Vec<_> = computed.into_iter().filter_map(with_count).collect();

        let other = Sightings::find(other_points, control, &constants);
        let is_blank = computed.is_empty() && most.iter().all(|&count| count == 0);
        Self {
            chooses_by_position: (0..points.len()).all(|i| seen[1].shows(i) == other.shows(i)),
            is_unreadable: is_blank && !are_identical(outputs[1], control),
            constants,
            least,
            most,
            computed,
        }
    }
}

/// The numbers with decimals and enough digits not to recur by chance, short of a timestamp's size.
pub fn precise_numbers(documents: &[Document]) -> impl Iterator<Item = f64> {
    let numbers = documents.iter().flat_map(|document| &document.numbers);
    let precise = numbers.filter(|n| n.digits >= 4 && n.rounding < 0.5 && n.value < 1e8);
    precise.map(|number| number.value)
}

/// How often `value` shows, give or take the rounding of a sum in another order.
pub fn count_near(documents: &[Document], value: f64) -> usize {
    precise_numbers(documents).filter(|number| (number - value).abs() <= value * 1e-6).count()
}
