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
use std::time::{Duration, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::bindings::roundpen::plugin::http as wit;
use crate::record::Attachment;
use crate::{Context, Error, Result, Retry, host, system};

/// A request being put together.
#[must_use = "a request does nothing until it is sent"]
pub struct Request {
    inner: host::http::Request,
    /// The method and the URL without its query, for messages.
    label: String,
}

/// The fields and files of a `multipart/form-data` body. Files are streamed.
#[derive(Default)]
#[must_use]
pub struct Form {
    /// Each part's headers and content.
    parts: Vec<(String, Content)>,
}

/// The content of a file in a [`Form`].
pub enum Content {
    /// These bytes.
    Bytes(Vec<u8>),
    /// An image or artifact.
    Attachment(Attachment),
    /// The file at this path in the plugin's own folder.
    File(String),
}

impl Form {
    /// A form with nothing in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a field of text.
    pub fn field(mut self, name: &str, value: &str) -> Self {
        self.parts.push((format!("name={}", quoted(name)), Content::Bytes(value.into())));
        self
    }

    /// Adds a file, with a content type such as `image/png`.
    pub fn file(
        mut self,
        name: &str,
        filename: &str,
        content_type: &str,
        content: Content,
    ) -> Self {
        let (name, filename) = (quoted(name), quoted(filename));
        let head = format!("name={name}; filename={filename}\r\nContent-Type: {content_type}");
        self.parts.push((head, content));
        self
    }
}

/// A name in a form, escaped as browsers do.
fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "%22").replace('\r', "%0D").replace('\n', "%0A"))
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

    /// Sends a form as the body, with its content type.
    pub fn form(self, form: Form) -> Self {
        let boundary = format!("{:016x}{:016x}", system::random_bits(), system::random_bits());
        self.inner.body(&[]);
        for (head, content) in form.parts {
            let head = format!("--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n");
            self.inner.append_bytes(head.as_bytes());
            match content {
                Content::Bytes(bytes) => self.inner.append_bytes(&bytes),
                Content::Attachment(attachment) => self.inner.append_attachment(attachment.seq),
                Content::File(path) => self.inner.append_file(&path),
            }
            self.inner.append_bytes(b"\r\n");
        }
        self.inner.append_bytes(format!("--{boundary}--\r\n").as_bytes());
        self.header("Content-Type", &format!("multipart/form-data; boundary={boundary}"))
    }

    /// Gives up after this long. Without it, a request gives up shortly before the call's deadline,
    /// and a tracker's upload goes on for as long as it advances.
    pub fn timeout(self, time: Duration) -> Self {
        self.inner.timeout(time.as_secs_f64());
        self
    }

    /// Waits for the answer, whatever its status. No answer in time is a [`Retry`].
    pub fn send(self) -> Result<Response> {
        response(host::http::send(self.inner), self.label)
    }

    /// Sends it without waiting. The request may outlast this call, so a large upload does not
    /// delay later records.
    pub fn send_in_background(self) -> PendingResponse {
        PendingResponse { inner: host::http::send_in_background(self.inner), label: self.label }
    }
}

/// A request that is under way. Dropping it cancels the request.
#[must_use = "dropping it cancels the request"]
pub struct PendingResponse {
    inner: host::http::PendingResponse,
    label: String,
}

impl PendingResponse {
    /// Waits at most `longest` for what [`Request::send`] would give; `None` while the request goes
    /// on. The wait ends before the call's deadline, which moves while a tracker's upload advances.
    pub fn wait(&self, longest: Duration) -> Result<Option<Response>> {
        let outcome = self.inner.wait(longest.as_secs_f64());
        outcome.map(|outcome| response(outcome, self.label.clone())).transpose()
    }
}

fn response(outcome: Result<wit::Response, wit::HttpError>, label: String) -> Result<Response> {
    match outcome {
        Ok(wit::Response { status, headers, body }) => {
            Ok(Response { status, headers, body, label })
        }
        Err(error) if matches!(error.kind.as_str(), "unreachable" | "timeout") => {
            Err(Retry::new(error.message).into())
        }
        Err(error) => Err(Error::msg(error.message)),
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
        let found = self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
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

    /// The pause that `Retry-After` asks for, in seconds or as a date.
    pub fn retry_after(&self) -> Option<Duration> {
        let value = self.header("retry-after")?.trim();
        let seconds = value.parse().ok().or_else(|| {
            let date = httpdate::parse_http_date(value).ok()?.duration_since(UNIX_EPOCH).ok()?;
            Some((date.as_secs_f64() - system::now()).max(0.0))
        });
        Duration::try_from_secs_f64(seconds?).ok()
    }

    /// Passes a 2xx answer on. 408, 429, 500, 502, 503 and 504 become a [`Retry`] that honours
    /// `Retry-After`, and any other status a fatal error.
    pub fn require_success(self) -> Result<Self> {
        self.require_success_or_retry(|status| matches!(status, 408 | 429 | 500 | 502..=504))
    }

    /// Like [`Response::require_success`], for a service with its own rule of what to retry.
    pub fn require_success_or_retry(self, is_retried: impl FnOnce(u16) -> bool) -> Result<Self> {
        if (200..300).contains(&self.status) {
            return Ok(self);
        }
        let excerpt: String = self.text().trim().chars().take(300).collect();
        let message = format!("{} answered {} {excerpt}", self.label, self.status);
        let message = message.trim_end().to_owned();
        if is_retried(self.status) {
            Err(Retry::new(message).after(self.retry_after()).into())
        } else {
            Err(Error::msg(message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        // The fake clock stands at 08:00:00 on that day.
        for (value, seconds) in [
            ("7", Some(7.0)),
            ("0.5", Some(0.5)),
            ("Fri, 15 Jan 2027 08:01:30 GMT", Some(90.0)),
            ("Fri, 15 Jan 2027 07:00:00 GMT", Some(0.0)),
            ("-1", None),
            ("soon", None),
        ] {
            let mut response = Response::new(429, "");
            response.headers.push(("retry-after".into(), value.into()));
            assert_eq!(response.retry_after(), seconds.map(Duration::from_secs_f64), "{value}");
        }
    }

    #[test]
    fn a_name_cannot_break_out_of_its_part_of_a_form() {
        fake::serve("https://a.test", |_| Some(Response::new(200, "")));
        let file = Content::Attachment(fake::attach("PNG"));
        let form = Form::new().field("a\"\r\n", "1").file("f", "é.png", "image/png", file);
        post("https://a.test").form(form).send().unwrap();
        let sent = fake::sent().remove(0);
        let boundary = sent.headers["content-type"].split_once("boundary=").unwrap().1;
        assert_eq!(
            String::from_utf8(sent.body).unwrap().replace(boundary, "B"),
            "--B\r\nContent-Disposition: form-data; name=\"a%22%0D%0A\"\r\n\r\n1\r\n\
             --B\r\nContent-Disposition: form-data; name=\"f\"; filename=\"é.png\"\r\n\
             Content-Type: image/png\r\n\r\nPNG\r\n--B--\r\n"
        );
    }
}
