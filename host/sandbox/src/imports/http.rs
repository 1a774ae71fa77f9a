//! The `http` interface: putting requests together, and their time within a call.

use std::time::{Duration, Instant};

use wasmtime::component::Resource;

use crate::bindings::http;
use crate::budget::TICK;
use crate::fault::Fault;
use crate::grants::parse_url;
use crate::host::Host;
use crate::host::client::BackgroundRequest;
use crate::host::transport::{Content, Outcome, Outgoing, failure};
use crate::request::{Part, PendingResponse, Request};

/// Headers that steer the connection, with which a request could reach past its origin.
const CONNECTION_HEADERS: [&str; 7] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "expect"];
/// Each file of a body is open while the request is sent.
const MAX_FILES: usize = 64;

impl Host {
    /// The request, once `added` more bytes are counted against the limit for all unsent ones.
    fn grow(
        &mut self,
        request: &Resource<Request>,
        added: usize,
    ) -> wasmtime::Result<&mut Request> {
        let limit = self.profile.budget.transfer;
        self.unsent += added as u64;
        if self.unsent > limit.0 {
            Err(Fault::limit("holds too much in unsent requests", "transfer", limit))?;
        }
        let request = self.table.get_mut(request)?;
        request.held += added as u64;
        Ok(request)
    }

    /// Takes the request out of the table, and its bytes out of the count of unsent ones.
    fn release(&mut self, request: Resource<Request>) -> wasmtime::Result<Request> {
        let request = self.table.delete(request)?;
        self.unsent -= request.held;
        Ok(request)
    }

    fn set_body(&mut self, request: &Resource<Request>, part: Part) -> wasmtime::Result<()> {
        self.table.get_mut(request)?.body.clear();
        self.append_part(request, part)
    }

    fn append_part(&mut self, request: &Resource<Request>, part: Part) -> wasmtime::Result<()> {
        let size = match &part {
            Part::Bytes(bytes) => bytes.len(),
            Part::Attachment(_) => 0,
            Part::File(path) => path.len(),
        };
        self.grow(request, size_of::<Part>() + size)?.body.push(part);
        Ok(())
    }

    fn open_body(&mut self, body: Vec<Part>) -> wasmtime::Result<Result<Content, String>> {
        if body.iter().filter(|part| !matches!(part, Part::Bytes(_))).count() > MAX_FILES {
            return Ok(Err(format!("a body may have {MAX_FILES} files at most")));
        }
        let mut parts = Vec::new();
        for part in body {
            let streamed = |file| Content::of_file(file).map_err(|error| error.to_string());
            parts.push(match part {
                Part::Bytes(bytes) => Ok(Content::Bytes(bytes)),
                Part::Attachment(seq) => self.attachments.open(seq).and_then(streamed),
                Part::File(path) => {
                    self.with_dir("send", &path, |folder| folder.open(&path))?.and_then(streamed)
                }
            });
        }
        Ok(parts.into_iter().collect::<Result<_, _>>().map(Content::Parts))
    }

    /// Checks a request and opens its files. It gives up after `request_time`, or its own timeout.
    fn prepare(
        &mut self,
        Request { method, url, headers, body, timeout, .. }: Request,
        request_time: Duration,
    ) -> wasmtime::Result<Result<Outgoing, http::HttpError>> {
        if self.dir.is_none() {
            return Ok(Err(failure("denied", self.unavailable("HTTP"))));
        }
        let deadline =
            Instant::now() + timeout.map_or(request_time, |timeout| timeout.min(request_time));
        let has_own_timeout = timeout.is_some();
        let outgoing = self.open_body(body)?.and_then(|content| {
            check_head(&method, &headers)?;
            let url = parse_url(&url)?;
            Ok(Outgoing { method, url, headers, content, deadline, has_own_timeout })
        });
        Ok(outgoing.map_err(|problem| failure("invalid", problem)))
    }

    /// Sends a request within the time of the call in progress.
    fn send_now(&mut self, request: Outgoing) -> Outcome {
        let client = self.client.clone();
        let mut wait = |pause: Duration| {
            let has_time = pause < self.time_left();
            if has_time {
                self.wait(pause);
            }
            has_time
        };
        let (outcome, extension) = client.send(request, &mut wait);
        self.extend_call(extension);
        outcome
    }

    /// Waits at most `longest`. The time in which the body advances is not held against the call.
    fn wait_for(&mut self, running: &mut BackgroundRequest, longest: Duration) -> Option<Outcome> {
        let began = Instant::now();
        let margin = self.time_left() - request_time(self.time_left());
        loop {
            let left = longest.saturating_sub(began.elapsed());
            let left = left.min(self.time_left().saturating_sub(margin));
            let (outcome, extension) = running.wait(left.min(TICK));
            self.extend_call(extension);
            if outcome.is_some() || left.is_zero() {
                return outcome;
            }
        }
    }
}

