//! The resources of `http`, which the generated bindings name.

use std::time::Duration;

use crate::bindings::http::HttpError;
use crate::host::client::BackgroundRequest;

/// A request that the plugin is putting together.
pub struct Request {
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<Part>,
    pub timeout: Option<Duration>,
    /// Bytes of the host's memory that it has taken.
    pub held: u64,
}

/// A part of a request's body.
pub enum Part {
    Bytes(Vec<u8>),
    Attachment(u64),
    File(String),
}

/// A request that was sent in the background.
pub struct PendingResponse {
    /// The request, or why it could not start.
    pub running: Result<BackgroundRequest, HttpError>,
    /// As in its [`Request`].
    pub held: u64,
}
