//! `plugin build`: runs a language's toolchain, and leaves a component that is known to load.

mod rust;
mod script;
mod std_io;

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};
use roundpen_core::config::PluginConfig;
use roundpen_core::storage;
use roundpen_sandbox::{Sandbox, describe};

use crate::project::Language;
use crate::sdk_copy;

/// The source cannot become a plugin, for which the exit status is 1.
#[derive(Debug)]
pub struct BuildFailed(String);

impl fmt::Display for BuildFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BuildFailed {}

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
    let component = crate::version::stamped(component, &project, language)?;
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
        Language::Python => find("componentize-py", Some(folder.join(".venv/bin"))).context(
            "Python plugins need componentize-py. Install it with `pip install componentize-py`",
        ),
        Language::Js | Language::Ts => {
            find("node", None).context(
                "JavaScript plugins need Node.js 22 or later and jco. Install the first with \
                 `conda install -c conda-forge nodejs`, then run `npm install` in the plugin's folder",
            )?;
            find("jco", Some(folder.join("node_modules/.bin"))).context(
                "JavaScript plugins need jco. Run `npm install` in the plugin's folder, or \
                 `npm install -g @bytecodealliance/jco`",
            )
        }
    }
}

fn find(program: &str, first: Option<PathBuf>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = first.into_iter().chain(std::env::split_paths(&path));
    let found = folders.map(|folder| folder.join(program)).find(|file| file.is_file())?;
    std::path::absolute(found).ok()
}

fn run(command: &mut Command) -> Result<Output> {
    let answer = command.stdin(Stdio::null()).output();
    answer.with_context(|| format!("cannot run {}", name_of(command)))
}

fn require_success(command: &Command, answer: &Output) -> Result<()> {
    let failure =
        format!("{} could not build the plugin; its messages are above", name_of(command));
    ensure!(answer.status.success(), BuildFailed(failure));
    Ok(())
}

fn name_of(command: &Command) -> impl fmt::Display {
    Path::new(command.get_program()).file_name().unwrap_or_default().display()
}
