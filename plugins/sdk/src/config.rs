//! Reads a run file's `config` table into a type, and says which key is wrong and why.

use std::fmt::{self, Display};

use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer, SeqDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor,
};
use serde_json::Value;

/// Reads `value` as a `T`. Unlike plain serde, it refuses keys that a struct lacks, at any depth,
/// and suggests the key that was meant.
///
/// The SDK does this for a plugin's own type. Call it yourself where one key decides what the
/// others are: serde's `flatten` and tagged enums hide their keys from this check.
pub fn parse<T: DeserializeOwned>(value: &Value) -> crate::Result<T> {
    Ok(T::deserialize(Strict { value, path: String::new() })?)
}

/// The first required key of `T` that `table` lacks.
pub(crate) fn missing_key<T: DeserializeOwned>(
    table: &serde_json::Map<String, Value>,
) -> Option<&'static str> {
    let problem = T::deserialize(Strict { value: &table.clone().into(), path: String::new() });
    problem.err().filter(|problem| problem.path.as_deref() == Some(""))?.missing
}

/// The end of a message about an unknown `name`: `did you mean "b"? Known: a, b`.
pub fn hint<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let name = name.to_lowercase();
    let closest = known
        .iter()
        .map(|candidate| (strsim::jaro_winkler(&name, &candidate.to_lowercase()), candidate))
        .filter(|(similarity, _)| *similarity > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match closest {
        _ if known.is_empty() => "there are none".into(),
        Some((_, meant)) => format!("did you mean \"{meant}\"? Known: {}", known.join(", ")),
        None => format!("known: {}", known.join(", ")),
    }
}

#[derive(Debug)]
struct ConfigError {
    /// The key that is wrong, set by the innermost value that saw the error.
    path: Option<String>,
    message: String,
    missing: Option<&'static str>,
}

impl Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.as_deref() {
            None | Some("") => f.write_str(&self.message),
            Some(path) => write!(f, "{path}: {}", self.message),
        }
    }
}

impl std::error::Error for ConfigError {}

impl de::Error for ConfigError {
    fn custom<T: Display>(message: T) -> Self {
        Self { path: None, message: message.to_string(), missing: None }
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown key \"{key}\"; {}", hint(key, known.iter().copied())))
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown value \"{name}\"; {}", hint(name, known.iter().copied())))
    }

    fn missing_field(key: &'static str) -> Self {
        Self { missing: Some(key), ..Self::custom(format!("the key \"{key}\" is missing")) }
    }
}

#[derive(Clone)]
struct Strict<'a> {
    value: &'a Value,
    path: String,
}

impl<'a> Strict<'a> {
    fn with_path<T>(&self, result: Result<T, ConfigError>) -> Result<T, ConfigError> {
        result.map_err(|problem| ConfigError {
            path: problem.path.or_else(|| Some(self.path.clone())),
            ..problem
        })
    }

    fn refuse_keys_outside(&self, known: &'static [&'static str]) -> Result<(), ConfigError> {
        let mut keys = self.value.as_object().into_iter().flat_map(|table| table.keys());
        match keys.find(|key| !known.contains(&key.as_str())) {
            Some(key) => self.with_path(Err(de::Error::unknown_field(key, known))),
            None => Ok(()),
        }
    }

    fn entries(&self, table: &'a serde_json::Map<String, Value>) -> Entries<'a> {
        let prefix = if self.path.is_empty() { String::new() } else { format!("{}.", self.path) };
        Entries { rest: table.iter(), prefix, next: None }
    }
}

struct Entries<'a> {
    rest: serde_json::map::Iter<'a>,
    prefix: String,
    next: Option<Strict<'a>>,
}

impl<'a> MapAccess<'a> for Entries<'a> {
    type Error = ConfigError;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ConfigError> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.next = Some(Strict { value, path: format!("{}{key}", self.prefix) });
        seed.deserialize(BorrowedStrDeserializer::new(key)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, ConfigError> {
        let value = self.next.take().ok_or_else(|| de::Error::custom("a value before its key"))?;
        // `untagged` and `try_from` raise their errors after the value has been read.
        value.with_path(seed.deserialize(value.clone()))
    }
}

impl<'a> IntoDeserializer<'a, ConfigError> for Strict<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'a> Deserializer<'a> for Strict<'a> {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        self.with_path(match self.value {
            Value::Array(items) => {
                let items = items.iter().enumerate().map(|(index, value)| Strict {
                    value,
                    path: format!("{}[{index}]", self.path),
                });
                SeqDeserializer::new(items).deserialize_any(visitor)
            }
            Value::Object(table) => visitor.visit_map(self.entries(table)),
            plain => plain.deserialize_any(visitor).map_err(de::Error::custom),
        })
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        self.refuse_keys_outside(&[])?;
        visitor.visit_unit()
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        self.refuse_keys_outside(fields)?;
        self.deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        self.with_path(match self.value {
            Value::String(name) => visitor.visit_enum(BorrowedStrDeserializer::new(name)),
            Value::Object(table) if table.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(self.entries(table)))
            }
            other => Err(de::Error::custom(format!("{other} is no name; write one in quotes"))),
        })
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
        unit seq tuple tuple_struct map identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Mode {
        #[default]
        Min,
        Max,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    struct Rule {
        patience: u32,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    struct Settings {
        monitor: String,
        #[serde(default)]
        mode: Mode,
        delta: Option<f64>,
        #[serde(default)]
        rules: Vec<Rule>,
    }

    #[test]
    fn reads_defaults_and_takes_an_integer_for_a_float() {
        let read: Settings = parse(&json!({"monitor": "a", "delta": 1, "mode": "max"})).unwrap();
        let (monitor, mode, delta) = ("a".into(), Mode::Max, Some(1.0));
        assert_eq!(read, Settings { monitor, mode, delta, rules: vec![] });
    }

    #[test]
    fn names_the_key_and_the_fix() {
        for (config, message) in [
            (json!({}), "the key \"monitor\" is missing"),
            (json!({"monitr": "a"}), "unknown key \"monitr\"; did you mean \"monitor\"?"),
            (json!({"mode": "maxi"}), "mode: unknown value \"maxi\"; did you mean \"max\"?"),
            (json!({"mode": 1}), "mode: 1 is no name"),
            (json!({"delta": "x"}), "delta: invalid type: string \"x\""),
            (json!({"rules": [{"patience": -1}]}), "rules[0].patience: invalid value"),
            (json!({"rules": [{"patients": 1}]}), "rules[0]: unknown key \"patients\""),
        ] {
            let error = parse::<Settings>(&config).unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn a_unit_struct_takes_no_key() {
        #[derive(Debug, Deserialize)]
        struct Bare;
        parse::<Bare>(&json!({})).unwrap();
        let error = parse::<Bare>(&json!({"a": 1})).unwrap_err();
        assert_eq!(error.to_string(), "unknown key \"a\"; there are none");
    }
}
