//! Requests within a plugin's grants, redirects included, on its own thread or in the background.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use roundpen_core::plugin::Kind;
use url::Url;

use super::hook_retry::HookRetry;
use super::logger::Logger;
use super::socket::Deadline;
use super::transport::{Content, Outcome, Outgoing, Transport, failure};
use super::upload_addresses::UploadAddresses;
use crate::bindings::http::HttpError;
use crate::grants::parse_url;
use crate::profile::{Profile, lock};

const MAX_REDIRECTS: usize = 10;
/// Requests that one instance may have under way in the background.
const MAX_IN_BACKGROUND: usize = 8;
/// A smaller body is sent at once, so its progress does not extend the deadline.
const MIN_UPLOAD_BYTES: u64 = 64 << 10;
/// The only headers that follow a redirect to another origin, since any other may be a credential.
const HARMLESS_HEADERS: [&str; 4] = ["accept", "content-type", "content-encoding", "user-agent"];

/// Pauses before a retry, or returns false if the plugin's call has no time for that.
pub type Wait<'a> = &'a mut dyn FnMut(Duration) -> bool;

/// One instance's HTTP client.
#[derive(Clone)]
pub struct Client {
    profile: Arc<Profile>,
    logger: Logger,
    shared: Arc<Mutex<Shared>>,
    retry: Arc<HookRetry>,
}

#[derive(Default)]
struct Shared {
    upload_addresses: UploadAddresses,
    /// Each serves one request at a time, and keeps its connections for the next.
    idle_transports: Vec<Transport>,
    in_background: usize,
}

impl Client {
    pub fn new(profile: Arc<Profile>, logger: Logger) -> Self {
        Self { profile, logger, shared: Arc::default(), retry: Arc::default() }
    }

    /// Sends a request, and says how much time the progress of its body added to its deadline.
    pub fn send(&self, request: Outgoing, wait: Wait<'_>) -> (Outcome, Duration) {
        let mut transport = self.transport_for(&request);
        let wait = (self.profile.kind == Kind::Hook).then_some(wait);
        let outcome = self.exchange(&mut transport, request, wait);
        let extension = transport.deadline.extension();
        lock(&self.shared).idle_transports.push(transport);
        (outcome, extension)
    }

    /// Sends a request on a thread of its own.
    pub fn send_in_background(&self, request: Outgoing) -> Result<BackgroundRequest, HttpError> {
        if lock(&self.shared).in_background == MAX_IN_BACKGROUND {
            let problem = format!("{MAX_IN_BACKGROUND} requests are under way; wait for one");
            return Err(failure("invalid", problem));
        }
        let mut transport = self.transport_for(&request);
        let (deadline, client) = (transport.deadline.clone(), self.clone());
        let (sender, receiver) = mpsc::channel();
        let log = tracing::dispatcher::get_default(Clone::clone);
        let send = move || {
            let _log = tracing::dispatcher::set_default(&log);
            let outcome = client.exchange(&mut transport, request, None);
            lock(&client.shared).in_background -= 1;
            // Nobody listens to a request that was dropped.
            let _ = sender.send((outcome, transport));
        };
        let mut shared = lock(&self.shared);
        thread::Builder::new().name("plugin-http".into()).spawn(send).map_err(|error| {
            failure("unreachable", format!("cannot start a thread for the request: {error}"))
        })?;
        shared.in_background += 1;
        Ok(BackgroundRequest {
            client: self.clone(),
            receiver,
            deadline: Some(deadline),
            extension: Duration::ZERO,
        })
    }

    fn transport_for(&self, request: &Outgoing) -> Transport {
        let transport = lock(&self.shared).idle_transports.pop().unwrap_or_default();
        // Training waits for a hook, so its deadline never moves.
        let follows_progress = self.profile.kind == Kind::Tracker
            && !request.has_own_timeout
            && request.content.length() >= MIN_UPLOAD_BYTES;
        transport.deadline.set(request.deadline, follows_progress);
        transport
    }

    /// Sends a request and follows its redirects. With `wait`, it retries the one hop that failed,
    /// so that a `POST` which the server has already carried out and redirected is not repeated.
    fn exchange(
        &self,
        transport: &mut Transport,
        mut request: Outgoing,
        mut wait: Option<Wait<'_>>,
    ) -> Outcome {
        let (grants, limit) = (&self.profile.grants, self.profile.budget.transfer);
        for redirects in 0..=MAX_REDIRECTS {
            let granted = grants.check_origin(&request.url);
            if let Err(refusal) = &granted {
                self.check_upload(&request, refusal, redirects > 0)?;
            }
            let response = match &mut wait {
                Some(wait) => {
                    self.retry.send(&request, || transport.send(&request, limit), wait)?
                }
                None => transport.send(&request, limit)?,
            };
            let location = response.headers.iter().find(|(name, _)| name == "location");
            if let (301..=303 | 307 | 308, Some((_, location))) = (response.status, location) {
                redirect(&mut request, response.status, location)?;
                continue;
            }
            if grants.has_uploads() && granted.is_ok() && (200..300).contains(&response.status) {
                lock(&self.shared).upload_addresses.learn(&request.url, &response.body);
            }
            return Ok(response);
        }
        Err(failure("invalid", format!("the server redirects more than {MAX_REDIRECTS} times")))
    }

    /// Lets a request through whose origin is not granted, if `grant.uploads` covers it.
    fn check_upload(
        &self,
        request: &Outgoing,
        refusal: &str,
        is_redirected: bool,
    ) -> Result<(), HttpError> {
        if lock(&self.shared).upload_addresses.allows(&request.method, &request.url) {
            return Ok(());
        }
        let may_be_signed = request.method == "PUT" && request.url.query().is_some();
        let message = if is_redirected {
            format!("the server redirects, but {refusal}")
        } else if may_be_signed && !self.profile.grants.has_uploads() {
            format!("{refusal}, or uploads = true for the upload addresses that its server names")
        } else {
            refusal.to_owned()
        };
        Err(failure("denied", self.logger.warn_of_denial(message)))
    }
}

/// A request on its own thread. Dropping it cancels the request.
pub struct BackgroundRequest {
    client: Client,
    receiver: Receiver<(Outcome, Transport)>,
    /// `None` once the request has ended, since its transport may then serve another.
    deadline: Option<Deadline>,
    /// What progress had added to the deadline at the last wait.
    extension: Duration,
}

impl BackgroundRequest {
    /// Waits at most `longest`. Also gives the time that progress has added since the last wait.
    pub fn wait(&mut self, longest: Duration) -> (Option<Outcome>, Duration) {
        let received = self.receiver.recv_timeout(longest);
        let extension = self.deadline.as_ref().map(Deadline::extension).unwrap_or_default();
        let outcome = match received {
            Ok((outcome, transport)) => {
                self.deadline = None;
                lock(&self.client.shared).idle_transports.push(transport);
                Some(outcome)
            }
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                Some(Err(failure("invalid", "this request has had its answer".into())))
            }
        };
        (outcome, extension.saturating_sub(std::mem::replace(&mut self.extension, extension)))
    }
}

impl Drop for BackgroundRequest {
    fn drop(&mut self) {
        self.deadline.iter().for_each(Deadline::cancel);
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
