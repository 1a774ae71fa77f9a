//! Which optimizer and which group each parameter belongs to.

use anyhow::{Context, Result, anyhow, bail, ensure};
use roundpen_core::config::{GroupConfig, Mistake, OptimizerConfig};
use roundpen_core::suggest::closest;
use wildmatch::WildMatch;

use crate::algorithms::interface::{Algorithm, Rates};
use crate::algorithms::{self};
use crate::weight::{Role, Weight};

/// Parameters that share their settings.
pub struct PlannedGroup {
    pub name: String,
    /// `None` where an optimizer in Python makes the updates.
    pub algorithm: Option<Box<dyn Algorithm>>,
    /// For the coming update.
    pub rates: Rates,
    /// Positions among the model's weights, in order.
    pub members: Vec<usize>,
}

/// Freezes what is not to train, and gives each optimizer's groups.
pub fn plan(
    optimizers: &[OptimizerConfig],
    freeze: &[String],
    weights: &mut [Weight],
) -> Result<Vec<Vec<PlannedGroup>>> {
    let trained = self::freeze(freeze, weights)?;
    ensure!(!trained.is_empty(), "the model has no parameter to train: all are frozen");
    let shares = divide(optimizers, &trained, weights)?;
    let is_idle = |i: &usize| !shares.iter().any(|share| share.contains(i));
    freeze_unassigned(&trained.into_iter().filter(is_idle).collect::<Vec<_>>(), weights);

    let mut names: Vec<String> = Vec::new();
    let mut planned = Vec::new();
    for (optimizer, share) in optimizers.iter().zip(shares) {
        let groups = group(optimizer, share, weights)?;
        for PlannedGroup { name, .. } in &groups {
            ensure!(
                !names.contains(name),
                "two parameter groups are called \"{name}\"; rename one"
            );
            names.push(name.clone());
        }
        planned.push(groups);
    }
    if names.len() > 1 {
        planned.iter().flatten().for_each(|group| log_group(group, weights));
    }
    Ok(planned)
}

/// Logs what a group holds. Layer numbers in names become `*`, so that each pattern shows once.
fn log_group(PlannedGroup { name, rates, members, .. }: &PlannedGroup, weights: &[Weight]) {
    const SHOWN: usize = 24;
    let mut patterns: Vec<String> = Vec::new();
    for &i in members {
        let parts = weights[i].name.split('.');
        let parts: Vec<_> =
            parts.map(|p| if p.parse::<usize>().is_ok() { "*" } else { p }).collect();
        let pattern = parts.join(".");
        patterns.extend((!patterns.contains(&pattern)).then_some(pattern));
    }
    let (shown, rest) = patterns.split_at(patterns.len().min(SHOWN));
    tracing::info!(
        "group \"{name}\" has {} tensors of {} values, with lr {} and weight_decay {}: {}{}",
        members.len(),
        members.iter().map(|&i| weights[i].whole_shape().iter().product::<usize>()).sum::<usize>(),
        rates.lr,
        rates.weight_decay,
        shown.join(", "),
        if rest.is_empty() { "" } else { ", …" }
    );
    for &i in members {
        tracing::debug!("group \"{name}\" has {}", weights[i].name);
    }
}

/// Freezes the parameters that `patterns` name, and gives the positions of those that are left.
pub fn freeze(patterns: &[String], weights: &mut [Weight]) -> Result<Vec<usize>> {
    let with_role = |weights: &[Weight], roles: &[Role]| -> Vec<usize> {
        (0..weights.len()).filter(|&i| roles.contains(&weights[i].role)).collect()
    };
    let parameters = with_role(weights, &[Role::Trained, Role::Frozen]);
    for i in select(patterns, &parameters, weights).context("model.freeze")? {
        weights[i].role = Role::Frozen;
    }
    Ok(with_role(weights, &[Role::Trained]))
}

