//! Settings as dotted keys, in which form two runs or two ranks are compared.

use std::collections::BTreeMap;

/// Dotted keys with their values as text.
pub type Flat = BTreeMap<String, String>;

/// Each key whose value differs, with both values; one that is absent is `unset`.
pub fn differences<'a>(old: &'a Flat, new: &'a Flat) -> Vec<(&'a str, &'a str, &'a str)> {
    let value = |flat: &'a Flat, key: &str| flat.get(key).map_or("unset", String::as_str);
    let keys = old.keys().chain(new.keys().filter(|key| !old.contains_key(*key)));
    keys.map(|key| (key.as_str(), value(old, key), value(new, key)))
        .filter(|(_, before, after)| without_point_zero(before) != without_point_zero(after))
        .collect()
}

/// `0` and `0.0` are one setting, but `1` and `1.0` are a count and a fraction.
fn without_point_zero(value: &str) -> &str {
    if value == "0.0" { "0" } else { value }
}

/// The values in `table` and in the tables within it.
pub fn flatten(table: &toml::Table) -> Flat {
    let mut flat = Flat::new();
    table.iter().for_each(|(key, value)| insert(key, value, &mut flat));
    flat
}

fn insert(key: &str, value: &toml::Value, flat: &mut Flat) {
    match value {
        toml::Value::Table(table) => {
            table.iter().for_each(|(name, inner)| insert(&format!("{key}.{name}"), inner, flat));
        }
        toml::Value::Array(items) if items.iter().all(toml::Value::is_table) => {
            for (i, item) in items.iter().enumerate() {
                insert(&format!("{key}.{i}"), item, flat);
            }
        }
        _ => drop(flat.insert(key.into(), value.to_string())),
    }
}
