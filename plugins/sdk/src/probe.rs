//! Finds the settings of a config type, by watching what its `Deserialize` asks for.

use std::fmt::{self, Display};
use std::iter::once;

use serde::de::value::MapDeserializer;
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::{Map, Value, json};

use crate::config;

/// Each field of `T` with its type, or `None` if `T` is no plain struct.
pub(crate) fn settings<T: DeserializeOwned>() -> Option<Vec<Value>> {
    let Err(Requested::Struct(fields)) = T::deserialize(Probe) else { return None };
    let requested = |field: &str| T::deserialize(MapDeserializer::new(once((field, Probe)))).err();
    let types: Vec<Requested> =
        fields.iter().map(|field| requested(field).unwrap_or(Requested::Any)).collect();

    // Serde names one missing key at a time, so fill each in to learn of the next.
    let mut required = Map::new();
    while let Some(key) = config::missing_key::<T>(&required)
        && let Some(index) = fields.iter().position(|field| *field == key)
        && required.insert(key.into(), types[index].sample()).is_none()
    {}

    let settings = fields.iter().zip(&types).map(|(&name, requested)| {
        json!({ "name": name, "type": requested.to_string(), "required": required.contains_key(name) })
    });
    Some(settings.collect())
}

/// A deserializer that has no data, and fails with what it was asked for.
struct Probe;

#[derive(Debug)]
enum Requested {
    Any,
    Plain(&'static str),
    Struct(&'static [&'static str]),
    Enum(&'static [&'static str]),
}

impl Requested {
    fn sample(&self) -> Value {
        match self {
            Self::Plain("boolean") => json!(false),
            Self::Plain("string") => json!(""),
            Self::Plain("list") => json!([]),
            Self::Plain("table") | Self::Struct(_) => json!({}),
            Self::Enum(names) => json!(names.first()),
            Self::Plain(_) | Self::Any => json!(1),
        }
    }
}

impl Display for Requested {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::Plain(name) => f.write_str(name),
            Self::Struct(_) => f.write_str("table"),
            Self::Enum(names) => write!(f, "\"{}\"", names.join("\" | \"")),
        }
    }
}

impl std::error::Error for Requested {}

impl de::Error for Requested {
    fn custom<T: Display>(_: T) -> Self {
        Self::Any
    }
}

impl IntoDeserializer<'_, Requested> for Probe {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! plain {
    ($($name:literal: $($method:ident)*;)*) => {$($(
        fn $method<V: Visitor<'a>>(self, _: V) -> Result<V::Value, Requested> {
            Err(Requested::Plain($name))
        }
    )*)*};
}

impl<'a> Deserializer<'a> for Probe {
    type Error = Requested;

    plain! {
        "boolean": deserialize_bool;
        "integer": deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64;
        "integer": deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64;
        "number": deserialize_f32 deserialize_f64;
        "string": deserialize_char deserialize_str deserialize_string;
        "list": deserialize_seq;
        "table": deserialize_map;
    }

    fn deserialize_any<V: Visitor<'a>>(self, _: V) -> Result<V::Value, Requested> {
        Err(Requested::Any)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Requested> {
        visitor.visit_some(self)
    }

    fn deserialize_unit_struct<V: Visitor<'a>>(self, _: &str, _: V) -> Result<V::Value, Requested> {
        Err(Requested::Struct(&[]))
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, Requested> {
        Err(Requested::Struct(fields))
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, Requested> {
        Err(Requested::Enum(variants))
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bytes byte_buf unit newtype_struct tuple tuple_struct identifier ignored_any
    }
}
