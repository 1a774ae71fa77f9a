//! The embedded WIT, SDKs and templates, with which a plugin builds without any published package.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/assets.rs"));

/// One file.
pub fn file(name: &str) -> Result<&'static str> {
    let found = FILES.iter().find(|(own, _)| *own == name);
    found.map(|(_, text)| *text).with_context(|| format!("this build lacks the file {name}"))
}

/// Writes all the files below `folder` into `target`.
pub fn unpack(folder: &str, target: &Path) -> Result<()> {
    for (name, text) in FILES {
        if let Ok(rest) = Path::new(name).strip_prefix(folder) {
            write(&target.join(rest), text)?;
        }
    }
    Ok(())
}

/// Writes a file, and the folders above it.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, text))
        .with_context(|| format!("cannot write {}", path.display()))
}
