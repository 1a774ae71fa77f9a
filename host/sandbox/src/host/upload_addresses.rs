//! The addresses that `grant = { uploads = true }` opens: those that a granted server has named.

use std::collections::VecDeque;

use serde_json::Value;
use url::Url;

use crate::grants::parse_url;

/// Signed addresses are used soon after they are named, so only the latest are kept.
const MAX_ADDRESSES: usize = 4096;
const MAX_ADDRESS_BYTES: usize = 8192;

#[derive(Default)]
pub struct UploadAddresses(VecDeque<Url>);

impl UploadAddresses {
    /// Keeps each address that is a string in the JSON `answer` of the granted `server`.
    pub fn learn(&mut self, server: &Url, answer: &[u8]) {
        if let Ok(answer) = serde_json::from_slice(answer) {
            self.learn_from(server, &answer);
        }
    }

    fn learn_from(&mut self, server: &Url, value: &Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.learn_from(server, item)),
            Value::Object(table) => table.values().for_each(|item| self.learn_from(server, item)),
            Value::String(text) if text.starts_with("http") && text.len() <= MAX_ADDRESS_BYTES => {
                // A server reached over HTTPS cannot name a plain HTTP address for uploads.
                let is_safe = |url: &Url| url.scheme() == "https" || server.scheme() == "http";
                self.0.extend(parse_url(text).ok().filter(is_safe));
                if self.0.len() > MAX_ADDRESSES {
                    self.0.pop_front();
                }
            }
            _ => {}
        }
    }

    pub fn allows(&self, method: &str, url: &Url) -> bool {
        method == "PUT" && self.0.contains(url)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_put_to_the_very_address_is_allowed() {
        let url = |text| parse_url(text).unwrap();
        let mut addresses = UploadAddresses::default();
        let answer = br#"{"files": [{"to": "https://s.test/a?sig=1"}], "b": "http://s.test/b"}"#;
        addresses.learn(&url("https://api.test"), answer);
        for (method, target, is_allowed) in [
            ("PUT", "https://s.test/a?sig=1", true),
            ("GET", "https://s.test/a?sig=1", false),
            ("PUT", "https://s.test/a", false),
            ("PUT", "https://s.test/other?sig=1", false),
            ("PUT", "http://s.test/b", false),
        ] {
            assert_eq!(addresses.allows(method, &url(target)), is_allowed, "{method} {target}");
        }
    }
}
