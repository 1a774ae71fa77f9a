//! `[[optimizer]]`.

use serde::de::{MapAccess, SeqAccess, Visitor, value};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Checked, require, within};

/// One optimizer, with torch's argument names. What is unset has torch's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OptimizerConfig {
    /// The algorithm.
    pub kind: OptimizerKind,
    /// What schedulers and metrics call it. Once loaded: unique, and by default its kind.
    pub name: String,
    /// Patterns of its parameters. Without any, it has those that no other optimizer names.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "one_or_many")]
    pub params: Vec<String>,
    /// The model's output that it minimises; by default `loss`.
    pub loss: Option<String>,
    /// It runs at every nth step.
    pub frequency: Option<u64>,
    /// The learning rate.
    pub lr: Option<f64>,
    /// Decoupled for AdamW, and added to the gradient otherwise.
    pub weight_decay: Option<f64>,
    /// Whether it maximises the loss instead.
    pub maximize: Option<bool>,
    /// SGD.
    pub momentum: Option<f64>,
    /// SGD.
    pub dampening: Option<f64>,
    /// SGD.
    pub nesterov: Option<bool>,
    /// Adam and AdamW.
    pub betas: Option<[f64; 2]>,
    /// Adam and AdamW.
    pub eps: Option<f64>,
    /// Adam and AdamW.
    pub amsgrad: Option<bool>,
    /// Parameters with settings of their own. Each is in the first group that names it.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "one_or_many")]
    pub group: Vec<GroupConfig>,
}

/// `[[optimizer.group]]`. What is unset is the optimizer's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct GroupConfig {
    /// The `GROUP` of `lr/GROUP`; by default `OPTIMIZER-N`, counting from 1.
    pub name: Option<String>,
    /// Patterns of its parameters.
    #[serde(deserialize_with = "one_or_many")]
    pub params: Vec<String>,
    pub lr: Option<f64>,
    pub weight_decay: Option<f64>,
    pub momentum: Option<f64>,
    pub betas: Option<[f64; 2]>,
    pub eps: Option<f64>,
}

/// The settings of one parameter group, with every default filled in.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct GroupSettings {
    pub lr: f64,
    pub weight_decay: f64,
    /// SGD's momentum, or Adam's first beta.
    pub momentum: f64,
    pub beta2: f64,
    pub eps: f64,
    pub dampening: f64,
    pub nesterov: bool,
    pub amsgrad: bool,
    pub maximize: bool,
}

impl OptimizerConfig {
    /// The name of the output that it minimises.
    pub fn loss(&self) -> &str {
        self.loss.as_deref().unwrap_or("loss")
    }

