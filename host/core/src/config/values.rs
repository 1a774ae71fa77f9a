//! Values that several tables use: durations, sizes, and counts or fractions.

use std::fmt;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A duration: seconds as a number, `"1h 30m"`, or Lightning's `"DD:HH:MM:SS"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seconds(pub Duration);

impl Seconds {
    fn parse(text: &str) -> Option<Duration> {
        if !text.contains(':') {
            return humantime::parse_duration(text).ok();
        }
        let parts: Vec<u32> = text.split(':').map(|p| p.parse().ok()).collect::<Option<_>>()?;
        let seconds = parts.iter().rev().zip([1, 60, 3600, 86_400]).map(|(&n, s)| u64::from(n) * s);
        matches!(parts.len(), 3 | 4).then(|| Duration::from_secs(seconds.sum()))
    }
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);
        let value = toml::Value::deserialize(deserializer)?;
        let duration = match &value {
            toml::Value::Integer(n) => u64::try_from(*n).ok().map(Duration::from_secs),
            toml::Value::Float(x) => Duration::try_from_secs_f64(*x).ok(),
            toml::Value::String(text) => Self::parse(text),
            _ => None,
        };
        duration.filter(|d| *d <= TEN_YEARS).map(Self).ok_or_else(|| {
            D::Error::custom(format!(
                "{value} is no duration; write \"90s\", \"1h 30m\" or \"DD:HH:MM:SS\""
            ))
        })
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl Serialize for Seconds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A size: bytes as a number, or `"256MiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(deserializer)?;
        let bytes = match &value {
            toml::Value::Integer(n) => u64::try_from(*n).ok(),
            toml::Value::String(text) => text.parse().ok().map(|bytesize::ByteSize(n)| n),
            _ => None,
        };
        bytes.filter(|&n| i64::try_from(n).is_ok()).map(Self).ok_or_else(|| {
            D::Error::custom(format!("{value} is no size; write \"256MiB\" or a number of bytes"))
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bytesize::ByteSize(self.0).fmt(f)
    }
}

/// Some of a dataset's batches: `1` is a count and `1.0` a fraction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Amount {
    /// That many.
    Count(u64),
    /// That share, from 0 to 1.
    Fraction(f64),
}

impl Amount {
    /// The whole dataset.
    pub const ALL: Self = Self::Fraction(1.0);

    /// How many of `total` this is, rounded down; a count may be more than `total`.
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Count(count) => count,
            // In binary, 0.29 times 100 falls just short of 29.
            Self::Fraction(share) => (share * total as f64 * (1.0 + 4.0 * f64::EPSILON)) as u64,
        }
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::Integer(count) if count >= 0 => Ok(Self::Count(count.unsigned_abs())),
            toml::Value::Float(share) if (0.0..=1.0).contains(&share) => Ok(Self::Fraction(share)),
            value => Err(D::Error::custom(format!(
                "{value} is neither a count of batches, such as 100, nor a fraction from 0.0 to 1.0"
            ))),
        }
    }
}

/// For leaving a setting out of what is stored and compared while it has its default.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