/// Freezes the parameters that no optimizer has, and says so.
pub fn freeze_unassigned(idle: &[usize], weights: &mut [Weight]) {
    if let Some(&first) = idle.first() {
        let (count, name) = (idle.len(), &weights[first].name);
        tracing::warn!("{count} parameters, such as {name}, are in no optimizer and do not train");
    }
    idle.iter().for_each(|&i| weights[i].role = Role::Frozen);
}

fn name_of(optimizer: &OptimizerConfig) -> &str {
    if optimizer.name.is_empty() { &optimizer.kind } else { &optimizer.name }
}

/// Each optimizer's share of `trained`.
fn divide(
    optimizers: &[OptimizerConfig],
    trained: &[usize],
    weights: &[Weight],
) -> Result<Vec<Vec<usize>>> {
    let mut shares: Vec<Vec<usize>> = Vec::new();
    for optimizer in optimizers {
        let name = name_of(optimizer);
        let share = select(&optimizer.params, trained, weights)
            .with_context(|| format!("params of optimizer \"{name}\""))?;
        for (other, taken) in optimizers.iter().zip(&shares) {
            if let Some(&i) = share.iter().find(|i| taken.contains(i)) {
                bail!(
                    "{} is in the params of optimizers \"{}\" and \"{name}\"; give it to one",
                    weights[i].name,
                    name_of(other)
                );
            }
        }
        shares.push(share);
    }
    for (n, optimizer) in optimizers.iter().enumerate().filter(|(_, o)| o.params.is_empty()) {
        let is_free = |i: &usize| !shares.iter().any(|share| share.contains(i));
        shares[n] = trained.iter().copied().filter(is_free).collect();
        ensure!(
            !shares[n].is_empty(),
            "no parameter is left for optimizer \"{}\"; give each optimizer its own, \
             such as params = [\"generator.*\"]",
            name_of(optimizer)
        );
    }
    Ok(shares)
}

/// The optimizer's own group, unless it is left empty, and then those of the run file.
fn group(
    optimizer: &OptimizerConfig,
    share: Vec<usize>,
    weights: &[Weight],
) -> Result<Vec<PlannedGroup>> {
    let optimizer_name = name_of(optimizer);
    let mut rest = share.clone();
    let mut groups = Vec::new();
    for (n, config) in optimizer.group.iter().enumerate() {
        let name = config.name.clone().unwrap_or_else(|| format!("{optimizer_name}-{}", n + 1));
        let mut members = select_for_group(&name, &config.params, &share, weights)
            .with_context(|| format!("params of group \"{name}\""))?;
        members.retain(|i| rest.contains(i));
        ensure!(
            !members.is_empty(),
            "earlier groups take all the parameters of group \"{name}\"; list it before them"
        );
        rest.retain(|i| !members.contains(i));
        groups.push(planned(name, (optimizer, config), members, weights)?);
    }
    if !rest.is_empty() {
        groups.insert(
            0,
            planned(optimizer_name.into(), (optimizer, &GroupConfig::default()), rest, weights)?,
        );
    }
    Ok(groups)
}

fn planned(
    name: String,
    (optimizer, config): (&OptimizerConfig, &GroupConfig),
    members: Vec<usize>,
    weights: &[Weight],
) -> Result<PlannedGroup> {
    let algorithm = algorithms::of_group(optimizer, config)
        .map_err(|Mistake { key, problem }| anyhow!("{key} of group \"{name}\" {problem}"))?;
    let others = members.iter().map(|&i| &weights[i]).filter(|weight| weight.tensor.dim() != 2);
    let others: Vec<_> = others.map(|weight| weight.name.as_str()).collect();
    ensure!(
        !algorithm.needs_matrices() || others.is_empty(),
        "{} takes only matrices, but group \"{name}\" has {}. Name those in a group of another \
         kind, such as group = {{ kind = \"adamw\", params = [\"*bias\", \"*norm*\"] }}",
        optimizer.of_group(config).0,
        some_of(&others)
    );
    Ok(PlannedGroup { name, rates: algorithm.rates(), algorithm: Some(algorithm), members })
}

