//! The values that schedulers set, and what each scheduler sees of them.

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::engine::ParameterGroup;
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::INITIAL_LR;
use roundpen_core::suggest;
use serde::{Deserialize, Serialize};

/// The values that a scheduler sees by default. Some scale every value, so the rest are hidden.
const BASIC: [&str; 2] = ["lr", "momentum"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Values {
    /// With the run file's values.
    initial_groups: Vec<ParameterGroup>,
    /// With the values of the coming update.
    pub groups: Vec<ParameterGroup>,
    /// The run file's `[values]`, at the start and for the coming update.
    #[serde(default, skip_serializing_if = "Metrics::is_empty")]
    initial_named: Metrics,
    #[serde(default, skip_serializing_if = "Metrics::is_empty")]
    pub named: Metrics,
}

/// How the values appear to one scheduler.
pub(super) struct View {
    /// The optimizer whose groups it sees.
    pub optimizer: usize,
    /// The value that it sees as `lr`. With any but `lr` itself, it sees nothing else.
    pub target: String,
    /// Whether each group also has `weight_decay` and the named values.
    pub shows_all: bool,
    pub shows_initial_lr: bool,
}

impl Values {
    pub fn new(groups: Vec<ParameterGroup>, named: Metrics) -> Self {
        Self { initial_groups: groups.clone(), groups, initial_named: named.clone(), named }
    }

    /// The groups as one scheduler sees them.
    pub fn groups_for(&self, view: &View) -> Result<Vec<ParameterGroup>> {
        let View { optimizer, ref target, .. } = *view;
        let group = |name: &String, mut values: Metrics, initial: &Metrics| {
            let initial = initial.get(target).filter(|_| view.shows_initial_lr);
            values.extend(initial.map(|&own| (INITIAL_LR.into(), own)));
            ParameterGroup { name: name.clone(), optimizer, values }
        };
        if let Some(&value) = self.named.get(target) {
            return Ok(vec![group(target, [("lr".into(), value)].into(), &self.initial_named)]);
        }
        let own = self.groups.iter().zip(&self.initial_groups);
        let show = |(now, initial): (&ParameterGroup, &ParameterGroup)| {
            let ParameterGroup { name, values, .. } = now;
            let mut shown = values.clone();
            if target != "lr" {
                let value = values
                    .get(target)
                    .with_context(|| format!("group \"{name}\" has no {target}"))?;
                shown = [("lr".into(), *value)].into();
            } else if view.shows_all {
                shown.extend(self.named.clone());
            } else {
                shown.retain(|key, _| BASIC.contains(&key.as_str()));
            }
            Ok(group(name, shown, &initial.values))
        };
        own.filter(|(group, _)| group.optimizer == optimizer).map(show).collect()
    }

    /// Checks and stores the changes that a scheduler made to the groups of [`Self::groups_for`].
    pub fn update_from(&mut self, view: &View, changed: Vec<ParameterGroup>) -> Result<()> {
        let mut named = Metrics::new();
        for ParameterGroup { name: group, values, .. } in changed {
            let mut own = self.groups.iter_mut().find(|own| own.name == group);
            for (key, value) in values {
                let key = match key.as_str() {
                    INITIAL_LR if view.shows_initial_lr => continue,
                    "lr" => &view.target,
                    // A scheduler of the learning rate may cycle the momentum along with it.
                    _ if view.target != "lr" => continue,
                    _ => &key,
                };
                if let Some(&old) = self.named.get(key) {
                    ensure!(value.is_finite(), "set {key} = {value}; it must be finite");
                    let earlier =
                        (value != old).then(|| named.insert(key.clone(), value)).flatten();
                    ensure!(
                        earlier.is_none_or(|earlier| earlier == value),
                        "gave {key} different values in two groups; it is one for the whole model"
                    );
                    continue;
                }
                let Some(values) = own.as_mut().map(|own| &mut own.values) else { continue };
                let Some(old) = values.get_mut(key) else {
                    let hint = suggest::hint(
                        key,
                        values.keys().chain(self.named.keys()).map(|own| &**own),
                    );
                    bail!(
                        "set \"{key}\", which group \"{group}\" does not have; {hint}. A value that \
                         the model reads needs an entry in the run file's [values]"
                    );
                };
                ensure!(
                    value.is_finite() && value >= 0.0,
                    "set {key} = {value} for group \"{group}\"; it must be finite and not negative"
                );
                *old = value;
            }
        }
        self.named.extend(named);
        Ok(())
    }

    /// Each learning rate, each named value, and each other value that is a scheduler's target or has
    /// moved.
    pub fn metrics(&self, is_target: impl Fn(&str) -> bool) -> Vec<(String, f64)> {
        let mut metrics = Vec::new();
        for (group, initial) in self.groups.iter().zip(&self.initial_groups) {
            for (key, &value) in &group.values {
                let has_moved = key != "momentum" && initial.values.get(key) != Some(&value);
                if key == "lr" || has_moved || is_target(key) {
                    let is_alone = self.groups.len() == 1;
                    metrics.push((
                        if is_alone { key.clone() } else { format!("{key}/{}", group.name) },
                        value,
                    ));
                }
            }
        }
        metrics.extend(self.named.iter().map(|(name, &value)| (format!("values/{name}"), value)));
        metrics
    }

    /// The `saved` values, unless the run file now starts a scheduled one elsewhere. One that no
    /// scheduler has touched simply follows the run file.
    pub fn continued_from(&self, saved: &Self, is_target: impl Fn(&str) -> bool) -> Option<Self> {
        let follow = |initial: &mut Metrics, current: &mut Metrics, new: &Metrics| {
            for own in [&mut *initial, &mut *current] {
                own.retain(|key, _| new.contains_key(key));
            }
            for (key, &value) in new {
                let is_free = !BASIC.contains(&key.as_str()) && !is_target(key);
                if is_free && initial.get(key) == current.get(key) {
                    initial.insert(key.clone(), value);
                    current.insert(key.clone(), value);
                }
            }
        };
        let mut saved = saved.clone();
        follow(&mut saved.initial_named, &mut saved.named, &self.initial_named);
        let both = saved.initial_groups.iter_mut().zip(&mut saved.groups);
        for ((initial, current), new) in both.zip(&self.initial_groups) {
            follow(&mut initial.values, &mut current.values, &new.values);
        }
        let is_same = saved.initial_groups == self.initial_groups
            && saved.initial_named == self.initial_named;
        is_same.then_some(saved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(weight_decay: f64) -> Values {
        let own =
            [("lr".into(), 0.1), ("momentum".into(), 0.9), ("weight_decay".into(), weight_decay)];
        let group = ParameterGroup { name: "all".into(), optimizer: 0, values: own.into() };
        Values::new(vec![group], [("beta".into(), 2.0)].into())
    }

    #[test]
    fn a_scheduler_that_halves_all_it_sees_changes_only_what_it_asked_to_see() {
        for (target, shows_all, expected) in [
            ("lr", false, [0.05, 0.45, 0.5, 2.0]),
            ("lr", true, [0.05, 0.45, 0.25, 1.0]),
            ("weight_decay", true, [0.1, 0.9, 0.25, 2.0]),
            ("beta", false, [0.1, 0.9, 0.5, 1.0]),
        ] {
            let view =
                View { optimizer: 0, target: target.into(), shows_all, shows_initial_lr: false };
            let mut values = values(0.5);
            let mut groups = values.groups_for(&view).unwrap();
            groups[0].values.values_mut().for_each(|value| *value /= 2.0);
            values.update_from(&view, groups).unwrap();
            let found = values.groups[0].values.values().chain(values.named.values());
            assert!(found.eq(&expected), "{target} {shows_all}");
        }
    }

    #[test]
    fn another_weight_decay_restarts_only_a_schedule_that_has_moved_it() {
        let mut saved = values(0.5);
        saved.groups[0].values.insert("lr".into(), 0.01);
        let continued = values(0.2).continued_from(&saved, |_| false).unwrap();
        assert!(continued.groups[0].values.values().eq(&[0.01, 0.9, 0.2]));
        assert!(values(0.2).continued_from(&saved, |key| key == "weight_decay").is_none());
    }
}
