//! `plugin new`: a folder that builds as it is, with its own copy of the WIT and the SDK.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use roundpen_core::plugin::Kind;

use crate::assets;
use crate::project::Language;

/// Writes a working plugin into `folder`, which must be new or empty. The folder's name is the
/// plugin's.
pub fn scaffold(folder: &Path, kind: Kind, language: Language) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)),
        "\"{}\" cannot name a plugin; use letters, digits, \"-\" and \"_\"",
        folder.display()
    );
    let is_free = fs::read_dir(folder).map_or(!folder.exists(), |mut held| held.next().is_none());
    ensure!(is_free, "{} exists already; choose another name, or remove it", folder.display());
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;

    let lang = language.name();
    let (extension, tools, test) = match language {
        Language::Rust => ("rs", "rustup target add wasm32-unknown-unknown", "cargo test"),
        Language::Python => ("py", "pip install componentize-py pytest", "pytest"),
        Language::Js => ("js", "npm install", "node --test"),
        Language::Ts => ("ts", "npm install", "npm test"),
    };
    let mut files = vec![
        (format!("{lang}/{kind}.{extension}"), language.source()),
        (format!("{lang}/{}.in", language.manifest()), language.manifest()),
        ("README.md.in".into(), "README.md"),
        ("gitignore.in".into(), ".gitignore"),
    ];
    match language {
        // Its test is at the end of its source.
        Language::Rust => {}
        Language::Python => files.push((format!("tests/{kind}.py.in"), "test_plugin.py")),
        Language::Js => files.push((format!("tests/{kind}.js.in"), "plugin.test.js")),
        Language::Ts => files.extend([
            (format!("tests/{kind}.js.in"), "plugin.test.ts"),
            ("ts/tsconfig.json.in".into(), "tsconfig.json"),
        ]),
    }
    for (template, target) in files {
        let text = assets::template(&template)?
            .replace("{{name}}", &name)
            .replace("{{kind}}", &kind.to_string())
            .replace("{{source}}", language.source())
            .replace("{{sdk}}", language.sdk_folder())
            .replace("{{tools}}", tools)
            .replace("{{test}}", test);
        assets::write(&folder.join(target), &text)?;
    }

    assets::unpack_sdk(language, &folder.join(language.sdk_folder()))?;
    if language == Language::Rust {
        // The versions that the SDK was tested with; cargo drops the entries that it does not need.
        assets::write(&folder.join("Cargo.lock"), include_str!("../../../plugins/Cargo.lock"))?;
    }
    Ok(())
}
