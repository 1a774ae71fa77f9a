//! One HTTP exchange over the user's proxy and certificates. The caller checks grants.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use roundpen_core::config::Size;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{ConnectProxyConnector, Connector, RustlsConnector};
use ureq::{Agent, AsSendBody, Proxy, SendBody};
use url::{Origin, Url};

pub use super::content::Content;
use super::socket::{Deadline, SocketConnector};
use crate::bindings::http::{HttpError, Response};

pub struct Outgoing {
    pub method: String,
    pub url: Url,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub content: Content,
    pub deadline: Instant,
    /// Whether the plugin chose the deadline, which then does not move as the body advances.
    pub has_own_timeout: bool,
}

/// Keeps connections alive, for each origin that was reached.
#[derive(Default)]
pub struct Transport {
    agents: HashMap<Origin, Agent>,
    /// To be set before each request.
    pub deadline: Deadline,
}

pub type Outcome = Result<Response, HttpError>;

pub fn failure(kind: &str, message: String) -> HttpError {
    HttpError { kind: kind.to_owned(), message }
}

/// Whether a later try may succeed after this status.
pub fn is_transient_status(status: u16) -> bool {
    matches!(status, 408 | 429 | 500 | 502..=504)
}

impl Transport {
    /// Sends `request`, and reads an answer of at most `limit`.
    pub fn send(&mut self, request: &Outgoing, limit: Size) -> Result<Response, HttpError> {
        let origin = request.url.origin();
        if !self.agents.contains_key(&origin) {
            let agent = agent_with(&request.url, &self.deadline);
            let agent = agent.map_err(|problem| failure("invalid", problem))?;
            self.agents.insert(origin.clone(), agent);
        }
        let agent = &self.agents[&origin];
        let result = run(agent, request, &self.deadline, limit);
        result.map_err(|error| explain(&error, &origin.ascii_serialization(), agent, limit))
    }
}

fn run(
    agent: &Agent,
    request: &Outgoing,
    deadline: &Deadline,
    limit: Size,
) -> Result<Response, ureq::Error> {
    let mut url = request.url.clone();
    url.set_fragment(None);
    let mut head = ureq::http::Request::builder().method(request.method.as_str()).uri(url.as_str());
    for (name, value) in &request.headers {
        head = head.header(name, value);
    }
    let time_left = deadline.time_left();
    if time_left.is_zero() {
        return Err(ureq::Error::Timeout(ureq::Timeout::Global));
    }
    let (length, mut content) = (request.content.length(), request.content.reader());
    let response = if length > 0 || matches!(request.method.as_str(), "POST" | "PUT" | "PATCH") {
        let head = head.header("content-length", length);
        resolve_and_run(agent, head.body(SendBody::from_reader(&mut content))?, time_left)
    } else {
        resolve_and_run(agent, head.body(())?, time_left)
    };
    let (head, mut body) = response?.into_parts();
    let text = |value: &ureq::http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into();
    Ok(Response {
        status: head.status.as_u16(),
        headers: head.headers.iter().map(|(name, value)| (name.to_string(), text(value))).collect(),
        body: body.with_config().limit(limit.0).read_to_vec()?,
    })
}

/// Only finding the address needs a timeout here: from then on, the socket keeps the deadline.
fn resolve_and_run(
    agent: &Agent,
    request: ureq::http::Request<impl AsSendBody>,
    time_left: Duration,
) -> Result<ureq::http::Response<ureq::Body>, ureq::Error> {
    agent.run(agent.configure_request(request).timeout_resolve(Some(time_left)).build())
}

/// Messages name the origin alone, since a path or a query may hold a secret.
fn explain(error: &ureq::Error, origin: &str, agent: &Agent, limit: Size) -> HttpError {
    let route = match agent.config().proxy() {
        Some(proxy) => format!("{origin} through the proxy {}:{}", proxy.host(), proxy.port()),
        None => origin.to_owned(),
    };
    let cause = error.to_string();
    match error {
        ureq::Error::Timeout(_) => failure("timeout", format!("no answer in time from {route}")),
        ureq::Error::BodyExceedsLimit(_) => failure(
            "too-large",
            format!("the answer from {origin} has more than {limit}; raise limits.transfer"),
        ),
        ureq::Error::Http(_) => failure("invalid", format!("bad request for {origin}: {cause}")),
        ureq::Error::BadUri(_) => failure("invalid", format!("bad address at {origin}")),
        _ if cause.contains("certificate") => failure(
            "unreachable",
            format!("cannot trust {route}: {cause}; for a private authority, set SSL_CERT_FILE"),
        ),
        _ => failure("unreachable", format!("cannot reach {route}: {cause}")),
    }
}

/// An agent with ureq's own sockets and timeouts.
pub fn new_agent(url: &Url) -> Result<Agent, String> {
    Ok(agent_config(url)?.new_agent())
}

/// An agent whose sockets keep `deadline`.
fn agent_with(url: &Url, deadline: &Deadline) -> Result<Agent, String> {
    let connector = ().chain(ConnectProxyConnector::default());
    let connector = connector.chain(SocketConnector(deadline.clone()));
    let connector = connector.chain(RustlsConnector::default());
    Ok(Agent::with_parts(agent_config(url)?, connector, DefaultResolver::default()))
}

