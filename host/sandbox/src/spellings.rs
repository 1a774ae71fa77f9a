//! The ways in which a secret is likely to be written.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::Value;

use crate::grants::{is_bare_origin, parse_url};

/// Shorter values, such as "1", would match all over the place.
const SHORTEST: usize = 4;
/// Base64 has few characters, so it takes more of them to be unlike other text.
const SHORTEST_BASE64: usize = 8;

const ESCAPED: AsciiSet = NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const ESCAPED_IN_URL: AsciiSet = ESCAPED.remove(b'~');
/// Libraries differ in what they leave unescaped, and in what they write for a space.
static PERCENT_ENCODINGS: [(&str, AsciiSet, &str); 5] = [
    ("percent", ESCAPED_IN_URL, "%20"),
    // Python's `quote`.
    ("percent-path", ESCAPED_IN_URL.remove(b'/'), "%20"),
    // JavaScript's `encodeURIComponent`.
    (
        "percent-component",
        ESCAPED_IN_URL.remove(b'!').remove(b'*').remove(b'\'').remove(b'(').remove(b')'),
        "%20",
    ),
    // Python's `urlencode`.
    ("percent-plus", ESCAPED_IN_URL, "+"),
    // `URLSearchParams`, and Rust's `form_urlencoded`.
    ("percent-form", ESCAPED.remove(b'*'), "+"),
];

/// One way to write a value, or a part of it.
pub struct Spelling {
    /// Such as `:json`, and empty for the value itself. Saved states hold it, so it never changes.
    pub name: String,
    pub text: String,
    /// Whether finding it in a text means finding a secret.
    pub is_distinctive: bool,
}

/// The value as it is first, then its encodings, its lines and, in a URL, its password.
pub fn spellings(value: &str) -> Vec<Spelling> {
    let mut all = with_encodings("", value);
    // What a plugin prints is logged line by line.
    let lines = (1..).zip(value.lines());
    all.extend(lines.map(|(number, line)| plain(format!(":{number}"), line.trim())));
    if let Some(password) = parse_url(value).ok().as_ref().and_then(|url| url.password()) {
        all.extend(with_encodings(":password", &percent_decode_str(password).decode_utf8_lossy()));
    }
    all
}

fn plain(name: String, text: &str) -> Spelling {
    // A bare origin is no secret: the run file must name it too, and so must a refusal.
    let is_origin = parse_url(text).is_ok_and(|url| is_bare_origin(&url));
    Spelling { name, text: text.to_owned(), is_distinctive: text.len() >= SHORTEST && !is_origin }
}

fn with_encodings(name: &str, value: &str) -> Vec<Spelling> {
    let mut all = vec![plain(name.to_owned(), value)];
    let mut add = |encoding: &str, text: String, shortest: usize| {
        let is_distinctive = all[0].is_distinctive && text.len() >= shortest;
        all.push(Spelling { name: format!("{name}:{encoding}"), text, is_distinctive });
    };
    let quoted = Value::from(value).to_string();
    let json = &quoted[1..quoted.len() - 1];
    add("json", json.to_owned(), SHORTEST);
    add("json-ascii", json.encode_utf16().map(ascii_json).collect(), SHORTEST);
    for (encoding, escaped, space) in &PERCENT_ENCODINGS {
        let text = utf8_percent_encode(value, escaped).to_string();
        add(encoding, text.replace("%20", space), SHORTEST);
    }
    // Base64 takes three bytes at a time, so what comes before the value, such as a user's name,
    // gives it one of three spellings. A character that shares bits with a neighbour is left out.
    for (encoding, alphabet) in [("base64", &STANDARD), ("base64url", &URL_SAFE)] {
        for before in 0..3_usize {
            let whole = alphabet.encode([&[0_u8; 2][..before], value.as_bytes()].concat());
            let part = whole.get((before * 8).div_ceil(6)..(before + value.len()) * 8 / 6);
            add(&format!("{encoding}-{before}"), part.unwrap_or_default().into(), SHORTEST_BASE64);
        }
    }
    all
}

/// One UTF-16 unit as Python's `json` writes it.
fn ascii_json(unit: u16) -> String {
    match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).into(),
        _ => format!("\\u{unit:04x}"),
    }
}
