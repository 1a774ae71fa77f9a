//! Finds the passwords and tokens among settings.

use serde_json::Value;

use super::plugin::PluginConfig;

impl PluginConfig {
    /// Removes each password and token from its settings and from its address.
    pub fn drop_secrets(&mut self) {
        drop_secrets(&mut self.config);
        if self.is_remote() {
            self.source = without_secret_parameters(&without_login(&self.source));
        }
    }
}

/// Removes each password and token, at any depth and from URLs too.
pub fn drop_secrets(table: &mut serde_json::Map<String, Value>) {
    table.retain(|key, value| !is_secret(key, value));
    table.values_mut().for_each(drop_secrets_within);
}

fn drop_secrets_within(value: &mut Value) {
    match value {
        Value::Object(table) => drop_secrets(table),
        Value::Array(items) => {
            items.retain(|item| !is_secret("", item));
            items.iter_mut().for_each(drop_secrets_within);
        }
        Value::String(text) if text.contains("://") => {
            let clean = |word: &str| without_secret_parameters(&without_login(word));
            *text = text.split(' ').map(clean).collect::<Vec<_>>().join(" ");
        }
        _ => {}
    }
}

fn is_secret(key: &str, value: &Value) -> bool {
    match value {
        Value::Bool(_) | Value::Null => false,
        // A number under a name such as `pad_token` is an id or a count, and no secret.
        Value::Number(_) => key.to_lowercase().ends_with("password"),
        Value::String(text) => names_a_secret(key) || is_secret_header(text),
        Value::Array(items) => {
            names_a_secret(key)
                || matches!(&items[..], [Value::String(name), _] if key.is_empty() && names_a_secret(name))
        }
        Value::Object(_) => names_a_secret(key),
    }
}

/// `Bearer …`, or a whole header such as `X-Api-Key: …`.
fn is_secret_header(text: &str) -> bool {
    let is_named = |(name, _): (&str, &str)| !name.contains(' ') && names_a_secret(name);
    text.starts_with("Bearer ") || text.split_once(": ").is_some_and(is_named)
}

fn names_a_secret(key: &str) -> bool {
    const ENDINGS: &str = "token password passwd passphrase secret secrets apikey apikeys accesskey \
                           secretkey privatekey credential credentials authorization cookie webhook \
                           webhookurl";
    const LAST_WORDS: &str = "key auth oauth pass pwd bearer jwt sig signature";
    /// After one of these words, `key` means a field of the data, as in `sort_key`.
    const PLAIN_KEYS: &str = "cache group image input label loss metric monitor output partition \
                              primary public sort step target text x y";
    let has = |list: &str, word: &str| list.split(' ').any(|listed| listed == word);
    let words = words_of(key);
    match &words[..] {
        [.., kind, last] if last == "key" && has(PLAIN_KEYS, kind) => false,
        [.., last] if has(LAST_WORDS, last) => true,
        _ => ENDINGS.split(' ').any(|ending| words.concat().ends_with(ending)),
    }
}

/// The words of `X-Api-Key`, `api_key` or `apiKey`, in lower case.
fn words_of(key: &str) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), ' ');
    for letter in key.chars() {
        spaced.extend((letter.is_uppercase() && previous.is_lowercase()).then_some(' '));
        spaced.push(if letter.is_alphanumeric() { letter } else { ' ' });
        previous = letter;
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// A URL without those parameters of its query and fragment that name a secret.
fn without_secret_parameters(url: &str) -> String {
    let Some(start) = url.find(['?', '#']).filter(|_| url.contains("://")) else {
        return url.into();
    };
    let (mut clean, mut rest) = (url[..start].to_owned(), &url[start..]);
    // The separator of a dropped parameter, which the next one takes over if it follows an `&`.
    let mut opening = None;
    while !rest.is_empty() {
        let end = rest[1..].find(['&', '#']).map_or(rest.len(), |at| at + 1);
        let (separator, parameter) = rest[..end].split_at(1);
        let separator = opening.take().filter(|_| separator == "&").unwrap_or(separator);
        if parameter.split_once('=').is_some_and(|(name, _)| names_a_secret(name)) {
            opening = Some(separator);
        } else {
            clean.extend([separator, parameter]);
        }
        rest = &rest[end..];
    }
    clean
}

/// A URL without its `user:password@`.
pub(super) fn without_login(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.into() };
    let authority = rest.split('/').next().unwrap_or(rest);
    let start = authority.rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[start..])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_way_of_writing_a_secret_is_left_out() {
        for (given, kept) in [
            (
                json!({"key": "s", "auth": ["me", "s"], "wandbKey": "s", "password": 1234}),
                json!({}),
            ),
            (json!({"basic_auth": {"user": "me"}, "slack_webhook_url": "https://h/s"}), json!({})),
            (json!({"a": "https://h/p?token=s"}), json!({"a": "https://h/p"})),
            (json!({"a": "https://h?api_key=s&b=é&sig=s#top"}), json!({"a": "https://h?b=é#top"})),
            (
                json!({"a": "see http://h#access_token=s and s3://u:s@h"}),
                json!({"a": "see http://h and s3://h"}),
            ),
            (
                json!({"headers": ["X-Api-Key: s", ["Authorization", "s"], "Accept: a", "Bearer s"]}),
                json!({"headers": ["Accept: a"]}),
            ),
        ] {
            let mut value = given;
            drop_secrets_within(&mut value);
            assert_eq!(value, kept);
        }
        let plain = json!({
            "sort_key": "a", "monkey": "a", "author": "a", "pad_token": 0, "use_auth": true,
            "keys": ["key", "a"], "url": "https://h/a?b=1&c#d", "note": "a key: why?"
        });
        let mut value = plain.clone();
        drop_secrets_within(&mut value);
        assert_eq!(value, plain);
    }
}
