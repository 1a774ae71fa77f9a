//! Where the values of a made-up journal show in a tracker's output.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::history::Point;
use crate::check::output::{Document, Number, float_forms};

/// One place where a value shows.
#[derive(Clone, Copy)]
pub struct Location {
    pub document: usize,
    /// `None` where it is a binary float.
    pub number: Option<Number>,
}

/// Numbers that a tracker writes whatever the values are, as in a style sheet.
#[derive(Default)]
pub struct Constants(HashSet<u64>);

impl Constants {
    /// Those that two runs with no value in common share.
    pub fn of(one: &[Document], other: &[Document]) -> Self {
        let numbers = |documents: &[Document]| -> HashSet<u64> {
            documents.iter().flat_map(|d| &d.numbers).map(|n| n.value.to_bits()).collect()
        };
        Self(&numbers(one) & &numbers(other))
    }
}

/// The places of each of some points.
pub struct Sightings<'a> {
    pub points: &'a [Point],
    pub documents: &'a [Document],
    pub locations: Vec<Vec<Location>>,
}

impl<'a> Sightings<'a> {
    /// A value shows as a decimal number of three digits or more, or as a binary float.
    pub fn find(points: &'a [Point], documents: &'a [Document], constants: &Constants) -> Self {
        let mut sorted: Vec<(f64, usize)> = points.iter().map(|p| p.value.abs()).zip(0..).collect();
        sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut patterns = HashMap::new();
        if documents.iter().any(|document| document.binary.is_some()) {
            for (index, point) in points.iter().enumerate() {
                patterns.extend(float_forms(point.value).into_iter().map(|form| (form, index)));
            }
        }

        let mut locations = vec![Vec::new(); points.len()];
        for (document, content) in documents.iter().enumerate() {
            for number in
                content.numbers.iter().filter(|n| !constants.0.contains(&n.value.to_bits()))
            {
                if let Some(index) = written_as(number, &sorted) {
                    locations[index].push(Location { document, number: Some(*number) });
                }
            }
            let windows = content.binary.iter().flat_map(|b| b.windows(4).chain(b.windows(8)));
            for &index in windows.filter_map(|window| patterns.get(window)) {
                locations[index].push(Location { document, number: None });
            }
        }
        Self { points, documents, locations }
    }

    pub fn count(&self, index: usize) -> usize {
        self.locations[index].len()
    }

    pub fn shows(&self, index: usize) -> bool {
        self.count(index) > 0
    }

    /// Whether each point of `series` shows, in order.
    pub fn of_series(&self, series: &str) -> Vec<bool> {
        let indices = (0..self.points.len()).filter(|&index| self.points[index].series == series);
        indices.map(|index| self.shows(index)).collect()
    }

    /// Whether all points of `series` show, and there are some.
    pub fn shows_all(&self, series: &str) -> bool {
        let shown = self.of_series(series);
        !shown.is_empty() && !shown.contains(&false)
    }

    /// The documents that hold a point.
    pub fn documents_of(&self, index: usize) -> BTreeSet<usize> {
        self.locations[index].iter().map(|location| location.document).collect()
    }

    /// The documents that hold any.
    pub fn documents_with_points(&self) -> BTreeSet<usize> {
        self.locations.iter().flatten().map(|location| location.document).collect()
    }

    /// How often the document that has a point most often has it.
    pub fn most_in_one(&self, index: usize) -> usize {
        let count = |document| {
            self.locations[index].iter().filter(|location| location.document == document).count()
        };
        self.documents_of(index).into_iter().map(count).max().unwrap_or(0)
    }

    /// A point with where it shows, for a message.
    pub fn describe(&self, index: usize) -> String {
        let labels: BTreeSet<String> =
            self.documents_of(index).iter().map(|&i| self.documents[i].label()).collect();
        let labels = labels.into_iter().take(3).collect::<Vec<_>>().join(", ");
        match self.count(index) {
            0 => self.points[index].to_string(),
            1 => format!("{}, in {labels}", self.points[index]),
            count => format!("{}, {count} times in {labels}", self.points[index]),
        }
    }

    /// The points that show, but nowhere with their step.
    pub fn without_their_step(&self) -> Vec<usize> {
        let steps: HashSet<u64> = self.points.iter().map(|point| point.step).collect();
        let step_in = |number: &Number| {
            Some(number.value as u64).filter(|step| *step > 0 && *step as f64 == number.value)
        };
        let has_step = |step: u64, location: &Location| {
            let document = &self.documents[location.document];
            let on_line = |line| -> HashSet<u64> {
                let numbers = document.numbers.iter().filter(|number| number.line == line);
                numbers.filter_map(step_in).filter(|value| steps.contains(value)).collect()
            };
            match location.number.filter(|_| document.binary.is_none()).map(|n| on_line(n.line)) {
                Some(near) if !near.is_empty() => {
                    near.contains(&step) || on_line(0).contains(&step)
                }
                _ if steps
                    .iter()
                    .any(|&any_step| any_step > 0 && document.has_integer(any_step)) =>
                {
                    document.has_integer(step)
                }
                // Steps may have a file or a request of their own.
                _ => self.documents.iter().any(|other| other.has_integer(step)),
            }
        };
        let lacks_step = |&index: &usize| {
            let step = self.points[index].step;
            step > 0
                && self.shows(index)
                && !self.locations[index].iter().any(|p| has_step(step, p))
        };
        (0..self.points.len()).filter(lacks_step).collect()
    }
}

/// The one of `sorted` values that rounds to `number`, by its index.
fn written_as(number: &Number, sorted: &[(f64, usize)]) -> Option<usize> {
    // A small integer is more likely a count.
    if number.digits < 3 || number.rounding >= 0.5 && number.value < 1e6 {
        return None;
    }
    let tolerance = number.rounding.max(number.value * 2e-7) * 1.001;
    let first = sorted.partition_point(|(value, _)| *value < number.value - tolerance);
    let mut near = sorted[first..].iter().take_while(|(v, _)| *v <= number.value + tolerance);
    near.next().filter(|_| near.next().is_none()).map(|(_, index)| *index)
}
