//! GET requests for a plugin's file: with redirects, a few retries, and a bounded wait.

use std::io::{ErrorKind, Read};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode_str;
use roundpen_core::config::{Seconds, Size};
use ureq::http::{HeaderMap, StatusCode};
use url::Url;

use crate::host::transport::{is_loopback, is_transient_status, new_agent};

const MAX_REDIRECTS: usize = 10;
/// The pauses before the second and the third try.
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
/// A server that sends nothing for this long is given up on.
const IDLE_TIMEOUT: Seconds = Seconds(Duration::from_secs(30));

pub struct Client {
    time: Seconds,
    deadline: Instant,
    /// Whether it speaks plain HTTP to this machine, as registries' own clients do.
    pub allows_plain_loopback: bool,
}

pub struct Answer {
    pub status: StatusCode,
    headers: HeaderMap,
    /// Empty unless the request succeeded.
    body: Vec<u8>,
    /// Messages name this alone, since a path or a query may hold a secret.
    origin: String,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn into_body(self) -> Result<Vec<u8>> {
        let advice = match self.status.as_u16() {
            200 => return Ok(self.body),
            401 | 403 => "; if the plugin is private, download it yourself and name the file",
            404 => "; check the address",
            _ => "",
        };
        bail!("{} answered {}{advice}", self.origin, self.status)
    }
}

/// What the thread of a request reports.
enum Progress {
    Receiving,
    Done(Result<Answer, ureq::Error>),
}

impl Client {
    /// A client that has `time` for all its requests together.
    pub fn new(time: Seconds) -> Self {
        Self { time, deadline: Instant::now() + time.0, allows_plain_loopback: false }
    }

    /// The answer at the end of any redirects, with a body of at most `limit`.
    pub fn get(&self, mut url: Url, headers: &[(&str, String)], limit: Size) -> Result<Answer> {
        let mut headers = headers.to_vec();
        for _ in 0..=MAX_REDIRECTS {
            let is_plain_allowed = self.allows_plain_loopback && is_loopback(&url);
            ensure!(
                url.scheme() == "https" || (url.scheme() == "http" && is_plain_allowed),
                "the server refers to {}://{}, and plugins are fetched over HTTPS alone",
                url.scheme(),
                url.host_str().unwrap_or_default()
            );
            let answer = self.get_with_retries(&url, &headers, limit)?;
            let Some(location) =
                answer.header("location").filter(|_| answer.status.is_redirection())
            else {
                return Ok(answer);
            };
            let next = url.join(location);
            let next = next.with_context(|| format!("{} redirects to no URL", answer.origin))?;
            // A registry's token is not for the storage service that holds its blobs.
            headers.retain(|(name, _)| *name != "authorization" || next.origin() == url.origin());
            url = next;
        }
        bail!("it is redirected more than {MAX_REDIRECTS} times")
    }

    fn get_with_retries(
        &self,
        url: &Url,
        headers: &[(&str, String)],
        limit: Size,
    ) -> Result<Answer> {
        let mut pauses = PAUSES.into_iter();
        loop {
            let result = self.get_once(url, headers, limit)?;
            match pauses.next().filter(|pause| *pause < self.time_left()) {
                Some(pause) if is_transient(&result) => thread::sleep(pause),
                _ => return result.map_err(|error| self.explain(&error, url, limit)),
            }
        }
    }

    /// The request runs on a thread, since the HTTP client has no limit on silence of its own.
    fn get_once(
        &self,
        url: &Url,
        headers: &[(&str, String)],
        limit: Size,
    ) -> Result<Result<Answer, ureq::Error>> {
        let origin = url.origin().ascii_serialization();
        let agent = new_agent(url).map_err(anyhow::Error::msg)?;
        let mut request = agent.get(&url[..url::Position::AfterQuery]);
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        if !url.username().is_empty() || url.password().is_some() {
            // The HTTP client would send the login with its escapes.
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let login: Vec<u8> = percent_decode_str(&login).collect();
            request = request.header("authorization", format!("Basic {}", STANDARD.encode(login)));
        }
        let request = request.config().timeout_global(Some(self.time_left())).build();
        let (sender, reports) = mpsc::channel();
        let own_origin = origin.clone();
        let exchange = move || {
            let answer = request.call().and_then(|head| receive(head, own_origin, limit, &sender));
            drop(sender.send(Progress::Done(answer)));
        };
        thread::Builder::new().name("fetch".into()).spawn(exchange)?;
        loop {
            match reports.recv_timeout(IDLE_TIMEOUT.0.min(self.time_left())) {
                Ok(Progress::Receiving) => {}
                Ok(Progress::Done(result)) => return Ok(result),
                Err(_) if self.time_left().is_zero() => return Err(self.too_slow()),
                Err(_) => bail!("{origin} has sent nothing for {IDLE_TIMEOUT}"),
            }
        }
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn too_slow(&self) -> anyhow::Error {
        anyhow!("it took longer than {}; if it needs more, raise limits.fetch", self.time)
    }

    fn explain(&self, error: &ureq::Error, url: &Url, limit: Size) -> anyhow::Error {
        let (origin, cause) = (url.origin().ascii_serialization(), error.to_string());
        match error {
            ureq::Error::Timeout(_) => self.too_slow(),
            ureq::Error::BodyExceedsLimit(_) => anyhow!("{origin} sends more than {limit}"),
            ureq::Error::BadUri(_) => anyhow!("bad address at {origin}"),
            _ if cause.contains("certificate") => anyhow::Error::new(Untrusted(origin, cause)),
            _ => anyhow!(
                "cannot reach {origin}: {cause}. For a machine without a network, run `roundpen \
                 plugin inspect` with this address on one that has, and share ROUNDPEN_CACHE"
            ),
        }
    }
}

/// A server speaks TLS, but its certificate is refused: its origin, and why.
#[derive(Debug)]
pub struct Untrusted(String, String);

impl std::fmt::Display for Untrusted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot trust {}: {}; for a private authority, set SSL_CERT_FILE", self.0, self.1)
    }
}

impl std::error::Error for Untrusted {}

fn receive(
    response: ureq::http::Response<ureq::Body>,
    origin: String,
    limit: Size,
    progress: &Sender<Progress>,
) -> Result<Answer, ureq::Error> {
    let (head, body) = response.into_parts();
    let mut answer =
        Answer { status: head.status, headers: head.headers, body: Vec::new(), origin };
    if !answer.status.is_success() {
        return Ok(answer);
    }
    if body.content_length().is_some_and(|length| length > limit.0) {
        return Err(ureq::Error::BodyExceedsLimit(limit.0));
    }
    let (mut reader, mut chunk) = (body.into_with_config().limit(limit.0).reader(), [0; 1 << 16]);
    // It ends early if nobody waits any more.
    while progress.send(Progress::Receiving).is_ok() {
        match reader.read(&mut chunk)? {
            0 => break,
            count => answer.body.extend_from_slice(&chunk[..count]),
        }
    }
    Ok(answer)
}

/// Whether the server is busy, or the connection broke.
fn is_transient(result: &Result<Answer, ureq::Error>) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, Interrupted, UnexpectedEof};
    match result {
        Ok(answer) => is_transient_status(answer.status.as_u16()),
        Err(ureq::Error::Io(error)) => matches!(
            error.kind(),
            BrokenPipe | ConnectionAborted | ConnectionReset | Interrupted | UnexpectedEof
        ),
        Err(_) => false,
    }
}
