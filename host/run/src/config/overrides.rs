//! `--set KEY=VALUE`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use toml::de::DeValue;
use toml::{Table, Value};

use super::limits::{DEEPEST, is_deeper, shortened};

/// One change to a run file. The key is dotted, and picks from a list by position or name:
/// `optimizer.0.lr`, `hook.early-stopping.config.patience`, or `optimizer.lr` where there is one.
#[derive(Clone, Debug, PartialEq)]
pub struct Override {
    key: String,
    value: Value,
    /// The value as it was typed.
    text: String,
}

impl FromStr for Override {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) = text.split_once('=').with_context(|| {
            format!("--set {}: write KEY=VALUE, as in seed=1", shortened(text, 80))
        })?;
        let (key, value) = (key.trim(), value.trim());
        let (shown, parts) = (shortened(key, 80), key.split('.').count());
        ensure!(
            parts <= DEEPEST,
            "--set {shown}: the key has {parts} parts; the limit is {DEEPEST}"
        );
        ensure!(key.split('.').all(|part| !part.is_empty()), "--set: \"{shown}\" is no key");
        ensure!(
            !DeValue::parse(value).is_ok_and(|value| is_deeper(value.get_ref(), DEEPEST)),
            "--set {shown}: the value is nested deeper than the limit of {DEEPEST}"
        );
        // A shell takes the quotes off a string, so text that is not valid TOML is a string.
        let (text, value) = (value.into(), value.parse().unwrap_or_else(|_| value.into()));
        Ok(Self { key: key.into(), value, text })
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--set {}", shortened(&self.key, 120))
    }
}

impl Override {
    /// Sets `key` to what `value` is in TOML.
    pub fn new(key: &str, value: impl serde::Serialize) -> Result<Self> {
        let value = Value::try_from(value).with_context(|| format!("{key} needs a TOML value"))?;
        format!("{key}={value}").parse()
    }

    /// What was typed, if that was read as a number or a boolean.
    pub(super) fn bare_text(&self) -> Option<&str> {
        let is_bare = matches!(self.value, Value::Integer(_) | Value::Float(_) | Value::Boolean(_));
        is_bare.then_some(self.text.as_str())
    }

    pub(super) fn apply(&self, root: &mut Value) -> Result<()> {
        let mut value = root;
        for part in self.key.split('.') {
            value = enter(value, part).with_context(|| self.to_string())?;
        }
        *value = self.value.clone();
        Ok(())
    }

    /// Whether the setting at `key` comes from this change.
    pub(super) fn covers(&self, key: &str) -> bool {
        fn words(key: &str) -> Vec<&str> {
            key.split('.').filter(|part| part.parse::<usize>().is_err()).collect()
        }
        words(key).starts_with(&words(&self.key))
    }
}

/// The child `part` of `value`, which is created if it is missing.
fn enter<'a>(value: &'a mut Value, part: &str) -> Result<&'a mut Value> {
    let (position, shown) = (part.parse::<usize>().ok(), shortened(part, 80));
    if value.is_table() && (position.is_some() || is_called(value, part)) {
        *value = Value::Array(vec![value.clone()]);
    }
    match value {
        Value::Table(table) => Ok(table.entry(part).or_insert_with(|| Table::new().into())),
        Value::Array(items) => {
            let count = items.len();
            match position.or_else(|| items.iter().position(|item| is_called(item, part))) {
                Some(index) if index <= count => {
                    items.resize(count.max(index + 1), Table::new().into());
                    Ok(&mut items[index])
                }
                None if count == 1 => enter(&mut items[0], part),
                _ => bail!(
                    "\"{shown}\" picks none of the list's {count}; give a name, or a position from 0"
                ),
            }
        }
        other => bail!(
            "{} is no table, and so has no key \"{shown}\"",
            shortened(&other.to_string(), 80)
        ),
    }
}

fn is_called(item: &Value, name: &str) -> bool {
    let text = |key| item.get(key).and_then(Value::as_str);
    text("use").is_some() && text("name").or(text("use")) == Some(name)
        || (text("kind").is_some() || text("file").is_some()) && text("name") == Some(name)
}

/// The value at a dotted `key` of names and positions.
pub(super) fn find<'a>(root: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    key.split('.').try_fold(root, |value, part| match part.parse::<usize>() {
        Ok(0) if value.is_table() => Some(value),
        Ok(index) => value.get_mut(index),
        Err(_) => value.get_mut(part),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_reach_into_tables_and_lists() {
        for (before, change, after) in [
            ("", "trainer.max_steps=3", "trainer = { max_steps = 3 }"),
            ("", "name=my run", "name = 'my run'"),
            ("a = [{ lr = 1 }]", "a.lr=2", "a = [{ lr = 2 }]"),
            ("a = { lr = 1 }", "a.0.lr=2", "a = [{ lr = 2 }]"),
            ("a = [{}]", "a.1.use=csv", "a = [{}, { use = 'csv' }]"),
            ("a = [{}, { use = 'b' }]", "a.b.x=[1]", "a = [{}, { use = 'b', x = [1] }]"),
        ] {
            let mut root = Value::Table(before.parse().unwrap());
            change.parse::<Override>().unwrap().apply(&mut root).unwrap();
            assert_eq!(root, Value::Table(after.parse().unwrap()), "{change}");
        }
    }

    #[test]
    fn an_ambiguous_key_is_refused() {
        let mut root = Value::Table("a = [{}, {}]".parse().unwrap());
        assert!("a.lr=1".parse::<Override>().unwrap().apply(&mut root).is_err());
    }
}
