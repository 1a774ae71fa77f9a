//! A plugin's own version: read from its project's manifest, and written into its component.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use roundpen_sandbox::{VERSION_SECTION, is_version};
use serde_json::Value;

use super::rust::find_cargo;
use crate::project::Language;

/// `component` with the version that its project declares, if it declares one.
pub fn stamped(mut component: Vec<u8>, project: &Path, language: Language) -> Result<Vec<u8>> {
    let manifest = project.join(language.manifest());
    let version = declared(&manifest, project, language);
    let Some(version) = version.with_context(|| manifest.display().to_string())? else {
        return Ok(component);
    };
    ensure!(
        is_version(&version),
        "{}: {version:?} is no version; write one such as \"1.2.0\", of up to 64 characters",
        manifest.display()
    );
    // A custom section. Both lengths are under 128, so each takes one byte.
    let size = 1 + VERSION_SECTION.len() + version.len();
    component.extend([0, size as u8, VERSION_SECTION.len() as u8]);
    component.extend(VERSION_SECTION.bytes().chain(version.bytes()));
    Ok(component)
}

fn declared(manifest: &Path, project: &Path, language: Language) -> Result<Option<String>> {
    let text = fs::read_to_string(manifest)?;
    let (settings, key): (Value, _) = match language {
        Language::Rust => (toml::from_str(&text)?, "/package/version"),
        Language::Python => (toml::from_str(&text)?, "/project/version"),
        _ => (serde_json::from_str(&text)?, "/version"),
    };
    match settings.pointer(key) {
        Some(Value::Object(_)) if language == Language::Rust => inherited(project).map(Some),
        version => {
            Ok(version.map(|value| value.as_str().map_or_else(|| value.to_string(), Into::into)))
        }
    }
}

/// The version of a crate that takes it from its workspace. Its id ends in `#VERSION` or `@VERSION`.
fn inherited(project: &Path) -> Result<String> {
    let mut cargo = Command::new(find_cargo(project)?);
    let answer = cargo.arg("pkgid").current_dir(project).output().context("cannot run cargo")?;
    ensure!(answer.status.success(), "{}", String::from_utf8_lossy(&answer.stderr));
    let id = String::from_utf8_lossy(&answer.stdout);
    Ok(id.trim().rsplit(['#', '@']).next().unwrap_or_default().into())
}
