//! The `http` interface: requests to granted origins alone, redirects included.

use std::fs::File;
use std::time::{Duration, Instant};

use url::Url;
use wasmtime::component::Resource;

use crate::bindings::http::{self, HttpError, Response};
use crate::fault::Fault;
use crate::grants::parse_url;
use crate::host::Host;
use crate::host::transport::{Content, Outgoing, failure};
use crate::request::{Body, Request};

const MAX_REDIRECTS: usize = 10;
/// Headers that steer the connection, with which a request could reach past its origin.
const CONNECTION_HEADERS: [&str; 7] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "expect"];
/// The only headers that follow a redirect to another origin, since any other may be a credential.
const HARMLESS_HEADERS: [&str; 4] = ["accept", "content-type", "content-encoding", "user-agent"];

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

    fn release(&mut self, request: Resource<Request>) -> wasmtime::Result<Request> {
        let request = self.table.delete(request)?;
        self.unsent -= request.held;
        Ok(request)
    }

    fn open_body(&mut self, body: Body) -> wasmtime::Result<Result<Content, String>> {
        let file: Result<File, String> = match body {
            Body::Bytes(bytes) => return Ok(Ok(Content::Bytes(bytes))),
            Body::Attachment(seq) => self.attachments.open(seq),
            Body::File(path) => self.with_dir("send", &path, |folder| folder.open(&path))?,
        };
        Ok(file.map(Content::File))
    }

    /// Sends a request and follows its redirects.
    fn exchange(&mut self, mut request: Outgoing) -> Result<Response, HttpError> {
        for redirects in 0..=MAX_REDIRECTS {
            if let Err(refusal) = self.profile.grants.check_origin(&request.url) {
                let why = if redirects > 0 { "the server redirects, but " } else { "" };
                return Err(failure(
                    "denied",
                    self.logger.warn_of_denial(format!("{why}{refusal}")),
                ));
            }
            let response = self.send_with_retries(&request, |host, request| {
                host.transport.send(request, host.profile.budget.transfer)
            })?;
            let location = response.headers.iter().find(|(name, _)| name == "location");
            match (response.status, location) {
                (301..=303 | 307 | 308, Some((_, location))) => {
                    redirect(&mut request, response.status, location)?;
                }
                _ => return Ok(response),
            }
        }
        Err(failure("invalid", format!("the server redirects more than {MAX_REDIRECTS} times")))
    }
}

/// Turns a request into the one that follows a redirect, as browsers do.
fn redirect(request: &mut Outgoing, status: u16, location: &str) -> Result<(), HttpError> {
    let next = request.url.join(location).map_err(|error| error.to_string());
    let next: Url = next
        .and_then(|url| parse_url(url.as_str()))
        .map_err(|problem| failure("invalid", format!("the server redirects, but {problem}")))?;
    let becomes_get = match status {
        301 | 302 => request.method == "POST",
        303 => request.method != "HEAD",
        _ => false,
    };
    if becomes_get {
        request.method = "GET".into();
        request.content = Content::Bytes(Vec::new());
        request.headers.retain(|(name, _)| !name.starts_with("content-"));
    }
    if next.origin() != request.url.origin() {
        request.headers.retain(|(name, _)| HARMLESS_HEADERS.contains(&name.as_str()));
    }
    request.url = next;
    Ok(())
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
    fn send(
        &mut self,
        request: Resource<Request>,
    ) -> wasmtime::Result<Result<Response, HttpError>> {
        let Request { method, url, headers, body, timeout, .. } = self.release(request)?;
        if self.dir.is_none() {
            return Ok(Err(failure("denied", self.unavailable("HTTP"))));
        }
        // Time out before the call's deadline, so that the plugin can still answer "retry later".
        let left = self.time_left();
        let patience = left - (left / 5).min(Duration::from_secs(2));
        let deadline = Instant::now() + timeout.map_or(patience, |timeout| timeout.min(patience));

        let outgoing = self.open_body(body)?.and_then(|content| {
            check_head(&method, &headers)?;
            Ok(Outgoing { method, url: parse_url(&url)?, headers, content, deadline })
        });
        Ok(outgoing.map_err(|problem| failure("invalid", problem)).and_then(|o| self.exchange(o)))
    }
}

impl http::HostRequest for Host {
    fn new(&mut self, method: String, url: String) -> wasmtime::Result<Resource<Request>> {
        let size = method.len() + url.len();
        let (method, body) = (method.to_uppercase(), Body::Bytes(Vec::new()));
        let request = Request { method, url, headers: Vec::new(), body, timeout: None, held: 0 };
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
        let request = self.grow(&request, content.len())?;
        request.body = Body::Bytes(content);
        Ok(())
    }

    fn body_from_attachment(
        &mut self,
        request: Resource<Request>,
        seq: u64,
    ) -> wasmtime::Result<()> {
        self.table.get_mut(&request)?.body = Body::Attachment(seq);
        Ok(())
    }

    fn body_from_file(&mut self, request: Resource<Request>, path: String) -> wasmtime::Result<()> {
        let request = self.grow(&request, path.len())?;
        request.body = Body::File(path);
        Ok(())
    }

    fn timeout(&mut self, request: Resource<Request>, seconds: f64) -> wasmtime::Result<()> {
        self.table.get_mut(&request)?.timeout = Duration::try_from_secs_f64(seconds).ok();
        Ok(())
    }

    fn drop(&mut self, request: Resource<Request>) -> wasmtime::Result<()> {
        self.release(request).map(drop)
    }
}
