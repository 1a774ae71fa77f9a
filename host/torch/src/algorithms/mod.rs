//! The optimizers' algorithms. To add one, write its file and list it in [`KINDS`].

mod adam;
mod muon;
mod sgd;

use anyhow::Result;
use roundpen_core::config::{
    Checked, GroupConfig, Mistake, OptimizerConfig, deserialize, require, within,
};
use roundpen_core::metrics::Metrics;
use roundpen_core::suggest;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::Tensor;

type Make = fn(&str, toml::Table) -> Result<Box<dyn Algorithm>, Mistake>;

const KINDS: &[(&str, Make)] = &[
    ("sgd", make::<sgd::Sgd>),
    ("adam", make::<adam::Adam<false>>),
    ("adamw", make::<adam::Adam<true>>),
    ("muon", make::<muon::Muon>),
];

/// An algorithm with its arguments. Its fields are the run file's keys, with torch's defaults.
pub(crate) trait Algorithm {
    /// Finds a value that is wrong although its type is right, [`Algorithm::rates`] apart.
    fn check(&self) -> Checked;

    /// The arguments that schedulers can change, as the run file gives them.
    fn rates(&self) -> Rates;

    /// torch's names for the tensors that it may keep for each parameter. They begin as zeros.
    fn state_names(&self) -> &'static [&'static str];

    /// How many of [`Algorithm::state_names`], from the first, an update needs.
    fn state_count(&self, _rates: Rates) -> usize {
        self.state_names().len()
    }

    /// Whether it keeps [`Slot::step`].
    fn counts_steps(&self) -> bool {
        false
    }

    /// Whether it works on whole matrices, and so on no other parameter and on no shard.
    fn needs_matrices(&self) -> bool {
        false
    }

    /// Makes one update, without waiting for the device.
    fn update(&self, update: &Update<'_>) -> Result<()>;
}

/// The arguments that schedulers can change.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rates {
    pub lr: f64,
    /// Or Adam's first beta.
    pub momentum: f64,
    pub weight_decay: f64,
}

impl Rates {
    fn named(&mut self) -> [(&'static str, &mut f64); 3] {
        let Self { lr, momentum, weight_decay } = self;
        [("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)]
    }

    pub fn values(mut self) -> Metrics {
        self.named().map(|(name, value)| (name.into(), *value)).into()
    }

    pub fn update_from(&mut self, values: &Metrics) {
        for (name, own) in self.named() {
            *own = values.get(name).copied().unwrap_or(*own);
        }
    }
}

/// One update of parameters that share their group and their type.
pub(crate) struct Update<'a> {
    pub slots: Vec<Slot<'a>>,
    pub rates: Rates,
    /// Whether their state is new.
    pub is_first: bool,
    /// What the gradients are yet to be divided by.
    pub divisor: Option<&'a Tensor>,
    /// 1 if the update must be skipped, and otherwise 0. It stays on the device.
    pub found_inf: &'a Tensor,
}

/// A parameter. Its gradient and its state are dense, and laid out like it.
pub(crate) struct Slot<'a> {
    pub parameter: &'a Tensor,
    pub gradient: &'a Tensor,
    /// Its count of updates.
    pub step: &'a Tensor,
    pub state: &'a [Tensor],
}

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

fn not_negative(key: &str, value: f64) -> Checked {
    require(value.is_finite() && value >= 0.0, key, format!("is {value}; give 0 or more"))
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
