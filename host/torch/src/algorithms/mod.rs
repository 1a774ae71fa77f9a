//! The optimizers' algorithms. To add one, write its file and list it in [`KINDS`].

mod adam;
pub(crate) mod interface;
mod muon;
mod sgd;

use anyhow::Result;
use roundpen_core::config::{
    Checked, GroupConfig, Mistake, OptimizerConfig, deserialize, require, within,
};
use roundpen_core::suggest;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::interface::{Algorithm, not_negative};

type Make = fn(&str, toml::Table) -> Result<Box<dyn Algorithm>, Mistake>;

const KINDS: &[(&str, Make)] = &[
    ("sgd", make::<sgd::Sgd>),
    ("adam", make::<adam::Adam<false>>),
    ("adamw", make::<adam::Adam<true>>),
    ("muon", make::<muon::Muon>),
];

/// The algorithm of `group`. An empty group has the optimizer's own.
pub(crate) fn of_group(
    optimizer: &OptimizerConfig,
    group: &GroupConfig,
) -> Result<Box<dyn Algorithm>, Mistake> {
    let (kind, arguments) = optimizer.of_group(group);
    let Some((_, make)) = KINDS.iter().find(|(name, _)| *name == kind) else {
        let hint = suggest::hint(kind, KINDS.iter().map(|(name, _)| *name));
        return Err(Mistake {
            key: "kind".into(),
            problem: format!("cannot be \"{kind}\"; {hint}"),
        });
    };
    let algorithm = make(kind, arguments)?;
    algorithm.check()?;
    algorithm.rates().named().into_iter().try_for_each(|(key, value)| not_negative(key, *value))?;
    Ok(algorithm)
}

/// Finds a mistake in an `[[optimizer]]`.
pub fn check_optimizer(optimizer: &OptimizerConfig) -> Checked {
    require(optimizer.frequency != Some(0), "frequency", "is 0; give 1 or more")?;
    if optimizer.kind == OptimizerConfig::PYTHON {
        return Ok(());
    }
    of_group(optimizer, &GroupConfig::default())?;
    optimizer.group.iter().enumerate().try_for_each(|(i, group)| {
        let problem = "is missing; give patterns of parameter names, such as [\"*.bias\"]";
        let checked = of_group(optimizer, group).map(drop);
        let checked = checked.and(require(!group.params.is_empty(), "params", problem));
        within(&format!("group.{i}"), checked)
    })
}

fn make<A: Algorithm + Default + Serialize + DeserializeOwned + 'static>(
    kind: &str,
    arguments: toml::Table,
) -> Result<Box<dyn Algorithm>, Mistake> {
    let defaults = toml::Table::try_from(A::default()).unwrap_or_default();
    if let Some(key) = arguments.keys().find(|key| !defaults.contains_key(*key)) {
        let own: Vec<&str> = defaults.keys().map(String::as_str).collect();
        let others = ["kind", "name", "params", "loss", "frequency", "group"];
        let meant = suggest::closest(key, own.iter().copied().chain(others));
        let meant = meant.map(|meant| format!("; did you mean \"{meant}\"?")).unwrap_or_default();
        let problem = format!("is no argument of {kind}, which takes {}{meant}", own.join(", "));
        return Err(Mistake { key: key.clone(), problem });
    }
    match deserialize::<A>(&arguments.into()) {
        Ok(algorithm) => Ok(Box::new(algorithm)),
        Err((key, problem)) => Err(Mistake { key, problem: problem.message }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_arguments_that_torch_refuses() {
        for (table, key) in [
            ("kind = 'sgd'\nmomentum = 0.9\nnesterov = true", None),
            ("params = 'a.*'\ngroup = { params = '*.bias', lr = 0 }", None),
            ("kind = 'muon'\nmomentum = 0.9\ngroup = { params = '*', kind = 'adamw' }", None),
            ("kind = 'lion'", Some("kind")),
            ("kind = 'sgd'\nbetas = [0.9, 0.99]", Some("betas")),
            ("kind = 'adam'\nmomentum = 0.9", Some("momentum")),
            ("kind = 'sgd'\nnesterov = true", Some("nesterov")),
            ("kind = 'muon'\nns_steps = 100", Some("ns_steps")),
            ("kind = 'muon'\nadjust_lr_fn = 'rms'", Some("adjust_lr_fn")),
            ("betas = [0.9, 1.0]", Some("betas")),
            ("weight_decay = -1", Some("weight_decay")),
            ("lr = nan", Some("lr")),
            ("lr = 'high'", Some("lr")),
            ("group = [{ lr = 1 }]", Some("group.0.params")),
            ("group = [{ params = ['*'], momentum = 0.5 }]", Some("group.0.momentum")),
        ] {
            let mistake = check_optimizer(&toml::from_str(table).unwrap()).err();
            assert_eq!(mistake.map(|mistake| mistake.key).as_deref(), key, "{table}");
        }
    }
}
