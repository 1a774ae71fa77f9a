//! JSON Lines. Objects that span lines, or that stand in one array, are read too.

use anyhow::{Result, bail, ensure};
use serde_json::{Deserializer, Map, Value};

use super::encoding::{Utf8, count_lines};
use super::{Cell, Place, Visit, excerpt};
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
            visit(Place::Line(line), &columns.iter().map(cell).collect::<Vec<_>>())?;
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

/// The value that `text` starts with, and its length. Python writes a missing number as `NaN`,
/// which JSON lacks; it and the infinities are read as `null`.
fn first_value(text: &str) -> serde_json::Result<(Value, usize)> {
    let mut values = Deserializer::from_str(text).into_iter();
    let error = match values.next().transpose() {
        Ok(value) => return Ok((value.unwrap_or_default(), values.byte_offset())),
        Err(error) if !text.starts_with('{') => return Err(error),
        Err(error) => error,
    };
    let (mut mended, mut rest) = (String::new(), text);
    let (mut depth, mut quoted, mut escaped) = (0, false, false);
    while let Some(character) = rest.chars().next() {
        let words = ["NaN", "Infinity", "-Infinity"];
        if !quoted && let Some(after) = words.iter().find_map(|word| rest.strip_prefix(word)) {
            mended.push_str("null");
            rest = after;
            continue;
        }
        mended.push(character);
        rest = &rest[character.len_utf8()..];
        match character {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            '"' => quoted = !quoted,
            '{' if !quoted => depth += 1,
            '}' if !quoted => depth -= 1,
            // A string or an object that was cut off would otherwise draw in the rest of the file.
            '\r' | '\n' if quoted || rest.starts_with('{') => break,
            _ => {}
        }
        if depth == 0 {
            return Ok((serde_json::from_str(&mended)?, text.len() - rest.len()));
        }
    }
    Err(error)
}

impl Iterator for Objects<'_> {
    type Item = Result<(usize, Map<String, Value>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