/// How long a request may take. It ends before the call's deadline, so that the plugin can still
/// answer "retry later".
fn request_time(time_left: Duration) -> Duration {
    time_left - (time_left / 5).min(Duration::from_secs(2))
}

fn check_head(method: &str, headers: &[(String, String)]) -> Result<(), String> {
    if !["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"].contains(&method) {
        return Err(format!("a plugin cannot send the method {method:?}"));
    }
    let is_the_hosts =
        |name: &str| CONNECTION_HEADERS.contains(&name) || name.starts_with("proxy-");
    match headers.iter().find(|(name, _)| is_the_hosts(name)) {
        Some((name, _)) => Err(format!("the header {name} is the host's to set; leave it out")),
        None => Ok(()),
    }
}

impl http::Host for Host {
    fn send(&mut self, request: Resource<Request>) -> wasmtime::Result<Outcome> {
        let request = self.release(request)?;
        let outgoing = self.prepare(request, request_time(self.time_left()))?;
        Ok(outgoing.and_then(|outgoing| self.send_now(outgoing)))
    }

    fn send_in_background(
        &mut self,
        request: Resource<Request>,
    ) -> wasmtime::Result<Resource<PendingResponse>> {
        let request = self.table.delete(request)?;
        let held = request.held;
        let outgoing = self.prepare(request, request_time(self.profile.budget.call.0))?;
        let running = outgoing.and_then(|outgoing| self.client.send_in_background(outgoing));
        Ok(self.table.push(PendingResponse { running, held })?)
    }
}

impl http::HostPendingResponse for Host {
    fn wait(
        &mut self,
        pending: Resource<PendingResponse>,
        seconds: f64,
    ) -> wasmtime::Result<Option<Outcome>> {
        // `max` also turns NaN into 0.
        let longest = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        let answered = Err(failure("invalid", "this request has had its answer".into()));
        match std::mem::replace(&mut self.table.get_mut(&pending)?.running, answered) {
            Ok(mut running) => {
                let outcome = self.wait_for(&mut running, longest);
                if outcome.is_none() {
                    self.table.get_mut(&pending)?.running = Ok(running);
                }
                Ok(outcome)
            }
            Err(error) => Ok(Some(Err(error))),
        }
    }

    fn drop(&mut self, pending: Resource<PendingResponse>) -> wasmtime::Result<()> {
        self.unsent -= self.table.delete(pending)?.held;
        Ok(())
    }
}

impl http::HostRequest for Host {
    fn new(&mut self, method: String, url: String) -> wasmtime::Result<Resource<Request>> {
        let size = method.len() + url.len();
        let (method, headers, body) = (method.to_uppercase(), Vec::new(), Vec::new());
        let request = Request { method, url, headers, body, timeout: None, held: 0 };
        let request = self.table.push(request)?;
        self.grow(&request, size)?;
        Ok(request)
    }

    fn header(
        &mut self,
        request: Resource<Request>,
        name: String,
        value: String,
    ) -> wasmtime::Result<()> {
        let size = size_of::<(String, String)>() + name.len() + value.len();
        self.grow(&request, size)?.headers.push((name.to_lowercase(), value));
        Ok(())
    }

    fn body(&mut self, request: Resource<Request>, content: Vec<u8>) -> wasmtime::Result<()> {
        self.set_body(&request, Part::Bytes(content))
    }

    fn body_from_attachment(
        &mut self,
        request: Resource<Request>,
        seq: u64,
    ) -> wasmtime::Result<()> {
        self.set_body(&request, Part::Attachment(seq))
    }

    fn body_from_file(&mut self, request: Resource<Request>, path: String) -> wasmtime::Result<()> {
        self.set_body(&request, Part::File(path))
    }

    fn append_bytes(&mut self, request: Resource<Request>, bytes: Vec<u8>) -> wasmtime::Result<()> {
        self.append_part(&request, Part::Bytes(bytes))
    }

    fn append_attachment(&mut self, request: Resource<Request>, seq: u64) -> wasmtime::Result<()> {
        self.append_part(&request, Part::Attachment(seq))
    }

    fn append_file(&mut self, request: Resource<Request>, path: String) -> wasmtime::Result<()> {
        self.append_part(&request, Part::File(path))
    }

    fn timeout(&mut self, request: Resource<Request>, seconds: f64) -> wasmtime::Result<()> {
        self.table.get_mut(&request)?.timeout = Duration::try_from_secs_f64(seconds).ok();
        Ok(())
    }

    fn drop(&mut self, request: Resource<Request>) -> wasmtime::Result<()> {
        self.release(request).map(drop)
    }
}
