//! Why an operation on a plugin's folder failed.

use std::io::{self, ErrorKind};

use roundpen_core::config::Size;

#[derive(Debug)]
pub enum FileError {
    /// The path is not allowed.
    Path(&'static str),
    /// The folder would hold this much.
    Full(Size),
    TooManyOpen,
    Io(io::Error),
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Path(rule) => Self::new(ErrorKind::PermissionDenied, rule),
            FileError::Full(_) | FileError::TooManyOpen => ErrorKind::QuotaExceeded.into(),
            FileError::Io(error) => error,
        }
    }
}
