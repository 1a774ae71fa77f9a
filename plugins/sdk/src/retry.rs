//! The one error that is not fatal.

use std::fmt::{self, Display};
use std::time::Duration;

/// A tracker's "retry later": the host offers the same records again, and never disables the
/// tracker for it. Context added on the way up does not hide it.
#[derive(Debug)]
pub struct Retry {
    cause: String,
    after: Option<Duration>,
}

impl Retry {
    /// Asks for another try, after a pause of the host's choosing.
    pub fn new(cause: impl Display) -> Self {
        Self { cause: cause.to_string(), after: None }
    }

    /// Asks for at least this pause.
    pub fn after(self, pause: impl Into<Option<Duration>>) -> Self {
        Self { after: pause.into(), ..self }
    }

    /// The pause that was asked for.
    pub fn pause(&self) -> Option<Duration> {
        self.after
    }

    /// The request to retry in `error`, if it holds one.
    pub fn of(error: &crate::Error) -> Option<&Self> {
        error.downcast_ref()
    }
}

impl Display for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Retry {}
