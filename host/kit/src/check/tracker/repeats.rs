//! Values that reach the service twice, and whether it could tell the copy.
//!
//! After a crash or a lost answer a tracker cannot know what arrived, so it must send again. That
//! is harmless if both requests identify the record: by its `seq`, an offset, a hash or the like.

use std::collections::BTreeSet;

use anyhow::Result;

use super::baseline::Baseline;
use super::history::Point;
use super::sightings::Sightings;
use crate::check::output::{Document, Sink, has_digit};
use crate::check::subject::Subject;
use crate::check::verdict::{Verdict, count_of_values, fail_with, with_examples};

pub const DEDUPLICATED_NOTE: &str =
    "values arrive twice, and it says that its service keeps one copy";
const IDENTITY_FIX: &str = "Send each record with its seq, so that the service can drop a copy; \
    output.Batch does that. If the service keeps one value for each name and step anyway, say \
    deduplicate = true in service_traits, or pass --service deduplicate=true";

/// The words of a request that takes earlier ones back.
const UNDOING: [&str; 8] =
    ["reset", "clear", "truncat", "delet", "rewind", "rollback", "purge", "drop"];

/// What lets a service tell a copy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    None,
    /// The record's time, which is enough for only some services.
    Timestamp,
    Key,
}

/// Judges the values that a troubled run sent more often than a straight one. `forces_resending` says
/// whether the tracker can have sent something without being able to know that it arrived.
pub fn in_requests(
    subject: &Subject,
    baseline: &Baseline,
    seen: &Sightings,
    forces_resending: bool,
) -> Result<Verdict> {
    let points = seen.points;
    let usual =
        baseline.runs.each_ref().map(|run| baseline.find(points, &run.output, Sink::Service));
    let kept = (0..points.len()).filter(|&i| baseline.keeps_some(Sink::Service, &points[i].series));
    // A request may hold a series' latest value twice, in a curve and in a summary, and which value
    // that is depends on when it is sent.
    let is_doubled = |&i: &usize| {
        let series = || (0..points.len()).filter(|&other| points[other].series == points[i].series);
        let times = seen.most_in_one(i);
        times > 1 && usual.iter().all(|u| series().all(|other| times > u.most_in_one(other)))
    };
    // One that sends its whole state with each batch repeats values as a matter of course.
    let is_resent =
        |&i: &usize| !copies(seen, i).is_empty() && usual.iter().all(|u| copies(u, i).is_empty());
    let described =
        |indices: &[usize]| indices.iter().map(|&i| seen.describe(i)).collect::<Vec<_>>();

    let mut needless: Vec<usize> = kept.clone().filter(is_doubled).collect();
    let resent: Vec<usize> = kept.filter(is_resent).collect();
    if !forces_resending {
        needless = BTreeSet::from_iter([needless, resent.clone()].concat()).into_iter().collect();
    }
    if !needless.is_empty() {
        let needless = described(&needless);
        return fail_with(
            with_examples(
                format!("it sends {} again without need", count_of_values(&needless)),
                needless,
            ),
            "After \"retry later\" the same instance gets the whole batch again, so drop what it has \
             gathered before it sends, as output.Batch.take does",
        );
    }

    // A service replaces a file of the same name, so only scalars need an identity.
    let resent: Vec<usize> = resent.into_iter().filter(|&i| points[i].is_scalar).collect();
    let keys = KeyFinder::new(seen);
    let identity = |i: usize| copies(seen, i).into_iter().map(|pair| keys.identity(i, pair)).min();
    let identities: Vec<_> = resent.iter().map(|&index| (index, identity(index))).collect();
    let with = |wanted| -> Vec<usize> {
        identities.iter().filter(|(_, found)| *found == Some(wanted)).map(|(i, _)| *i).collect()
    };
    let (anonymous, timed) = (described(&with(Identity::None)), with(Identity::Timestamp));
    // One offset or key may equal another number by chance, so a few without are no proof.
    Ok(if 2 * (anonymous.len() + timed.len()) <= resent.len() {
        Verdict::Pass
    } else if subject.description.service_traits.deduplicate {
        Verdict::Note(DEDUPLICATED_NOTE.into())
    } else if timed.len() > anonymous.len() {
        Verdict::Unverified(
            "values arrive twice with their record's time and no seq, which is right only if the \
             service keeps one value for each name and time; if it does, say deduplicate = true"
                .into(),
        )
    } else if baseline.whole_curve(Sink::Service).is_none() {
        let doubt = "values arrive twice without a seq, which is right only if they are messages \
            that may be repeated";
        Verdict::Unverified(doubt.into())
    } else {
        let summary = format!(
            "{} arrive twice, with nothing that marks the copy",
            count_of_values(&anonymous)
        );
        return fail_with(with_examples(summary, anonymous), IDENTITY_FIX);
    })
}

