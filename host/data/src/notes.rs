//! Log messages about what the readers guessed or left out.
//!
//! Duplicates are dropped, since a reader may pass over a file several times. Notes are stored with
//! the cache entry, so a run logs the same messages whether or not it had to decode.

use std::cell::RefCell;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;
use crate::cache::{self, Key, Part};

/// How many names a message lists.
pub const MAX_LISTED: usize = 30;

thread_local! {
    static COLLECTED: RefCell<Option<Vec<Note>>> = const { RefCell::new(None) };
}

/// One line for the log. It names no file, since a cache entry serves all files of the same content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Note {
    /// A guess that is seldom wrong.
    Info(String),
    /// A guess that the user should check, or a loss of data.
    Warning(String),
}

impl Note {
    /// Hands it to the enclosing [`collect`], or else logs it.
    pub(crate) fn emit(self) {
        COLLECTED.with_borrow_mut(|collected| match (collected, self) {
            (Some(notes), note) if notes.contains(&note) => {}
            (Some(notes), note) => notes.push(note),
            (None, Self::Info(text)) => tracing::info!("{text}"),
            (None, Self::Warning(text)) => tracing::warn!("{text}"),
        });
    }

    /// The same note, with what it is about in front.
    pub(crate) fn about(&self, subject: &str) -> Self {
        match self {
            Self::Info(text) => Self::Info(format!("{subject}: {text}")),
            Self::Warning(text) => Self::Warning(format!("{subject}: {text}")),
        }
    }
}

/// Emits a [`Note::Info`].
pub fn info(text: String) {
    Note::Info(text).emit();
}

/// Emits a [`Note::Warning`].
pub fn warn(text: String) {
    Note::Warning(text).emit();
}

/// Runs `work`, and gives the distinct notes that it emitted on this thread.
pub fn collect<T>(work: impl FnOnce() -> T) -> (T, Vec<Note>) {
    let outer = COLLECTED.replace(Some(Vec::new()));
    let result = work();
    (result, COLLECTED.replace(outer).unwrap_or_default())
}

/// As [`cache::get`], and emits the notes of `make` even if another process ran it.
pub fn cached<T: Serialize + DeserializeOwned, const N: usize>(
    key: &Key,
    make: impl FnOnce(&mut [Part; N]) -> Result<T>,
) -> Result<(T, [Bytes; N])> {
    let ((about, notes), parts) = cache::get(key, |parts| match collect(|| make(parts)) {
        (Ok(about), notes) => Ok((about, notes)),
        (Err(error), notes) => {
            // A wrong guess may be what caused the error.
            notes.into_iter().for_each(Note::emit);
            Err(error)
        }
    })?;
    notes.into_iter().for_each(Note::emit);
    Ok((about, parts))
}

/// The first `names` in quotes, and how many more there are.
pub fn list(names: impl IntoIterator<Item: AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let quote = |name: &str| format!("{:?}", crate::spelling::excerpt(name));
    let first: Vec<_> = names.by_ref().take(MAX_LISTED).map(|name| quote(name.as_ref())).collect();
    match names.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
