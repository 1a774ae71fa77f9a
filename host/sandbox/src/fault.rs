//! The ways in which a plugin fails.

use std::fmt;

/// A plugin's failure. Errors from this crate hold one wherever the plugin is to blame; find it
/// with [`anyhow::Error::downcast_ref`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What sort of failure it is.
    pub kind: FaultKind,
    /// The cause and, where there is one, the fix. It holds no granted secret.
    pub message: String,
}

/// What sort of failure a [`Fault`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// The plugin returned an error.
    Refused,
    /// It panicked, trapped, overflowed its stack or exited.
    Trap,
    /// It ran out of time.
    Deadline,
    /// It passed a limit other than time.
    Limit,
    /// It gave the host something that the contract does not allow.
    Contract,
}

impl Fault {
    pub(crate) fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn contract(message: impl Into<String>) -> Self {
        Self::new(FaultKind::Contract, message)
    }

    /// The plugin `did` something beyond the run file's `limits.KEY`.
    pub(crate) fn limit(did: &str, key: &str, limit: impl fmt::Display) -> Self {
        let is_time = matches!(key, "call" | "start" | "compile");
        let kind = if is_time { FaultKind::Deadline } else { FaultKind::Limit };
        let fix = format!("if it needs more, raise limits.{key}");
        Self::new(kind, format!("{did}, beyond its {key} limit of {limit}; {fix}"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}