/// Those of `candidates` that a pattern matches, unless a later one with `!` before it does too.
/// A pattern that matches nothing is an error.
fn select(patterns: &[String], candidates: &[usize], weights: &[Weight]) -> Result<Vec<usize>> {
    let (chosen, unmatched) = matching(patterns, candidates, weights, false);
    if let Some(pattern) = unmatched.first() {
        bail!(no_match(pattern, candidates, weights));
    }
    let (in_any_case, _) = matching(patterns, candidates, weights, true);
    if let Some(&i) = in_any_case.iter().find(|i| !chosen.contains(i)) {
        let name = &weights[i].name;
        tracing::warn!("the patterns {patterns:?} leave out {name}, for its letter case alone");
    }
    Ok(chosen)
}

/// As [`select`], but so that one list serves models that name their layers differently: a pattern in
/// lower case matches either case, and only one of the patterns has to match.
fn select_for_group(
    group: &str,
    patterns: &[String],
    candidates: &[usize],
    weights: &[Weight],
) -> Result<Vec<usize>> {
    let (chosen, unmatched) = matching(patterns, candidates, weights, true);
    for pattern in &unmatched {
        let is_of_use = unmatched.len() < patterns.len() && !chosen.is_empty();
        ensure!(is_of_use, no_match(pattern, candidates, weights));
        tracing::warn!("group \"{group}\": \"{pattern}\" matches no parameter of this model");
    }
    Ok(chosen)
}

/// The candidates that the patterns choose, and the patterns that match none.
fn matching<'a>(
    patterns: &'a [String],
    candidates: &[usize],
    weights: &[Weight],
    lower_matches_upper: bool,
) -> (Vec<usize>, Vec<&'a str>) {
    let mut chosen = vec![patterns.first().is_some_and(|p| p.starts_with('!')); weights.len()];
    let mut unmatched = Vec::new();
    for pattern in patterns {
        let text = pattern.strip_prefix('!').unwrap_or(pattern);
        let matcher = if lower_matches_upper && !text.contains(char::is_uppercase) {
            WildMatch::new_case_insensitive(text)
        } else {
            WildMatch::new(text)
        };
        let matches = |&&i: &&usize| weights[i].names().any(|name| matcher.matches(name));
        let matched: Vec<_> = candidates.iter().filter(matches).collect();
        unmatched.extend(matched.is_empty().then_some(pattern.as_str()));
        matched.into_iter().for_each(|&i| chosen[i] = !pattern.starts_with('!'));
    }
    (candidates.iter().copied().filter(|&i| chosen[i]).collect(), unmatched)
}

fn no_match(pattern: &str, candidates: &[usize], weights: &[Weight]) -> String {
    let names: Vec<_> = candidates.iter().map(|&i| weights[i].name.as_str()).collect();
    let advice = advice(pattern.strip_prefix('!').unwrap_or(pattern), &names);
    format!("\"{pattern}\" matches no parameter here; {advice}")
}

/// What to write instead of `pattern`.
pub fn advice(pattern: &str, names: &[&str]) -> String {
    let wider = [format!("{pattern}.*"), format!("*{pattern}"), format!("*{pattern}*")];
    let fits = |wider: &&String| names.iter().any(|name| WildMatch::new(wider).matches(name));
    let meant = wider.iter().find(fits).map(String::as_str);
    let meant = meant.or_else(|| closest(pattern, names.iter().copied()));
    let question = meant.map(|meant| format!("did you mean \"{meant}\"? ")).unwrap_or_default();
    format!("{question}There are {}", some_of(names))
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[&str]) -> String {
    let (shown, rest) = names.split_at(names.len().min(6));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    format!("{}{more}", shown.join(", "))
}