    /// The settings of `group`; an empty group has the optimizer's own.
    pub fn settings(&self, group: &GroupConfig) -> GroupSettings {
        let [beta1, beta2] = group.betas.or(self.betas).unwrap_or([0.9, 0.999]);
        let (momentum, weight_decay) = match self.kind {
            OptimizerKind::Sgd => (group.momentum.or(self.momentum).unwrap_or(0.0), 0.0),
            OptimizerKind::Adam | OptimizerKind::Python => (beta1, 0.0),
            OptimizerKind::AdamW => (beta1, 0.01),
        };
        GroupSettings {
            lr: group.lr.or(self.lr).unwrap_or(1e-3),
            weight_decay: group.weight_decay.or(self.weight_decay).unwrap_or(weight_decay),
            momentum,
            beta2,
            eps: group.eps.or(self.eps).unwrap_or(1e-8),
            dampening: self.dampening.unwrap_or(0.0),
            nesterov: self.nesterov.unwrap_or(false),
            amsgrad: self.amsgrad.unwrap_or(false),
            maximize: self.maximize.unwrap_or(false),
        }
    }

    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        require(self.frequency != Some(0), "frequency", "is 0; give 1 or more")?;
        self.check_group(&GroupConfig::default())?;
        for (i, group) in self.group.iter().enumerate() {
            let problem = "is missing; give patterns of parameter names, such as [\"*.bias\"]";
            let named = require(!group.params.is_empty(), "params", problem);
            within(&format!("group.{i}"), named.and_then(|()| self.check_group(group)))?;
        }
        Ok(())
    }

    fn check_group(&self, group: &GroupConfig) -> Checked {
        let is_sgd = self.kind == OptimizerKind::Sgd;
        let own = if is_sgd { "momentum, dampening, nesterov" } else { "betas, eps, amsgrad" };
        for (key, is_set, is_sgds) in [
            ("momentum", group.momentum.or(self.momentum).is_some(), true),
            ("dampening", self.dampening.is_some(), true),
            ("nesterov", self.nesterov.is_some(), true),
            ("betas", group.betas.or(self.betas).is_some(), false),
            ("eps", group.eps.or(self.eps).is_some(), false),
            ("amsgrad", self.amsgrad.is_some(), false),
        ] {
            let kind = self.kind.name();
            let problem =
                format!("is no argument of {kind}, which takes lr, weight_decay, maximize, {own}");
            require(!is_set || is_sgds == is_sgd, key, problem)?;
        }
        let settings = self.settings(group);
        let GroupSettings { momentum, beta2, dampening, .. } = settings;
        let problem = format!("is [{momentum}, {beta2}]; give two numbers from 0 to below 1");
        let are_betas = [momentum, beta2].iter().all(|beta| (0.0..1.0).contains(beta));
        require(is_sgd || are_betas, "betas", problem)?;
        for (key, value) in [
            ("lr", settings.lr),
            ("weight_decay", settings.weight_decay),
            ("momentum", momentum),
            ("dampening", dampening),
            ("eps", settings.eps),
        ] {
            require(value.is_finite() && value >= 0.0, key, format!("is {value}; give 0 or more"))?;
        }
        require(
            !settings.nesterov || (momentum > 0.0 && dampening == 0.0),
            "nesterov",
            "needs a momentum above 0, and no dampening",
        )
    }
}

/// An optimizer's algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum OptimizerKind {
    Sgd,
    Adam,
    #[default]
    AdamW,
    /// One that a Python program or model brings.
    Python,
}

impl OptimizerKind {
    /// Its name in a run file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sgd => "sgd",
            Self::Adam => "adam",
            Self::AdamW => "adamw",
            Self::Python => "python",
        }
    }
}

/// Reads a list, or one string or table in its place.
pub fn one_or_many<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    struct OneOrMany<T>(std::marker::PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list")
        }

        fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            Ok(vec![T::deserialize(value::StrDeserializer::new(text))?])
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
            Ok(vec![T::deserialize(value::MapAccessDeserializer::new(table))?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
            Vec::deserialize(value::SeqAccessDeserializer::new(list))
        }
    }

    deserializer.deserialize_any(OneOrMany(std::marker::PhantomData))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_arguments_that_torch_refuses() {
        for (table, key) in [
            ("kind = 'sgd'\nmomentum = 0.9\nnesterov = true", None),
            ("params = 'a.*'\ngroup = { params = '*.bias', lr = 0 }", None),
            ("kind = 'sgd'\nbetas = [0.9, 0.99]", Some("betas")),
            ("kind = 'adam'\nmomentum = 0.9", Some("momentum")),
            ("kind = 'sgd'\nnesterov = true", Some("nesterov")),
            ("betas = [0.9, 1.0]", Some("betas")),
            ("weight_decay = -1", Some("weight_decay")),
            ("lr = nan", Some("lr")),
            ("group = [{ lr = 1 }]", Some("group.0.params")),
            ("group = [{ params = ['*'], momentum = 0.5 }]", Some("group.0.momentum")),
        ] {
            let mistake = toml::from_str::<OptimizerConfig>(table).unwrap().check().err();
            assert_eq!(mistake.map(|mistake| mistake.key).as_deref(), key, "{table}");
        }
    }
}
