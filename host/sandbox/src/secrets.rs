//! Keeps the values of granted variables out of logs, the journal and saved states.
//!
//! This guards against accidents. It knows the encodings that HTTP and JSON use, one at a time; a
//! plugin that means to hide a secret is not caught.

use std::cmp::Reverse;

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use crate::spellings::{Spelling, spellings};

const MARK_START: &str = "${roundpen:";

/// The values to hide.
pub struct Secrets {
    /// Longest first, so that one secret inside another leaves no part showing.
    forms: Vec<Form>,
}

/// One way in which a variable's value may be spelt.
struct Form {
    variable: String,
    text: String,
    /// What stands for it in a saved state.
    mark: String,
    /// Whether it is masked. The other forms are kept for `unseal`, since a state may have been
    /// sealed while the variable had another value.
    is_secret: bool,
}

impl Secrets {
    pub fn new<'a>(variables: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let mut forms: Vec<Form> = Vec::new();
        for (variable, value) in variables {
            let first = forms.len();
            for Spelling { name, text, is_distinctive } in spellings(value) {
                let is_new = forms[first..].iter().all(|form| form.text != text);
                let mark = format!("{MARK_START}{variable}{name}}}");
                let is_secret = is_distinctive && is_new;
                forms.push(Form { variable: variable.to_owned(), text, mark, is_secret });
            }
        }
        forms.sort_by_key(|form| Reverse(form.text.len()));
        Self { forms }
    }

    pub fn is_empty(&self) -> bool {
        self.hidden().next().is_none()
    }

    fn hidden(&self) -> impl Iterator<Item = &Form> {
        self.forms.iter().filter(|form| form.is_secret)
    }

    /// `text` with `[NAME]` in place of each secret.
    pub fn mask(&self, text: String) -> String {
        if self.is_empty() {
            return text;
        }
        String::from_utf8_lossy(&self.mask_bytes(text.into_bytes())).into_owned()
    }

    pub fn mask_bytes(&self, bytes: Vec<u8>) -> Vec<u8> {
        let names: Vec<_> = self.hidden().map(|f| (f, format!("[{}]", f.variable))).collect();
        substitute(bytes, names.iter().map(|(form, name)| (form.text.as_str(), name.as_str())))
    }

    pub fn mask_json(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.mask(text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.mask_json(item)).collect(),
            Value::Object(object) => self.mask_object(object).into(),
            Value::Number(number) if !self.is_empty() => {
                let masked = self.mask(number.to_string());
                if masked == number.to_string() { number.into() } else { masked.into() }
            }
            other => other,
        }
    }

    pub fn mask_object(&self, object: Map<String, Value>) -> Map<String, Value> {
        object.into_iter().map(|(key, value)| (self.mask(key), self.mask_json(value))).collect()
    }

    /// A state with a mark in place of each secret whose variable is `chosen`.
    pub fn seal(&self, state: Vec<u8>, chosen: fn(&str) -> bool) -> Vec<u8> {
        let forms = self.hidden().filter(|form| chosen(&form.variable));
        substitute(state, forms.map(|form| (form.text.as_str(), form.mark.as_str())))
    }

    /// A sealed state with the variables' present values in place of the marks.
    pub fn unseal(&self, state: &[u8]) -> Result<Vec<u8>> {
        let pairs = self.forms.iter().map(|form| (form.mark.as_str(), form.text.as_str()));
        let state = substitute(state.to_vec(), pairs);
        let start = MARK_START.as_bytes();
        if let Some(at) = state.windows(start.len()).position(|window| window == start) {
            let name = state[at + start.len()..].split(|byte| b":}".contains(byte)).next();
            let name = String::from_utf8_lossy(name.unwrap_or_default());
            bail!("its saved state needs the variable {name}; set it, and list it in grant.env");
        }
        Ok(state)
    }
}

/// Whether a variable's name says that it holds a credential.
pub fn names_a_credential(variable: &str) -> bool {
    let variable = variable.to_uppercase();
    ["TOKEN", "SECRET", "KEY", "PASS", "AUTH", "CRED"].iter().any(|word| variable.contains(word))
}

