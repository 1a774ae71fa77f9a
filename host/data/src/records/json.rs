//! JSON Lines. Objects that span lines, or that stand in one array, are read too.

use std::io::{self, Read};

use anyhow::{Result, bail, ensure};
use serde_json::{Deserializer, Map, Value};

use super::cell::{Cell, Position, Visit, excerpt};
use super::encoding::{Utf8, count_lines};
use crate::spelling::{is_padding, same_name};

/// How many objects are searched for the names of columns.
const OBJECTS_SEARCHED: usize = 100;

/// A file of JSON objects.
pub struct Json {
    text: Utf8,
    /// The keys of the first objects.
    pub columns: Vec<String>,
}

impl Json {
    /// Finds the columns.
    pub fn new(text: Utf8) -> Result<Self> {
        let mut columns: Vec<String> = Vec::new();
        for object in Objects::new(text.as_str()?).take(OBJECTS_SEARCHED) {
            let keys = object?.1.into_iter().map(|(key, _)| key);
            let new: Vec<_> =
                keys.filter(|key| !columns.iter().any(|known| same_name(known, key))).collect();
            columns.extend(new);
        }
        Ok(Self { text, columns })
    }

    /// Whether `text` starts with a JSON object.
    pub fn fits(text: &str) -> bool {
        matches!(Objects::new(text).next(), Some(Ok(_)))
    }

    /// Visits the values of `columns` in each object.
    pub fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
        for object in Objects::new(self.text.as_str()?) {
            let (line, object) = object?;
            let cell = |&at: &usize| {
                let name = &self.columns[at];
                let alike = || object.iter().find(|(key, _)| same_name(key, name)).map(|own| own.1);
                object.get(name).or_else(alike).map_or(Cell::Empty, cell_of)
            };
            visit(Position::Line(line), &columns.iter().map(cell).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

fn cell_of(value: &Value) -> Cell<'_> {
    match value {
        Value::Null => Cell::Empty,
        Value::Bool(truth) => Cell::Text(truth.to_string().into()),
        Value::String(text) => Cell::Text(text.into()),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => Cell::Integer(whole),
            None => number.as_f64().map_or(Cell::Empty, Cell::Float),
        },
        Value::Array(_) => Cell::Other("a list"),
        Value::Object(_) => Cell::Other("an object"),
    }
}

/// Each object, with the line on which it starts.
struct Objects<'a> {
    rest: &'a str,
    line: usize,
    in_array: bool,
}

impl<'a> Objects<'a> {
    fn new(text: &'a str) -> Self {
        let mut objects = Self { rest: text, line: 1, in_array: false };
        objects.pass(is_padding);
        if objects.rest.starts_with('[') {
            objects.in_array = true;
            objects.advance(1);
        }
        objects
    }

    fn advance(&mut self, bytes: usize) {
        self.line += count_lines(&self.rest.as_bytes()[..bytes]);
        self.rest = &self.rest[bytes..];
    }

    fn pass(&mut self, skipped: fn(char) -> bool) {
        self.advance(self.rest.len() - self.rest.trim_start_matches(skipped).len());
    }

    fn read(&mut self) -> Result<Option<(usize, Map<String, Value>)>> {
        self.pass(|character| is_padding(character) || character == ',');
        let line = self.line;
        if self.in_array && self.rest.trim_end() == "]" {
            return Ok(None);
        }
        if self.rest.is_empty() {
            ensure!(!self.in_array, "line {line}: the array never closes; is it truncated?");
            return Ok(None);
        }
        let start = || excerpt(self.rest).split(['\r', '\n']).next().unwrap_or("");
        match first_value(self.rest) {
            Ok((Value::Object(object), length)) => {
                self.advance(length);
                Ok(Some((line, object)))
            }
            Ok(_) => bail!("line {line} is no JSON object, such as {{\"text\": \"…\"}}"),
            Err(error) => {
                // The position in serde's message counts from this object, not from the file.
                let message = error.to_string();
                let cause = message.split(" at line ").next().unwrap_or(&message);
                bail!("line {line} is not valid JSON: {cause}; it starts with {:?}", start())
            }
        }
    }
}

/// The value that `text` starts with, and its length.
fn first_value(text: &str) -> serde_json::Result<(Value, usize)> {
    let mut values = Deserializer::from_str(text).into_iter();
    if let Some(Ok(value)) = values.next() {
        return Ok((value, values.byte_offset()));
    }
    // This is slower, so it comes second. The parser reads no further than an object's last brace.
    let mut input = NanAsNull { rest: text.as_bytes(), token: &[], in_string: false };
    let value = Deserializer::from_reader(&mut input).into_iter().next().transpose()?;
    Ok((value.unwrap_or_default(), text.len() - input.rest.len()))
}

/// Gives `null` in place of `NaN` and the infinities, which Python writes although JSON lacks them.
struct NanAsNull<'a> {
    rest: &'a [u8],
    token: &'a [u8],
    in_string: bool,
}

impl Read for NanAsNull<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.token.is_empty() {
            let words: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
            let word = words.iter().find(|word| !self.in_string && self.rest.starts_with(word));
            let length = word.map_or(1 + usize::from(self.rest.starts_with(b"\\")), |w| w.len());
            let (token, rest) = self.rest.split_at(length.min(self.rest.len()));
            self.in_string ^= token == b"\"";
            (self.token, self.rest) = (if word.is_some() { b"null" } else { token }, rest);
        }
        self.token.read(out)
    }
}

impl Iterator for Objects<'_> {
    type Item = Result<(usize, Map<String, Value>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
