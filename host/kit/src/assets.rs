//! The embedded WIT, SDKs and templates, with which a plugin builds without any published package.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};

use crate::project::Language;

static TEMPLATES: Dir = include_dir!("$CARGO_MANIFEST_DIR/templates");
static WIT: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../wit");
static RUST_SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../plugins/sdk/src");
static PYTHON_SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../plugins/sdk-python/roundpen_sdk");
static JS_SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../plugins/sdk-js");

pub fn template(name: &str) -> Result<&'static str> {
    let text = TEMPLATES.get_file(name).and_then(|file| file.contents_utf8());
    text.with_context(|| format!("this build lacks the template {name}"))
}

/// Writes a language's SDK, with the WIT, into `target`.
pub fn unpack_sdk(language: Language, target: &Path) -> Result<()> {
    match language {
        Language::Rust => {
            write(&target.join("Cargo.toml"), include_str!("../../../plugins/sdk/Cargo.toml"))?;
            unpack(&RUST_SDK, &target.join("src"))?;
        }
        Language::Python => unpack(&PYTHON_SDK, target)?,
        Language::Js => unpack(&JS_SDK, target)?,
    }
    unpack(&WIT, &target.join("wit"))
}

fn unpack(dir: &Dir, target: &Path) -> Result<()> {
    dir.files().try_for_each(|file| write(&target.join(file.path()), file.contents()))?;
    dir.dirs()
        .filter(|dir| !dir.path().ends_with("__pycache__"))
        .try_for_each(|dir| unpack(dir, target))
}

/// Writes a file, and the folders above it.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, content))
        .with_context(|| format!("cannot write {}", path.display()))
}
