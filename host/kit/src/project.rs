//! A plugin's source folder: its language and its kind.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::plugin::Kind;
use serde_json::Value;

/// A language that plugins can be scaffolded and built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Language {
    /// Rust, built with cargo
    Rust,
    /// Python, built with componentize-py
    #[value(alias = "py")]
    Python,
    /// JavaScript, built with jco
    #[value(alias = "javascript")]
    Js,
    /// TypeScript, built with jco
    #[value(alias = "typescript")]
    Ts,
}

impl Language {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::Python => "python",
            Self::Js => "js",
            Self::Ts => "ts",
        }
    }

    pub(crate) fn manifest(self) -> &'static str {
        match self {
            Self::Rust => "Cargo.toml",
            Self::Python => "pyproject.toml",
            Self::Js | Self::Ts => "package.json",
        }
    }

    /// The file with the author's code.
    pub(crate) fn source(self) -> &'static str {
        match self {
            Self::Rust => "src/lib.rs",
            Self::Python => "plugin.py",
            Self::Js => "plugin.js",
            Self::Ts => "plugin.ts",
        }
    }

    /// Where a project keeps its copy of the SDK.
    pub(crate) fn sdk_folder(self) -> &'static str {
        if self == Self::Python { "roundpen_sdk" } else { "roundpen-sdk" }
    }

    pub(crate) fn of_project(folder: &Path) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is no folder", folder.display());
        let has = |name| folder.join(name).is_file();
        let mut found = [Self::Rust, Self::Python, Self::Js, Self::Ts];
        // A project may have another language's manifest for its tools.
        found.sort_by_key(|language| !has(language.source()));
        found.into_iter().find(|language| has(language.manifest())).with_context(|| {
            format!(
                "{} holds no plugin: it has no Cargo.toml, pyproject.toml or package.json. \
                 Make one with `roundpen plugin new`",
                folder.display()
            )
        })
    }
}

/// Reads `tracker`, `hook` or `scheduler`.
pub fn parse_kind(name: &str) -> Result<Kind> {
    match name {
        "tracker" => Ok(Kind::Tracker),
        "hook" => Ok(Kind::Hook),
        "scheduler" => Ok(Kind::Scheduler),
        _ => bail!("\"{name}\" is no kind of plugin; write tracker, hook or scheduler"),
    }
}

/// The target that a Rust project's manifest names under `[package.metadata.roundpen]`.
pub fn declared_target(folder: &Path) -> Option<String> {
    // Cargo says what is wrong with a manifest that cannot be read.
    let manifest: Value =
        toml::from_str(&fs::read_to_string(folder.join("Cargo.toml")).ok()?).ok()?;
    Some(manifest.pointer("/package/metadata/roundpen/target")?.as_str()?.to_owned())
}

/// The kind that a Python or JavaScript project's manifest declares.
pub fn declared_kind(folder: &Path, language: Language) -> Result<Kind> {
    let path = folder.join(language.manifest());
    let read = || {
        let text = fs::read_to_string(&path)?;
        let (manifest, key, fix): (Value, _, _) = match language {
            Language::Js | Language::Ts => (
                serde_json::from_str(&text)?,
                "/roundpen/kind",
                r#""roundpen": {"kind": "tracker"}"#,
            ),
            _ => (
                toml::from_str(&text)?,
                "/tool/roundpen/kind",
                "[tool.roundpen] kind = \"tracker\"",
            ),
        };
        let kind = manifest.pointer(key).and_then(Value::as_str);
        parse_kind(kind.with_context(|| format!("it names no kind of plugin; add {fix}"))?)
    };
    read().with_context(|| path.display().to_string())
}