/// The pairs of requests that send the same point to the same endpoint. A pair does not count if
/// the second is a `PUT` that replaces the first, or if a request between them undoes the first.
pub fn copies(seen: &Sightings, index: usize) -> Vec<[usize; 2]> {
    let (requests, indices) = (seen.documents, Vec::from_iter(seen.documents_of(index)));
    let copy_of = |(position, &second): (usize, &usize)| {
        let endpoint = requests[second].endpoint();
        let first = *indices[..position].iter().rfind(|&&i| requests[i].endpoint() == endpoint)?;
        let is_replaced = replaces(&requests[second], &requests[first])
            || (first + 1..second).any(|between| undoes_earlier(seen, between));
        (!is_replaced).then_some([first, second])
    };
    indices.iter().enumerate().skip(1).filter_map(copy_of).collect()
}

pub fn replaces(later: &Document, earlier: &Document) -> bool {
    later.method == "PUT" && earlier.method == "PUT" && later.path == earlier.path
}

/// Whether a request looks like one that undoes earlier ones.
pub fn undoes_earlier(seen: &Sightings, request: usize) -> bool {
    let document = &seen.documents[request];
    let has = |request: &Document, word: &str| request.text.to_lowercase().contains(word);
    // A word that requests with values have too is part of the service's name, and means nothing.
    let is_usual =
        |word: &str| seen.documents_with_points().iter().any(|&i| has(&seen.documents[i], word));
    document.method == "DELETE" || UNDOING.iter().any(|word| has(document, word) && !is_usual(word))
}

/// Finds what two requests have in common that sets them apart from the rest.
pub struct KeyFinder<'a> {
    seen: &'a Sightings<'a>,
    /// For each request that carries points: its tokens that could be a key or an offset.
    candidates: Vec<BTreeSet<(String, String)>>,
}

impl<'a> KeyFinder<'a> {
    pub fn new(seen: &'a Sightings<'a>) -> Self {
        let (documents_with_points, mut content) = (seen.documents_with_points(), BTreeSet::new());
        for point in seen.points {
            content.extend([point.step, point.epoch].into_iter().filter(|&number| number > 0));
            content.extend(timestamps(point));
        }
        let is_candidate = |(_, token): &(String, String)| {
            let digits = token.trim_end_matches(".0").trim_end_matches('i');
            has_digit(token)
                && !digits.contains('.')
                && !digits.parse().is_ok_and(|number| content.contains(&number))
        };
        let of_request =
            |(index, request): (usize, &Document)| match documents_with_points.contains(&index) {
                true => request.labelled_tokens().into_iter().filter(is_candidate).collect(),
                false => BTreeSet::new(),
            };
        Self { seen, candidates: seen.documents.iter().enumerate().map(of_request).collect() }
    }

    fn identity(&self, index: usize, pair: [usize; 2]) -> Identity {
        let point = &self.seen.points[index];
        let both_have = |integer| pair.iter().all(|&i| self.seen.documents[i].has_integer(integer));
        if both_have(point.seq) || self.share_a_key(pair) {
            Identity::Key
        } else if timestamps(point).into_iter().any(both_have)
            || pair.iter().all(|&i| self.seen.documents[i].text.contains(&time_of_day(point)))
        {
            Identity::Timestamp
        } else {
            Identity::None
        }
    }

    /// Whether two requests share a token that no request with other records has.
    pub fn share_a_key(&self, pair: [usize; 2]) -> bool {
        let of_point = (0..self.seen.points.len()).map(|index| self.seen.documents_of(index));
        let related: BTreeSet<usize> =
            of_point.filter(|indices| pair.iter().any(|i| indices.contains(i))).flatten().collect();
        let others = || (0..self.candidates.len()).filter(|index| !related.contains(index));
        let mut shared = self.candidates[pair[0]].intersection(&self.candidates[pair[1]]);
        shared.any(|token| others().all(|other| !self.candidates[other].contains(token)))
    }
}

/// A record's time of day, as an RFC 3339 time in UTC has it.
fn time_of_day(point: &Point) -> String {
    let seconds = point.time as u64;
    format!("T{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// A record's time in seconds, milliseconds, microseconds and nanoseconds.
fn timestamps(point: &Point) -> [u64; 4] {
    [1, 1000, 1_000_000, 1_000_000_000].map(|unit| point.time as u64 * unit)
}
