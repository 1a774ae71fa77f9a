//! One file or request of unknown format, as numbers and words.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use percent_encoding::percent_decode;

use crate::check::decode::{decompress, is_text, without_base64};
use crate::check::mock::{IDEMPOTENCY_KEY, Request};

/// Headers that say nothing of a request's content. The server itself honours an idempotency key.
const OTHER_HEADERS: [&str; 5] =
    ["host", "content-length", "user-agent", "transfer-encoding", IDEMPOTENCY_KEY];

pub struct Document {
    /// A request's method; empty for a file.
    pub method: String,
    /// A file's path, or a request's path and query.
    pub path: String,
    /// Its line 0 is the path with any headers, and the rest is the content.
    pub text: String,
    /// The content, if it is in a binary format.
    pub binary: Option<Vec<u8>>,
    pub numbers: Vec<Number>,
}

/// A number written in decimal, without its sign.
#[derive(Clone, Copy, Debug)]
pub struct Number {
    pub value: f64,
    /// How far rounding may have moved it.
    pub rounding: f64,
    /// How many significant digits it has.
    pub digits: usize,
    pub line: usize,
    /// Where it begins in its line.
    pub column: usize,
}

impl Document {
    pub fn of_file(path: String, content: Vec<u8>) -> Self {
        Self::new(String::new(), path.clone(), path, decompress(content))
    }

    pub fn of_request(request: Request) -> Self {
        let plain = |text: &[u8]| percent_decode(text).collect::<Vec<u8>>();
        let body = if request.is_form() { plain(&request.body) } else { request.body };
        let mut head = String::from_utf8_lossy(&plain(request.target.as_bytes())).into_owned();
        for (name, value) in &request.headers {
            if !OTHER_HEADERS.contains(&name.as_str()) {
                head += &format!(" {name}: {value}");
            }
        }
        Self::new(request.method, request.target, head, body)
    }

    fn new(method: String, path: String, head: String, content: Vec<u8>) -> Self {
        let (lossy, is_text) = (String::from_utf8_lossy(&content), is_text(&content));
        // JSON's escapes would join a letter to the word that follows.
        let body = match is_text {
            true => without_base64(&lossy.replace("\\n", " ").replace("\\t", " ")),
            false => lossy.into_owned(),
        };
        let text = format!("{}\n{body}", head.replace('\n', " "));
        let numbers = text.lines().enumerate().flat_map(numbers_in).collect();
        Self { method, path, text, binary: (!is_text).then_some(content), numbers }
    }

    /// What to call it in a message.
    pub fn label(&self) -> String {
        format!("{} {:.80}", self.method, self.path).trim().into()
    }

    /// All but its path and headers.
    pub fn content(&self) -> &str {
        self.text.split_once('\n').map_or("", |(_, content)| content)
    }

    pub fn size(&self) -> usize {
        self.binary.as_ref().map_or(self.content().len(), Vec::len)
    }

    /// The endpoint of a request: its method, and the words of its path that are no ids.
    pub fn endpoint(&self) -> String {
        let path = self.path.split('?').next().unwrap_or_default();
        let words: Vec<&str> = tokens(path).filter(|token| !has_digit(token)).collect();
        format!("{} {}", self.method, words.join("/"))
    }

    pub fn tokens(&self) -> impl Iterator<Item = &str> {
        tokens(&self.text)
    }

    /// Each token with the last word before it, so that `"offset": 4` differs from `"count": 4`.
    pub fn labelled_tokens(&self) -> BTreeSet<(String, String)> {
        let mut label = "";
        let mut labelled = BTreeSet::new();
        for token in self.tokens() {
            labelled.insert((label.to_owned(), token.to_owned()));
            label = if has_digit(token) { label } else { token };
        }
        if let Some(bytes) = &self.binary {
            let mut hasher = DefaultHasher::new();
            bytes.hash(&mut hasher);
            labelled.insert((String::new(), format!("#{}", hasher.finish())));
        }
        labelled
    }

    /// Whether it holds an integer: in decimal, or in one of the usual binary forms.
    pub fn has_integer(&self, integer: u64) -> bool {
        self.numbers.iter().any(|number| number.value == integer as f64)
            || binary_forms(integer).iter().any(|form| self.count_bytes(form) > 0)
    }

