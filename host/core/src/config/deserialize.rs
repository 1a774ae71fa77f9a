//! Deserializes settings from a TOML value, with errors in the user's terms.
//!
//! The `toml` crate's own deserializer gives only finished sentences about Rust types. This one
//! words each error where its parts are still known, and lets one table stand for a list of them.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};
use serde_path_to_error::Segment;
use toml::{Table, Value};

use crate::suggest;

/// The settings in `value`, or the dotted key of the first that is wrong.
pub fn deserialize<T: de::DeserializeOwned>(value: &Value) -> Result<T, (String, Problem)> {
    serde_path_to_error::deserialize(Setting(value)).map_err(|error| {
        let parts = error.path().iter().map(|segment| match segment {
            Segment::Seq { index } => index.to_string(),
            other => other.to_string(),
        });
        (parts.collect::<Vec<_>>().join("."), error.into_inner())
    })
}

/// What is wrong with a setting, worded to follow its key.
#[derive(Debug)]
pub struct Problem {
    /// The rest of the sentence, such as `is a list; give a number`.
    pub message: String,
    /// Whether the fault is only that the value is not a string.
    pub needs_string: bool,
}

impl Problem {
    fn new(message: String) -> Self {
        Self { message, needs_string: false }
    }

    fn mismatch(found: &Value, expected: &str) -> Self {
        let found = match found {
            Value::Table(_) => "a table".into(),
            Value::Array(_) => "a list".into(),
            scalar => format!("{} {scalar}", scalar.type_str()),
        };
        Self { message: format!("is {found}; give {expected}"), needs_string: expected == STRING }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}

impl de::Error for Problem {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(format!("is wrong: {message}"))
    }

    fn invalid_type(found: de::Unexpected, expected: &dyn de::Expected) -> Self {
        Self::new(format!("is {found}; give {expected}"))
    }

    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("is an unknown key; {}", suggest::hint(name, known.iter().copied())))
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("cannot be \"{name}\"; {}", suggest::hint(name, known.iter().copied())))
    }

    fn missing_field(name: &'static str) -> Self {
        Self::new(format!("needs the key {name}"))
    }
}

const STRING: &str = "a string, in quotes";
type Names = &'static [&'static str];
type Visited<'de, V> = Result<<V as Visitor<'de>>::Value, Problem>;

/// A value of the run file, as a deserializer.
#[derive(Clone, Copy)]
struct Setting<'a>(&'a Value);

impl IntoDeserializer<'_, Problem> for Setting<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn entries<'de>(table: &Table) -> impl de::MapAccess<'de, Error = Problem> {
    MapDeserializer::new(table.iter().map(|(key, value)| (key.as_str(), Setting(value))))
}

/// Defines the methods for types without parts, and what the user is asked to give for each.
macro_rules! scalars {
    ($($expected:expr => $($method:ident)+;)+) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Visited<'de, V> {
            self.deserialize_any(visitor).map_err(|_| Problem::mismatch(self.0, $expected))
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Setting<'_> {
    type Error = Problem;

    scalars! {
        "true or false" => deserialize_bool;
        "a whole number, 0 or more" => deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64;
        "a whole number" => deserialize_i32 deserialize_i64;
        "a number" => deserialize_f32 deserialize_f64;
        "one character, in quotes" => deserialize_char;
        STRING => deserialize_string;
    }

    serde::forward_to_deserialize_any! {
        i8 i16 str bytes byte_buf unit unit_struct tuple_struct identifier ignored_any
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Visited<'de, V> {
        match self.0 {
            Value::Boolean(value) => visitor.visit_bool(*value),
            Value::Integer(value) => visitor.visit_i64(*value),
            Value::Float(value) => visitor.visit_f64(*value),
            Value::String(value) => visitor.visit_str(value),
            Value::Datetime(value) => visitor.visit_string(value.to_string()),
            Value::Array(_) => self.deserialize_seq(visitor),
            Value::Table(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Visited<'de, V> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Visited<'de, V> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Visited<'de, V> {
        let items = match self.0 {
            Value::Array(items) => items,
            Value::Table(_) => std::slice::from_ref(self.0),
            other => return Err(Problem::mismatch(other, "a list, in [ ]")),
        };
        SeqDeserializer::new(items.iter().map(Setting)).deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Visited<'de, V> {
        match self.0 {
            Value::Array(items) if items.len() == length => self.deserialize_seq(visitor),
            other => Err(Problem::mismatch(other, &format!("a list of {length} values, in [ ]"))),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Visited<'de, V> {
        let table = self.0.as_table().ok_or_else(|| Problem::mismatch(self.0, "a table, in { }"));
        visitor.visit_map(entries(table?))
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: Names, visitor: V) -> Visited<'de, V> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: Names, visitor: V) -> Visited<'de, V> {
        match self.0 {
            Value::String(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            Value::Table(table) if table.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(entries(table)))
            }
            other => Err(Problem::mismatch(other, STRING)),
        }
    }
}
