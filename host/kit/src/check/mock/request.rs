//! A request as the mock server reads it.

use std::io::{self, BufRead, BufReader, Read};
use std::net::TcpStream;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::check::decode::decompress;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    /// The path and the query.
    pub target: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    /// Decompressed.
    pub body: Vec<u8>,
}

impl Request {
    /// Reads one from the host's own client, which is the only one to call.
    pub(super) fn read(stream: &TcpStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        let mut reader = BufReader::new(stream);
        let first = read_line(&mut reader)?;
        let mut words = first.split(' ').map(String::from);
        let (method, target) = words.next().zip(words.next()).ok_or(io::ErrorKind::InvalidData)?;
        let mut request = Self { method, target, ..Self::default() };
        while let Some((name, value)) = read_line(&mut reader)?.split_once(':') {
            request.headers.push((name.to_lowercase(), value.trim().into()));
        }
        let mut body = Vec::new();
        if request.header("transfer-encoding").is_some() {
            while let Ok(length @ 1..) = u64::from_str_radix(&read_line(&mut reader)?, 16) {
                (&mut reader).take(length).read_to_end(&mut body)?;
                read_line(&mut reader)?;
            }
            read_line(&mut reader)?;
        } else if let Some(length) = request.header("content-length") {
            reader.take(length.parse().unwrap_or(0)).read_to_end(&mut body)?;
        }
        request.body = decompress(body);
        Ok(request)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    /// Its target without the query.
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    /// The fields of its query, as an object.
    pub(super) fn query(&self) -> Value {
        fields(self.target.split_once('?').map_or("", |(_, query)| query))
    }

    /// Its body as JSON, as a list of JSON lines, or as a form's fields; or else null.
    pub(super) fn parsed_body(&self) -> Value {
        let values = serde_json::Deserializer::from_slice(&self.body).into_iter();
        match values.collect::<Result<Vec<Value>, _>>() {
            Ok(mut values) if values.len() <= 1 => values.pop().unwrap_or_default(),
            Ok(lines) => lines.into(),
            Err(_) if self.is_form() => fields(&String::from_utf8_lossy(&self.body)),
            Err(_) => Value::Null,
        }
    }

    pub fn is_form(&self) -> bool {
        self.header("content-type").is_some_and(|kind| kind.contains("x-www-form-urlencoded"))
    }

    /// Its body as JSON if it is that, or else as text.
    pub(super) fn shown_body(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| String::from_utf8_lossy(&self.body).into())
    }
}

fn read_line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line)?;
    Ok(String::from_utf8_lossy(&line).trim_end().into())
}

fn fields(query: &str) -> Value {
    let plain = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into();
    let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| -> (String, String) { (plain(key), plain(value)) }).collect()
}
