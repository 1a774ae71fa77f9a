//! A run's settings as text, under dotted keys such as `optimizer.0.lr`.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

/// Values are kept as text, since JavaScript's numbers would round a 64-bit seed.
#[derive(Default)]
pub struct Settings(pub BTreeMap<String, String>);

impl Settings {
    /// A table adds to an earlier one, and any other value replaces what was under its key.
    pub fn add(&mut self, values: &Map<String, Value>) {
        values.iter().for_each(|(key, value)| self.set(key.clone(), value));
    }

    fn set(&mut self, key: String, value: &Value) {
        self.0.remove(&key);
        if !value.is_object() {
            // "/" is the character after ".".
            self.0.extract_if(format!("{key}.")..format!("{key}/"), |_, _| true).for_each(drop);
        }
        match value {
            Value::Object(table) => {
                table.iter().for_each(|(name, value)| self.set(format!("{key}.{name}"), value));
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                items.iter().zip(0..).for_each(|(item, i)| self.set(format!("{key}.{i}"), item));
            }
            Value::Null => {}
            Value::String(text) => drop(self.0.insert(key, text.clone())),
            _ => drop(self.0.insert(key, value.to_string())),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tables_add_up_and_lists_are_replaced() {
        let mut settings = Settings::default();
        for values in [
            json!({"a": {"b": 1, "c": [1, 2]}, "d": [{"e": 1}, {"e": 2}], "d2": u64::MAX}),
            json!({"a": {"b": "two"}, "d": [{"f": null, "g": true}]}),
        ] {
            settings.add(values.as_object().unwrap());
        }
        let expected =
            json!({"a.b": "two", "a.c": "[1,2]", "d.0.g": "true", "d2": "18446744073709551615"});
        assert_eq!(json!(settings.0), expected);
    }
}
