//! The resource `http.request`, which the generated bindings name.

use std::time::Duration;

/// A request that the plugin is putting together.
pub struct Request {
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub body: Body,
    pub timeout: Option<Duration>,
    /// Bytes of the host's memory that it has taken.
    pub held: u64,
}

pub enum Body {
    Bytes(Vec<u8>),
    Attachment(u64),
    File(String),
}
