//! `[[optimizer]]`.

use serde::de::{MapAccess, SeqAccess, Visitor, value};
use serde::{Deserialize, Deserializer, Serialize};

/// One optimizer. The engine knows the kinds, and checks their arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OptimizerConfig {
    /// The algorithm, or [`OptimizerConfig::PYTHON`].
    pub kind: String,
    /// What schedulers and metrics call it. Once loaded: unique, and by default its kind.
    pub name: String,
    /// Patterns of its parameters. Without any, it has those that no other optimizer names.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "one_or_many")]
    pub params: Vec<String>,
    /// The model's output that it minimises; by default `loss`.
    pub loss: Option<String>,
    /// It runs at every nth step.
    pub frequency: Option<u64>,
    /// The algorithm's arguments, such as `lr`, with torch's names and defaults.
    #[serde(flatten)]
    pub arguments: toml::Table,
    /// Parameters with settings of their own. Each is in the first group that names it.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "one_or_many")]
    pub group: Vec<GroupConfig>,
}

impl Default for OptimizerConfig {
    fn default() -> Self {
        Self {
            kind: "adamw".into(),
            name: String::new(),
            params: Vec::new(),
            loss: None,
            frequency: None,
            arguments: toml::Table::new(),
            group: Vec::new(),
        }
    }
}

/// `[[optimizer.group]]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupConfig {
    /// The `GROUP` of `lr/GROUP`; by default `OPTIMIZER-N`, counting from 1.
    pub name: Option<String>,
    /// Patterns of its parameters.
    #[serde(deserialize_with = "one_or_many")]
    pub params: Vec<String>,
    /// Its algorithm, if that is not the optimizer's.
    pub kind: Option<String>,
    /// The arguments that differ from the optimizer's.
    #[serde(flatten)]
    pub arguments: toml::Table,
}

impl OptimizerConfig {
    /// The kind of an optimizer that is defined in Python.
    pub const PYTHON: &str = "python";

    /// The name of the output that it minimises.
    pub fn loss(&self) -> &str {
        self.loss.as_deref().unwrap_or("loss")
    }

    /// The kind and the arguments of `group`. One of another kind inherits only the arguments that
    /// mean the same for all kinds.
    pub fn of_group<'a>(&'a self, group: &'a GroupConfig) -> (&'a str, toml::Table) {
        let kind = group.kind.as_ref().unwrap_or(&self.kind);
        let mut arguments = self.arguments.clone();
        arguments.retain(|key, _| {
            *kind == self.kind || ["lr", "weight_decay", "maximize"].contains(&key)
        });
        arguments.extend(group.arguments.clone());
        (kind, arguments)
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
