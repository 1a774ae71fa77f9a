//! `plugin build`: runs a language's toolchain, and leaves a component that is known to load.

mod programs;
mod rust;
mod script;
mod std_io;
mod version;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use roundpen_core::config::PluginConfig;
use roundpen_core::storage;
use roundpen_sandbox::{Sandbox, describe};

pub use self::programs::BuildFailed;
use crate::project::Language;
use crate::sdk_copy;

/// Builds the plugin in `folder` into `output`, by default `FOLDER/NAME.wasm` after the folder's
/// name, and gives that path. The file appears whole or not at all, and only if it loads.
pub fn build(folder: &Path, output: Option<&Path>) -> Result<PathBuf> {
    let language = Language::of_project(folder)?;
    let project = folder.canonicalize()?;
    let name = project.file_name().unwrap_or_default().to_string_lossy();
    let output = output.map_or_else(|| folder.join(format!("{name}.wasm")), Path::to_owned);
    ensure!(!output.is_dir(), "{} is a folder; name a file, such as {name}.wasm", output.display());
    let sdk = folder.join(language.sdk_folder());
    if sdk.is_dir() && !sdk_copy::is_current(language, &sdk) {
        eprintln!(
            "note: {} is not this version's SDK; `roundpen plugin update {}` replaces it",
            sdk.display(),
            folder.display()
        );
    }

    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let component = match language {
        Language::Rust => rust::build(&project)?,
        _ => script::build(&project, language, scratch.path())?,
    };
    let component = version::stamped(component, &project, language)?;
    load(&component, scratch.path())?;
    let made = output.parent().map_or(Ok(()), fs::create_dir_all);
    made.with_context(|| format!("cannot write {}", output.display()))?;
    storage::replace(&output, &component)?;
    Ok(output)
}

/// Compiles and starts the component as a run would. The code is cached, so its first run is quick.
fn load(component: &[u8], scratch: &Path) -> Result<()> {
    let file = scratch.join("built.wasm");
    crate::assets::write(&file, component)?;
    let file = file.to_string_lossy();
    let opened = Sandbox::new(roundpen_bundled::ALL)?.open(&PluginConfig::new(&file));
    match opened.and_then(|component| describe(&component)) {
        Ok(_) => Ok(()),
        Err(error) => {
            let cause = format!("{error:#}").replace(&*file, "the component");
            Err(BuildFailed(format!("the plugin builds, but cannot load: {cause}")).into())
        }
    }
}

/// The program that builds plugins in `language`, looked for in the project's `folder` and then on
/// `PATH`. The error gives the command that installs what is missing.
pub fn find_toolchain(language: Language, folder: &Path) -> Result<PathBuf> {
    match language {
        Language::Rust => rust::find_cargo(folder),
        _ => script::find_compiler(language, folder),
    }
}
