//! `plugin update`: a project's own copy of the SDK.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::assets;
use crate::project::Language;

/// What an update did.
pub enum Update {
    AlreadyCurrent,
    /// The earlier copy, if there was one, is now in this folder.
    Replaced(Option<PathBuf>),
}

/// Whether the copy in `sdk` has every file of this binary's SDK, unchanged.
pub fn is_current(language: Language, sdk: &Path) -> bool {
    let is_same = |(path, content)| fs::read(sdk.join(path)).is_ok_and(|found| found == content);
    assets::sdk_files(language).into_iter().all(is_same)
}

/// Replaces the SDK and the WIT of the project in `folder` with this binary's, and nothing else.
pub fn update(folder: &Path) -> Result<Update> {
    let language = Language::of_project(folder)?;
    let sdk = folder.join(language.sdk_folder());
    ensure!(!sdk.is_symlink(), "{} is a link; update the folder that it leads to", sdk.display());
    let manifest = folder.join(language.manifest());
    ensure!(
        language != Language::Rust || fs::read_to_string(&manifest)?.contains("\"roundpen-sdk\""),
        "{} uses no copy of the SDK; give it roundpen-sdk = {{ path = \"roundpen-sdk\" }}",
        manifest.display()
    );
    if is_current(language, &sdk) {
        return Ok(Update::AlreadyCurrent);
    }

    let unwritable = || format!("cannot replace {}", sdk.display());
    let new = tempfile::tempdir_in(folder).with_context(unwritable)?;
    assets::unpack_sdk(language, &new.path().join("sdk"))?;
    // The author may have changed the copy, so it is kept.
    let kept =
        sdk.exists().then(|| keep_aside(folder, &sdk)).transpose().with_context(unwritable)?;
    fs::rename(new.path().join("sdk"), &sdk).with_context(unwritable)?;
    Ok(Update::Replaced(kept))
}

fn keep_aside(folder: &Path, sdk: &Path) -> Result<PathBuf> {
    let earlier = folder.join(".earlier-sdks");
    assets::write(&earlier.join(".gitignore"), "*\n")?;
    let number = (1_u32..).find(|number| !earlier.join(number.to_string()).exists());
    let target = earlier.join(number.unwrap_or_default().to_string());
    fs::rename(sdk, &target)?;
    Ok(target)
}
