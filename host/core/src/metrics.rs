//! Weighted means by name, in memory that does not grow with the number of steps.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Numbers by name.
pub type Metrics = BTreeMap<String, f64>;

/// The numerator and the denominator of a weighted mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sum {
    /// Each value times its weight, added up.
    #[serde(with = "number")]
    pub total: f64,
    /// The weights, added up.
    #[serde(with = "number")]
    pub weight: f64,
}

/// Weighted sums by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sums(BTreeMap<String, Sum>);

impl Sums {
    /// Adds one value. Without weight it counts for nothing, even if it is NaN.
    pub fn add(&mut self, name: &str, value: f64, weight: f64) {
        self.add_sum(name, Sum { total: value * weight, weight });
    }

    /// Adds values that are already summed.
    pub fn add_sum(&mut self, name: &str, sum: Sum) {
        if sum.weight == 0.0 {
            return;
        }
        match self.0.get_mut(name) {
            Some(existing) => {
                existing.total += sum.total;
                existing.weight += sum.weight;
            }
            None => drop(self.0.insert(name.to_owned(), sum)),
        }
    }

    /// Adds all of `other`, name by name.
    pub fn merge(&mut self, other: &Self) {
        for (name, sum) in other.iter() {
            self.add_sum(name, sum);
        }
    }

    /// The sum of that name.
    pub fn get(&self, name: &str) -> Option<Sum> {
        self.0.get(name).copied()
    }

    /// Each name with its sum, in the order of names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Sum)> {
        self.0.iter().map(|(name, sum)| (name.as_str(), *sum))
    }

    /// Each name with its mean, in the order of names.
    pub fn means(&self) -> impl Iterator<Item = (&str, f64)> {
        self.iter().map(|(name, sum)| (name, sum.total / sum.weight))
    }

    /// Whether nothing was added.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// An `f64` in JSON, where non-finite values are the strings "NaN", "Infinity" and "-Infinity".
pub mod number {
    use serde::de::{self, Deserializer, Visitor};
    use serde::{Deserialize, Serialize, Serializer};

    /// A number in that form, for use inside collections.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub struct Number(#[serde(with = "super::number")] pub f64);

    /// Writes `value`, for `#[serde(with)]`.
    pub fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        match *value {
            f64::INFINITY => serializer.serialize_str("Infinity"),
            f64::NEG_INFINITY => serializer.serialize_str("-Infinity"),
            value if value.is_nan() => serializer.serialize_str("NaN"),
            value => serializer.serialize_f64(value),
        }
    }

    /// Reads a value, for `#[serde(with)]`.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        deserializer.deserialize_any(AnyNumber)
    }

    struct AnyNumber;

    impl Visitor<'_> for AnyNumber {
        type Value = f64;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a number, \"NaN\", \"Infinity\" or \"-Infinity\"")
        }

        fn visit_f64<E>(self, value: f64) -> Result<f64, E> {
            Ok(value)
        }

        fn visit_i64<E>(self, value: i64) -> Result<f64, E> {
            Ok(value as f64)
        }

        fn visit_u64<E>(self, value: u64) -> Result<f64, E> {
            Ok(value as f64)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<f64, E> {
            match text {
                "NaN" => Ok(f64::NAN),
                "Infinity" => Ok(f64::INFINITY),
                "-Infinity" => Ok(f64::NEG_INFINITY),
                _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
            }
        }
    }
}

/// [`Metrics`] in JSON, with each value in the form of [`number`].
pub mod numbers {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serializer};

    use super::{Metrics, number::Number};

    /// Writes `metrics`, for `#[serde(with)]`.
    pub fn serialize<S: Serializer>(metrics: &Metrics, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(metrics.iter().map(|(name, value)| (name, Number(*value))))
    }

    /// Reads metrics, for `#[serde(with)]`.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Metrics, D::Error> {
        let read = BTreeMap::<String, Number>::deserialize(deserializer)?;
        Ok(read.into_iter().map(|(name, value)| (name, value.0)).collect())
    }
}
