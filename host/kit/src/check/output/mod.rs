//! What a plugin wrote and sent during one run, read without knowing its format.

mod document;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
pub use document::{Document, Number, float_forms, has_digit, tokens};

use super::mock::MockServer;

/// Where a plugin's output goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    Files,
    Service,
}

impl Sink {
    pub const BOTH: [Self; 2] = [Self::Files, Self::Service];

    /// Its name in messages, which is always a plural.
    pub fn name(self) -> &'static str {
        match self {
            Self::Files => "its files",
            Self::Service => "its requests",
        }
    }
}

#[derive(Default)]
pub struct Output {
    /// By path. A file or folder whose name begins with a dot is the plugin's private one.
    pub files: Vec<Document>,
    /// Those that the server carried out, in order.
    pub requests: Vec<Document>,
}

impl Output {
    /// Reads the plugin's `folder`, and takes the requests that `server` has accepted.
    pub fn read(folder: &Path, server: Option<&MockServer>) -> Result<Self> {
        let requests = server.map(MockServer::take_accepted).unwrap_or_default();
        let read = |path: String| Ok(Document::of_file(path.clone(), fs::read(folder.join(path))?));
        Ok(Self {
            files: file_paths(folder)?.into_iter().map(read).collect::<Result<_>>()?,
            requests: requests.into_iter().map(Document::of_request).collect(),
        })
    }

    pub fn of(&self, sink: Sink) -> &[Document] {
        match sink {
            Sink::Files => &self.files,
            Sink::Service => &self.requests,
        }
    }
}

/// The paths of the files in `folder`, but for private ones.
pub fn file_paths(folder: &Path) -> Result<BTreeSet<String>> {
    let (mut paths, mut folders) = (BTreeSet::new(), vec![String::new()]);
    while let Some(inner) = folders.pop().filter(|_| folder.is_dir()) {
        for entry in fs::read_dir(folder.join(&inner))? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with('.') {
                continue;
            } else if entry.file_type()?.is_dir() {
                folders.push(format!("{inner}{name}/"));
            } else {
                paths.insert(format!("{inner}{name}"));
            }
        }
    }
    Ok(paths)
}

/// Whether two lists of documents have the same content, byte for byte.
pub fn are_identical(left: &[Document], right: &[Document]) -> bool {
    let is_same = |(a, b): (&Document, &Document)| a.text == b.text && a.binary == b.binary;
    left.len() == right.len() && left.iter().zip(right).all(is_same)
}

/// Whether the requests of rank 1 say anything that those of rank 0 do not. Rank 1 ran before and
/// after rank 0, and only what it sent both times counts, so that the clock and chance do not.
pub fn tells_ranks_apart<'a, I: Iterator<Item = &'a Document>>(
    [before, main, after]: [I; 3],
) -> bool {
    let said = |requests: I| requests.flat_map(Document::labelled_tokens).collect::<BTreeSet<_>>();
    let (before, main, after) = (said(before), said(main), said(after));
    before.intersection(&after).any(|token| !main.contains(token))
}
