//! JSON Lines. Objects that span lines, or that stand in one array, are read too.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::{self, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::cell::{Cell, Position, Visit};
use super::encoding::{Utf8, count_lines};
use super::json_list;
use super::limits::{MAX_ROW_BYTES, check_columns, check_name};
use crate::notes;
use crate::spelling::{excerpt, fuzzy_key, is_padding};

/// How many objects are searched for the names of columns.
const OBJECTS_SEARCHED: usize = 100;

/// A file of JSON objects.
pub struct Json {
    pub text: Utf8,
    /// The keys of the first objects.
    pub columns: Vec<String>,
    /// The [`fuzzy_key`] of each column.
    known: HashSet<String>,
}

impl Json {
    /// Finds the columns.
    pub fn new(text: Utf8) -> Result<Self> {
        let (mut columns, mut known) = (Vec::new(), HashSet::new());
        for object in Objects::new(text.as_str()?).take(OBJECTS_SEARCHED) {
            let mut keys: Vec<String> = object?.1.0.into_iter().map(|(key, _)| key).collect();
            let mut seen = HashSet::new();
            keys.retain(|key| !known.contains(&fuzzy_key(key)) && seen.insert(key.clone()));
            known.extend(keys.iter().map(|key| fuzzy_key(key)));
            columns.extend(keys);
            check_columns(columns.len())?;
        }
        Ok(Self { text, columns, known })
    }

    /// Whether `text` starts with a JSON object.
    pub fn starts_with_object(text: &str) -> bool {
        matches!(Objects::new(text).next(), Some(Ok(_)))
    }

    /// Visits the values of `columns` in each object.
    pub fn for_each(&self, columns: &[usize], visit: Visit) -> Result<()> {
        let names: HashSet<&String> = self.columns.iter().collect();
        let is_late = |key: &String| !names.contains(key) && !self.known.contains(&fuzzy_key(key));
        let mut has_late_key = false;
        for object in Objects::new(self.text.as_str()?) {
            let (line, Object(entries)) = object?;
            if !has_late_key && let Some((key, _)) = entries.iter().find(|entry| is_late(&entry.0))
            {
                has_late_key = true;
                notes::warn(format!(
                    "the key {:?} is not read, since the first {OBJECTS_SEARCHED} objects lack it; \
                     if it is needed, add it to the first, even as null",
                    excerpt(key)
                ));
            }
            let exact: HashMap<&str, &RawValue> =
                entries.iter().map(|(key, value)| (&**key, &**value)).collect();
            let mut by_fuzzy_key: Option<HashMap<String, &RawValue>> = None;
            let mut cell = |&at: &usize| {
                let name = &self.columns[at];
                let value = exact.get(&**name).copied().or_else(|| {
                    let keyed = entries.iter().rev().map(|(key, value)| (fuzzy_key(key), &**value));
                    by_fuzzy_key
                        .get_or_insert_with(|| keyed.collect())
                        .get(&fuzzy_key(name))
                        .copied()
                });
                let cell = value.map_or(Ok(Cell::Empty), cell_of);
                cell.map_err(|error| anyhow::anyhow!("{}", cause(&error))).with_context(|| {
                    format!("line {line}, column \"{}\" cannot be read", excerpt(name))
                })
            };
            let cells = columns.iter().map(&mut cell).collect::<Result<Vec<_>>>()?;
            visit(Position::Line(line), &cells)?;
        }
        Ok(())
    }
}

fn cell_of(value: &RawValue) -> serde_json::Result<Cell<'_>> {
    let text = value.get();
    if text.starts_with('[') {
        return json_list::parse(text);
    }
    if text.starts_with('{') {
        return Ok(Cell::Other("an object"));
    }
    Ok(match serde_json::from_str(text)? {
        Value::Bool(truth) => Cell::Text(truth.to_string().into()),
        Value::String(text) => Cell::Text(text.into()),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => Cell::Integer(whole),
            None => number.as_f64().map_or(Cell::Empty, Cell::Float),
        },
        _ => Cell::Empty,
    })
}

/// Serde's message without its position, which counts from the value and not from the file's start.
fn cause(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |split| split.0).to_owned()
}

/// An object whose values are not parsed yet, so that it takes no more memory than its text.
struct Object(Vec<(String, Box<RawValue>)>);

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Object {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry::<String, _>()? {
            let checked = check_name("key", &key).and(check_columns(self.0.len() + 1));
            checked.map_err(de::Error::custom)?;
            self.0.push((key, value));
        }
        Ok(self)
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
        objects.skip_chars(is_padding);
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

    fn skip_chars(&mut self, skipped: fn(char) -> bool) {
        self.advance(self.rest.len() - self.rest.trim_start_matches(skipped).len());
    }

    fn read(&mut self) -> Result<Option<(usize, Object)>> {
        self.skip_chars(|character| is_padding(character) || character == ',');
        let line = self.line;
        if self.in_array && self.rest.trim_end() == "]" {
            return Ok(None);
        }
        if self.rest.is_empty() {
            ensure!(!self.in_array, "line {line}: the array never closes; is it truncated?");
            return Ok(None);
        }
        let allowed = &self.rest[..self.rest.floor_char_boundary(MAX_ROW_BYTES)];
        let (object, length) = match first_object(allowed) {
            Ok(found) => found,
            Err(error) if error.is_eof() && allowed.len() < self.rest.len() => {
                bail!("line {line} is longer than the limit of {} MiB", MAX_ROW_BYTES >> 20)
            }
            Err(error) if error.is_data() && !allowed.starts_with('{') => {
                bail!("line {line} is no JSON object, such as {{\"text\": \"…\"}}")
            }
            Err(error) if error.is_data() => bail!("line {line}: {}", cause(&error)),
            Err(error) => {
                let start = excerpt(self.rest).split(['\r', '\n']).next().unwrap_or("");
                bail!("line {line} is not valid JSON: {}; it starts with {start:?}", cause(&error))
            }
        };
        self.advance(length);
        Ok(Some((line, object)))
    }
}

/// The object that `text` starts with, and its length.
fn first_object(text: &str) -> serde_json::Result<(Object, usize)> {
    let mut objects = Deserializer::from_str(text).into_iter();
    match objects.next() {
        Some(Ok(object)) => return Ok((object, objects.byte_offset())),
        Some(Err(error)) if !error.is_syntax() => return Err(error),
        _ => {}
    }
    // This is slower, so it comes second. The parser reads no further than an object's last brace.
    let mut input = NanAsNull { rest: text.as_bytes(), token: &[], in_string: false };
    let object = Object::deserialize(&mut Deserializer::from_reader(&mut input))?;
    Ok((object, text.len() - input.rest.len()))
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
    type Item = Result<(usize, Object)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