    /// How often binary content holds `pattern`.
    pub fn count_bytes(&self, pattern: &[u8]) -> usize {
        let windows = self.binary.iter().flat_map(|bytes| bytes.windows(pattern.len()));
        windows.filter(|window| *window == pattern).count()
    }
}

pub fn has_digit(token: &str) -> bool {
    token.bytes().any(|byte| byte.is_ascii_digit())
}

/// The words and numbers of a text.
pub fn tokens(text: &str) -> impl Iterator<Item = &str> {
    let pieces = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let parts = pieces.flat_map(|piece| {
        let is_number = piece.starts_with(|c: char| c.is_ascii_digit())
            && piece.rsplit('.').next().is_some_and(has_digit);
        piece.split(move |c| c == '.' && !is_number)
    });
    parts.filter(|token| !token.is_empty())
}

/// A number as a 32-bit and as a 64-bit float, in either byte order.
pub fn float_forms(value: f64) -> Vec<Vec<u8>> {
    let (short, long) = ((value as f32).to_le_bytes(), value.to_le_bytes());
    both_orders([short.into(), long.into()])
}

/// An integer of any width in either byte order, as a float, and as a varint with and without a sign.
fn binary_forms(integer: u64) -> Vec<Vec<u8>> {
    let varint = |mut rest: u64| {
        let mut bytes = Vec::new();
        while rest >= 0x80 {
            bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        [bytes, vec![rest as u8]].concat()
    };
    let width = (integer.max(256).ilog2() / 8 + 1) as usize;
    let plain = both_orders([integer.to_le_bytes()[..width].into()]);
    [plain, float_forms(integer as f64), vec![varint(integer), varint(integer * 2)]].concat()
}

fn both_orders<const N: usize>(forms: [Vec<u8>; N]) -> Vec<Vec<u8>> {
    forms.into_iter().flat_map(|form| [form.iter().rev().copied().collect(), form]).collect()
}

fn numbers_in((line, text): (usize, &str)) -> Vec<Number> {
    let bytes = text.as_bytes();
    let digits_from = |at: usize| {
        at + bytes.get(at..).unwrap_or_default().iter().take_while(|b| b.is_ascii_digit()).count()
    };
    let (mut numbers, mut column) = (Vec::new(), 0);
    while column < bytes.len() {
        let whole_end = digits_from(column);
        if whole_end == column {
            column += 1;
            continue;
        }
        let has_fraction =
            bytes.get(whole_end) == Some(&b'.') && digits_from(whole_end + 1) > whole_end + 1;
        let digits_end = if has_fraction { digits_from(whole_end + 1) } else { whole_end };
        let (mut end, mut exponent) = (digits_end, 0);
        if matches!(bytes.get(end), Some(b'e' | b'E')) {
            let first = end + 1 + usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-')));
            if let Ok(power) = text[end + 1..digits_from(first)].parse::<i16>() {
                (end, exponent) = (digits_from(first), i32::from(power));
            }
        }
        let decimals = (digits_end - whole_end).saturating_sub(1).min(1000) as i32;
        let significant = text[column..digits_end].trim_start_matches(['0', '.']);
        numbers.push(Number {
            value: text[column..end].parse().unwrap_or(f64::NAN),
            rounding: 0.5 * 10_f64.powi(exponent - decimals),
            digits: significant.bytes().filter(u8::is_ascii_digit).count(),
            line,
            column,
        });
        column = end;
    }
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_numbers_in_any_notation() {
        let document = Document::of_file("step-0042.json".into(), b"a=-0.250,1.5e-3 7e".into());
        let read = |number: &Number| (number.value, number.digits, number.line);
        let numbers: Vec<_> = document.numbers.iter().map(read).collect();
        assert_eq!(numbers, [(42.0, 2, 0), (0.25, 3, 1), (0.0015, 2, 1), (7.0, 1, 1)]);
        let words: Vec<_> = document.tokens().collect();
        assert_eq!(words, ["step", "0042", "json", "a", "0.250", "1.5e", "3", "7e"]);
    }

    #[test]
    fn finds_an_integer_in_binary_content() {
        for content in [&b"\0\xc2\x03"[..], b"\xc2\x01\0\0", b"\xcd\x01\xc2"] {
            let document = Document::of_file("a".into(), content.into());
            assert!(document.has_integer(450) && !document.has_integer(460));
        }
    }
}
