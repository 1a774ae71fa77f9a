//! What the page shows of one run, gathered record by record in bounded memory.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};

use crate::RunData;
use crate::curve::{Curve, Point};
use crate::panels::{Panel, Panels};
use crate::settings::Settings;
use crate::timeline::{At, Timeline};

/// How much of a page one run may fill.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The buckets of all its curves together. One takes about 100 bytes at most.
    pub buckets: usize,
    /// The buckets of one curve.
    pub buckets_a_curve: usize,
    /// The bytes of all its images, histograms, tables and texts together.
    pub panel_bytes: usize,
}

/// A run's name and id.
pub struct Heading<'a> {
    /// What the page calls it.
    pub name: &'a str,
    /// The run's id.
    pub id: &'a str,
    /// Whether the page is written again while the run lasts, and so should reload itself.
    pub is_live: bool,
}

/// A run's records so far. Void records must not be added.
pub struct History {
    /// `buckets_a_curve` falls as the curves grow, so short curves leave their room to long ones.
    budget: Budget,
    /// In the order of their first values.
    curves: Vec<(String, Curve)>,
    curve_indices: HashMap<String, usize>,
    buckets: usize,
    timeline: Timeline,
    settings: Settings,
    panels: Panels,
    /// The size of each artifact.
    artifacts: BTreeMap<String, u64>,
    status: Option<&'static str>,
}

impl History {
    /// A run without records.
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            curves: Vec::new(),
            curve_indices: HashMap::new(),
            buckets: 0,
            timeline: Timeline::default(),
            settings: Settings::default(),
            panels: Panels::default(),
            artifacts: BTreeMap::new(),
            status: None,
        }
    }

    /// Takes the journal's first record.
    pub fn start(&mut self, at: At) {
        self.timeline.advance(at);
    }

    /// Adds settings to the earlier ones.
    pub fn config(&mut self, values: &Map<String, Value>) {
        self.settings.add(values);
    }

    /// Adds a point to each of these curves.
    pub fn scalars<'a>(&mut self, at: At, values: impl IntoIterator<Item = (&'a str, f64)>) {
        let seconds = self.timeline.advance_to_scalars(at);
        for (name, value) in values {
            let index = self.curve_indices.get(name).copied().unwrap_or(self.curves.len());
            if index == self.curves.len() {
                self.curve_indices.insert(name.into(), index);
                self.curves.push((name.into(), Curve::default()));
            }
            let curve = &mut self.curves[index].1;
            self.buckets -= curve.bucket_count();
            curve.push(Point { step: at.step as f64, seconds, value }, self.budget.buckets_a_curve);
            self.buckets += curve.bucket_count();
        }
        while self.buckets > self.budget.buckets && self.budget.buckets_a_curve > 2 {
            let max_per_curve = self.budget.buckets_a_curve * 3 / 4;
            self.curves.iter_mut().for_each(|(_, curve)| curve.shrink_to(max_per_curve));
            self.buckets = self.curves.iter().map(|(_, curve)| curve.bucket_count()).sum();
            self.budget.buckets_a_curve = max_per_curve;
        }
    }

    /// Adds a version of an image, a histogram, a table or a text.
    pub fn panel(&mut self, at: At, name: &str, panel: Panel) {
        self.timeline.advance(at);
        self.panels.add(at.step, name, panel);
    }

    /// Lists a file of `size` bytes.
    pub fn artifact(&mut self, at: At, name: &str, size: u64) {
        self.timeline.advance(at);
        self.artifacts.insert(name.into(), size);
    }

    /// Marks that the run went on from here, after it had ended or been killed.
    pub fn resume(&mut self, at: At) {
        self.timeline.resume(at);
        self.status = None;
    }

    /// Takes the status with which the run ended.
    pub fn finish(&mut self, at: At, status: &'static str) {
        self.timeline.advance(at);
        self.status = Some(status);
    }

    /// Whether the last attempt has ended.
    pub fn has_ended(&self) -> bool {
        self.status.is_some()
    }

    /// Whether any scalar was logged.
    pub fn has_curves(&self) -> bool {
        !self.curves.is_empty()
    }

    /// The run's part of a page. `read_image` gives the file that [`Panel::image`] named.
    pub fn render(
        &self,
        heading: &Heading<'_>,
        read_image: impl Fn(&str) -> Option<Vec<u8>>,
    ) -> RunData {
        let run = json!({
            "name": heading.name,
            "id": heading.id,
            "status": self.status.unwrap_or(if heading.is_live { "running" } else { "unfinished" }),
            "timeline": self.timeline.to_json(),
            "config": self.settings.0,
            "artifacts": self.artifacts,
            "panels": self.panels.to_json(self.budget.panel_bytes, read_image),
        });
        let curves: Vec<_> = self.curves.iter().map(|(name, curve)| curve.to_json(name)).collect();
        RunData::new(&with_lists(&run, &[("curves", &curves.join(","))]))
    }
}

/// The text of an object with more keys, whose lists are JSON already. Points are written by hand,
/// which takes half the digits and none of the memory of a `Value`.
pub(crate) fn with_lists(object: &Value, lists: &[(&str, &str)]) -> String {
    let mut text = object.to_string();
    text.pop();
    for (key, items) in lists {
        text.extend([",\"", key, "\":[", items, "]"]);
    }
    text + "}"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_curves_leave_their_room_to_long_ones() {
        let mut history =
            History::new(Budget { buckets: 1000, buckets_a_curve: 4096, panel_bytes: 0 });
        let rare: Vec<_> = (0..100).map(|number| format!("rare/{number}")).collect();
        history.scalars(At::default(), rare.iter().map(|name| (name.as_str(), 1.0)));
        for step in 1..=10_000 {
            history.scalars(At { step, ..At::default() }, [("loss", step as f64)]);
            assert!(history.buckets <= 1000);
        }
        assert_eq!(history.curves[100].1.bucket_count(), 625);
    }
}