fn agent_config(url: &Url) -> Result<ureq::config::Config, String> {
    let proxy = proxy_for(url, |name| std::env::var(name).ok()).map(|(name, address)| {
        Proxy::new(&address)
            .ok()
            .filter(|_| !address.starts_with("socks"))
            .ok_or_else(|| format!("{name} names no HTTP proxy; write it as http://HOST:PORT"))
    });
    let proxy = proxy.transpose()?;
    #[allow(deprecated, reason = "the post-quantum provider adds minutes of C to a cold build")]
    let provider = rustls::crypto::ring::default_provider();
    let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(Arc::new(provider));
    let is_secure = |scheme: Option<&str>| scheme == Some("https");
    if is_secure(Some(url.scheme())) || proxy.iter().any(|p| is_secure(p.uri().scheme_str())) {
        tls = tls.root_certs(trusted_roots()?);
    }
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("roundpen/", env!("CARGO_PKG_VERSION")))
        .proxy(proxy)
        .tls_config(tls.build());
    Ok(config.build())
}

/// `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the system's certificates, or else Mozilla's.
fn trusted_roots() -> Result<RootCerts, String> {
    let found = rustls_native_certs::load_native_certs();
    if !found.certs.is_empty() {
        let owned = found.certs.iter().map(|der| Certificate::from_der(der).to_owned());
        return Ok(RootCerts::Specific(Arc::new(owned.collect())));
    }
    for variable in ["SSL_CERT_FILE", "SSL_CERT_DIR"] {
        if let Some(path) = std::env::var_os(variable).filter(|path| !path.is_empty()) {
            return Err(format!(
                "{variable} is {}, which holds no PEM certificate",
                path.display()
            ));
        }
    }
    Ok(RootCerts::WebPki)
}

/// The variable that names the proxy for `url`, with its value.
fn proxy_for(url: &Url, variable: impl Fn(&str) -> Option<String>) -> Option<(String, String)> {
    let either_case = |name: &str| {
        [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| {
            variable(&name).filter(|value| !value.is_empty()).map(|value| (name, value))
        })
    };
    let (_, exceptions) = either_case("no_proxy").unwrap_or_default();
    if exceptions.split(',').any(|exception| covers(exception.trim(), url)) {
        return None;
    }
    let (name, address) =
        either_case(&format!("{}_proxy", url.scheme())).or_else(|| either_case("all_proxy"))?;
    // To a proxy elsewhere, this machine's loopback address would mean its own.
    let proxy = Url::parse(&format!("http://{}", address.rsplit("://").next()?));
    let is_elsewhere = proxy.is_ok_and(|proxy| !is_loopback(&proxy));
    (!(is_loopback(url) && is_elsewhere)).then_some((name, address))
}

pub fn is_loopback(url: &Url) -> bool {
    ["localhost", "127.0.0.0/8", "::1"].iter().any(|entry| covers(entry, url))
}

/// Whether an entry of `no_proxy` covers `url`: `*`, a domain, an address or a network.
fn covers(exception: &str, url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let (network, prefix) = exception.split_once('/').unwrap_or((exception, "128"));
    if let (Some(network), Ok(prefix)) = (address(network), prefix.parse::<u32>()) {
        let (shared_bits, width) = match (address(host), network) {
            (Some(IpAddr::V4(a)), IpAddr::V4(b)) => {
                ((a.to_bits() ^ b.to_bits()).leading_zeros(), 32)
            }
            (Some(IpAddr::V6(a)), IpAddr::V6(b)) => {
                ((a.to_bits() ^ b.to_bits()).leading_zeros(), 128)
            }
            _ => return false,
        };
        return shared_bits >= prefix.min(width);
    }
    let port = format!(":{}", url.port_or_known_default().unwrap_or_default());
    let domain = exception.strip_suffix(&port).unwrap_or(exception).to_lowercase();
    let domain = domain.trim_start_matches(['*', '.']);
    exception == "*"
        || !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chooses_the_proxy_by_scheme_and_exceptions() {
        let no_proxy = "a.test, .corp.test,10.0.0.0/8,fd00::1,one.test:8080";
        let variables = [("HTTPS_PROXY", "s"), ("all_proxy", "a"), ("NO_PROXY", no_proxy)];
        let variable = |name: &str| HashMap::from(variables).get(name).map(|&value| value.into());
        for (url, proxy) in [
            ("https://example.org", Some("s")),
            ("http://example.org", Some("a")),
            ("http://localhost:5000", None),
            ("https://a.corp.test", None),
            ("https://notcorp.test", Some("s")),
            ("http://10.1.2.3", None),
            ("http://11.1.2.3", Some("a")),
            ("http://[fd00::1]:80", None),
            ("https://127.0.0.1", None),
            ("http://one.test:8080", None),
            ("http://one.test", Some("a")),
        ] {
            let chosen = proxy_for(&Url::parse(url).unwrap(), variable);
            assert_eq!(chosen.map(|(_, value)| value).as_deref(), proxy, "{url}");
        }
    }
}
