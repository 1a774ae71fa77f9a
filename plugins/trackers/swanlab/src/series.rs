//! SwanLab's series: each has one key and one type, and is declared before its first point.

use roundpen_sdk::prelude::*;
use roundpen_support::Names;
use roundpen_support::live::Outbox;
use roundpen_support::values::utc;

/// SwanLab's 512 characters, less room for the number that keeps two keys apart.
const MAX_KEY_CHARS: usize = 500;
pub const MAX_REQUEST_BYTES: usize = 8_000_000;

#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    keys: Names,
    /// Declarations that wait to be sent.
    pub new: Outbox<3000, MAX_REQUEST_BYTES>,
}

impl Series {
    /// The key for values of the type `kind`, such as `FLOAT`, under `name`.
    pub fn key(&mut self, kind: &str, name: &str) -> String {
        let typed = format!("{kind} {name}");
        let is_new = !self.keys.knows(&typed);
        let key = self.keys.get(&typed, |_| clean(name));
        if is_new {
            let mut series = json!({"key": key, "type": kind});
            if let Some((section, _)) = key.split_once('/') {
                series["sectionName"] = section.into();
            }
            self.new.push(series);
            if key != name {
                log::INFO.once(format!("\"{name:.100}\" is \"{key:.100}\" in SwanLab"));
            }
        }
        key.into()
    }
}

/// A key has no control character, and neither `.` nor `/` at an end.
fn clean(name: &str) -> String {
    let last = name.chars().count().clamp(1, MAX_KEY_CHARS) - 1;
    let clean = name.chars().take(MAX_KEY_CHARS).enumerate().map(|(index, c)| {
        let is_bad_end = matches!(c, '.' | '/') && (index == 0 || index == last);
        if is_bad_end || c.is_control() { '_' } else { c }
    });
    clean.collect()
}

pub fn point(at: At, key: &str, data: Value) -> Value {
    json!({"key": key, "index": at.step, "data": data, "create_time": time(at)})
}

pub fn time(at: At) -> String {
    utc(at.time) + "Z"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_valid_and_have_one_type_each() {
        let mut series = Series::default();
        let names = [("FLOAT", "a/b"), ("IMAGE", "a/b"), ("FLOAT", "a/b"), ("FLOAT", "./x\n/")];
        assert_eq!(
            names.map(|(kind, name)| series.key(kind, name)),
            ["a/b", "a/b_2", "a/b", "_/x__"]
        );
    }
}
