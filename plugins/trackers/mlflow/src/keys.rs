//! Keys and values within MLflow's rules.

use roundpen_sdk::prelude::*;
use roundpen_support::Names;

/// MLflow's 250 characters, less room for the number that keeps two keys apart.
const MAX_KEY_CHARS: usize = 240;

/// The key of each name; never the same for two.
#[derive(Default, Serialize, Deserialize)]
pub struct Keys(Names);

impl Keys {
    pub fn of<'a>(&mut self, names: impl Iterator<Item = &'a str> + Clone) -> Vec<String> {
        // Valid names come first, so that a cleaned name cannot take the key of one.
        let new = names.clone().filter(|name| !self.0.knows(name));
        let (valid, invalid): (Vec<&str>, _) = new.partition(|name| clean(name) == *name);
        for name in valid.into_iter().chain(invalid) {
            let key = self.0.get(name, clean);
            if key != name {
                log::info(format!(
                    "\"{name:.100}\" is \"{key:.100}\" in MLflow, whose keys are more limited"
                ));
            }
        }
        names.map(|name| self.0.get(name, clean).to_owned()).collect()
    }
}

/// A key is a plain relative path of letters, digits, spaces and `_-.:`.
pub fn clean(name: &str) -> String {
    let allowed: String = name.chars().map(|c| if is_allowed(c) { c } else { '_' }).collect();
    let parts =
        allowed.split('/').map(|part| if matches!(part, "" | "." | "..") { "_" } else { part });
    let mut key = parts.collect::<Vec<_>>().join("/");
    if key.starts_with("..") {
        key.replace_range(..2, "__");
    }
    match key.char_indices().nth(MAX_KEY_CHARS) {
        Some((end, _)) => format!("{}_", &key[..end]),
        None => key,
    }
}

/// `is_alphabetic` accepts combining marks and enclosed signs, which the server refuses. So beyond
/// ASCII, only scripts without them are allowed.
fn is_allowed(c: char) -> bool {
    let is_plain_script = matches!(c, '\u{c0}'..='\u{2af}' | '\u{386}'..='\u{481}' | '\u{3041}'..='\u{30fa}' | '\u{4e00}'..='\u{9fa5}' | '\u{ac00}'..='\u{d7a3}');
    c.is_ascii_alphanumeric() || "_-./: ".contains(c) || (is_plain_script && c.is_alphabetic())
}

/// `value` within `max_chars` characters, with a warning if it had more.
pub fn truncated(key: &str, value: &str, max_chars: usize) -> String {
    let length = value.chars().count();
    if length > max_chars {
        log::WARN.once(format!(
            "the value of \"{key}\" is truncated from {length} to {max_chars} characters, MLflow's limit"
        ));
    }
    value.chars().take(max_chars).collect()
}
