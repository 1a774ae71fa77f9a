//! HTTP and HTTPS, to the origins that the run file grants.
//!
//! With `?`, a server that is down or busy becomes a [`Retry`], and any other failure is fatal.
//!
//! ```no_run
//! # use roundpen_sdk::prelude::*;
//! # fn post(token: &str) -> Result {
//! let request = http::post("https://example.org/runs").bearer(token).json(&json!({"step": 1}));
//! request.send()?.require_success()?;
//! # Ok(()) }
//! ```

use std::borrow::Cow;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::record::Attachment;
use crate::{Context, Error, Result, Retry, host};

/// A request being put together.
#[must_use = "a request does nothing until it is sent"]
pub struct Request {
    inner: host::http::Request,
    /// The method and the URL without its query, for messages.
    label: String,
}

/// A `GET` request.
pub fn get(url: &str) -> Request {
    Request::new("GET", url)
}

/// A `POST` request.
pub fn post(url: &str) -> Request {
    Request::new("POST", url)
}

/// A `PUT` request.
pub fn put(url: &str) -> Request {
    Request::new("PUT", url)
}

/// Percent-encodes one segment of a path, or one value of a query.
pub fn encode(text: &str) -> String {
    let mut encoded = String::with_capacity(text.len());
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) {
            encoded.push(byte.into());
        } else {
            encoded.push_str(&format!("%{byte:02X}"));
        }
    }
    encoded
}

impl Request {
    /// A request with any method.
    pub fn new(method: &str, url: &str) -> Self {
        let label = format!("{method} {}", url.split('?').next().unwrap_or(url));
        Self { inner: host::http::Request::new(method, url), label }
    }

    /// Adds a header.
    pub fn header(self, name: &str, value: &str) -> Self {
        self.inner.header(name, value);
        self
    }

    /// Adds `Authorization: Bearer TOKEN`.
    pub fn bearer(self, token: &str) -> Self {
        self.header("Authorization", &format!("Bearer {token}"))
    }

    /// Sends these bytes as the body.
    pub fn body(self, content: impl AsRef<[u8]>) -> Self {
        self.inner.body(content.as_ref());
        self
    }

    /// Sends JSON as the body, with its content type. `json!` turns NaN and the infinities into
    /// null; [`json_number`](crate::record::json_number) keeps them.
    pub fn json(self, value: &Value) -> Self {
        self.header("Content-Type", "application/json").body(value.to_string())
    }

    /// Streams an image or artifact as the body; it never enters the plugin's memory.
    pub fn attachment(self, attachment: Attachment) -> Self {
        self.inner.body_from_attachment(attachment.seq);
        self
    }

    /// Streams a file in the plugin's own folder as the body.
    pub fn file(self, path: &str) -> Self {
        self.inner.body_from_file(path);
        self
    }

    /// Gives up after this long, instead of shortly before the call's deadline.
    pub fn timeout(self, time: Duration) -> Self {
        self.inner.timeout(time.as_secs_f64());
        self
    }

    /// Waits for the answer, whatever its status. No answer in time is a [`Retry`].
    pub fn send(self) -> Result<Response> {
        match host::http::send(self.inner) {
            Ok(answer) => Ok(Response {
                status: answer.status,
                headers: answer.headers,
                body: answer.body,
                label: self.label,
            }),
            Err(error) if matches!(error.kind.as_str(), "unreachable" | "timeout") => {
                Err(Retry::new(error.message).into())
            }
            Err(error) => Err(Error::msg(error.message)),
        }
    }
}

/// A server's answer.
#[derive(Clone, Debug, Default)]
pub struct Response {
    /// Such as 200.
    pub status: u16,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    /// The whole body.
    pub body: Vec<u8>,
    label: String,
}

impl Response {
    /// An answer for a fake server to give.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }

    /// The value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    /// The body as text.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// The body as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body)
            .with_context(|| format!("{}: the answer is not the JSON expected", self.label))
    }

    /// Passes a 2xx answer on. 408, 429, 500, 502, 503 and 504 become a [`Retry`] that honours the
    /// seconds in `Retry-After`, and any other status a fatal error.
    pub fn require_success(self) -> Result<Self> {
        if (200..300).contains(&self.status) {
            return Ok(self);
        }
        let excerpt: String = self.text().trim().chars().take(300).collect();
        let message = format!("{} answered {} {excerpt}", self.label, self.status);
        let message = message.trim_end().to_owned();
        if !matches!(self.status, 408 | 429 | 500 | 502..=504) {
            return Err(Error::msg(message));
        }
        let seconds = self.header("retry-after").and_then(|value| value.trim().parse().ok());
        Err(Retry::new(message).after(seconds.map(Duration::from_secs)).into())
    }
}