/// Replaces in one pass, so that no replacement is searched again. Earlier pairs win.
fn substitute<'a>(bytes: Vec<u8>, pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<u8> {
    let pairs: Vec<_> = pairs.collect();
    if pairs.is_empty() {
        return bytes;
    }
    let mut may_begin = [false; 256];
    for first in pairs.iter().filter_map(|(old, _)| old.bytes().next()) {
        may_begin[usize::from(first)] = true;
    }
    let mut result = Vec::with_capacity(bytes.len());
    let mut rest = bytes.as_slice();
    while let Some((&first, tail)) = rest.split_first() {
        let candidates = if may_begin[usize::from(first)] { &pairs[..] } else { &[] };
        match candidates.iter().find(|(old, _)| rest.starts_with(old.as_bytes())) {
            Some((old, new)) => {
                result.extend_from_slice(new.as_bytes());
                rest = &rest[old.len()..];
            }
            None => {
                result.push(first);
                rest = tail;
            }
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets(variables: &[(&str, &str)]) -> Secrets {
        Secrets::new(variables.iter().copied())
    }

    #[test]
    fn masks_each_spelling_of_a_secret() {
        let secrets = secrets(&[
            ("SHORT", "abcd"),
            ("LONG", "abcdef"),
            ("QUOTED", "a\"b\"c"),
            ("PEM", "first line\nsecond line\n"),
            ("FLAG", "1"),
            ("URI", "http://127.0.0.1:5000"),
            ("WEBHOOK", "https://example.org/T000"),
        ]);
        for (text, masked) in [
            ("abcdef abcd", "[LONG] [SHORT]"),
            (r#"a"b"c {"k":"a\"b\"c"}"#, r#"[QUOTED] {"k":"[QUOTED]"}"#),
            ("é second line", "é [PEM]"),
            ("1 at http://127.0.0.1:5000", "1 at http://127.0.0.1:5000"),
            ("POST https://example.org/T000", "POST [WEBHOOK]"),
        ] {
            assert_eq!(secrets.mask(text.into()), masked);
        }
    }

    /// The encoded texts come from Python's `base64`, `urllib.parse` and `json`.
    #[test]
    fn masks_and_seals_an_encoded_secret() {
        let secrets = secrets(&[("KEY", "k3y/é ~*?>>>!"), ("URI", "https://me:p%40ssword@a.test")]);
        for (text, masked) in [
            ("azN5L8OpIH4qPz4+PiE=", "[KEY]E="),
            ("YXBpOmszeS/DqSB+Kj8+Pj4h", "YXBpOm[KEY]"),
            ("dXNlcjprM3kvw6kgfio/Pj4+IQ==", "dXNlcjp[KEY]Q=="),
            ("azN5L8OpIH4qPz4-PiE=", "[KEY]E="),
            ("bWU6cEBzc3dvcmQ=", "bWU6[URI]Q="),
            ("k3y/%C3%A9%20~%2A%3F%3E%3E%3E%21", "[KEY]"),
            ("k3y%2F%C3%A9%20~%2A%3F%3E%3E%3E%21", "[KEY]"),
            ("k3y%2F%C3%A9%20~*%3F%3E%3E%3E!", "[KEY]"),
            ("k3y%2F%C3%A9+~%2A%3F%3E%3E%3E%21", "[KEY]"),
            ("k3y/\\u00e9 ~*?>>>!", "[KEY]"),
            ("p@ssword", "[URI]"),
        ] {
            assert_eq!(secrets.mask(text.into()), masked);
            let sealed = secrets.seal(text.into(), |_| true);
            assert_ne!(sealed, text.as_bytes());
            assert_eq!(secrets.unseal(&sealed).unwrap(), text.as_bytes());
        }
    }

    #[test]
    fn leaves_the_encodings_of_what_is_no_secret() {
        let secrets = secrets(&[("SHORT", "a/b"), ("URI", "http://a.test"), ("EMPTY", "")]);
        let text = "a%2Fb YS9i http%3A%2F%2Fa.test aHR0cDovL2EudGVzdA==";
        assert_eq!(secrets.mask(text.into()), text);
    }

    #[test]
    fn a_sealed_state_takes_the_value_in_force_when_it_is_restored() {
        let sealed = secrets(&[("TOKEN", "old-value")]).seal(b"t=old-value;".to_vec(), |_| true);
        assert_eq!(sealed, b"t=${roundpen:TOKEN};");
        assert_eq!(secrets(&[("TOKEN", "new")]).unseal(&sealed).unwrap(), b"t=new;");
        let error = secrets(&[]).unseal(&sealed).unwrap_err().to_string();
        assert!(error.contains("the variable TOKEN;"), "{error}");
    }
}
