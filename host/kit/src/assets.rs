//! The embedded WIT, SDKs and templates, with which a plugin builds without any published package.

use std::fs;
use std::path::{Path, PathBuf};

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

/// The files of a language's SDK, with the WIT, by their paths in a project's copy.
pub fn sdk_files(language: Language) -> Vec<(PathBuf, &'static [u8])> {
    let mut files = Vec::new();
    match language {
        Language::Rust => {
            let manifest = include_bytes!("../../../plugins/sdk/Cargo.toml");
            files.push(("Cargo.toml".into(), manifest.as_slice()));
            collect(&RUST_SDK, "src", &mut files);
        }
        Language::Python => collect(&PYTHON_SDK, "", &mut files),
        Language::Js | Language::Ts => collect(&JS_SDK, "", &mut files),
    }
    collect(&WIT, "wit", &mut files);
    files
}

fn collect(dir: &'static Dir, folder: &str, files: &mut Vec<(PathBuf, &'static [u8])>) {
    files.extend(dir.files().map(|file| (Path::new(folder).join(file.path()), file.contents())));
    for inner in dir.dirs().filter(|inner| !inner.path().ends_with("__pycache__")) {
        collect(inner, folder, files);
    }
}

/// Writes a language's SDK into `target`.
pub fn unpack_sdk(language: Language, target: &Path) -> Result<()> {
    sdk_files(language).iter().try_for_each(|(path, content)| write(&target.join(path), content))
}

/// Writes a file, and the folders above it.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, content))
        .with_context(|| format!("cannot write {}", path.display()))
}
