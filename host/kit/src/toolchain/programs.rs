//! Finds and runs the programs that build a plugin.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};

/// The source cannot become a plugin, for which the exit status is 1.
#[derive(Debug)]
pub struct BuildFailed(pub(super) String);

impl fmt::Display for BuildFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BuildFailed {}

pub fn find(program: &str, first: Option<PathBuf>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = first.into_iter().chain(std::env::split_paths(&path));
    let found = folders.map(|folder| folder.join(program)).find(|file| file.is_file())?;
    std::path::absolute(found).ok()
}

pub fn run(command: &mut Command) -> Result<Output> {
    let answer = command.stdin(Stdio::null()).output();
    answer.with_context(|| format!("cannot run {}", name_of(command)))
}

pub fn require_success(command: &Command, answer: &Output) -> Result<()> {
    let failure =
        format!("{} could not build the plugin; its messages are above", name_of(command));
    ensure!(answer.status.success(), BuildFailed(failure));
    Ok(())
}

fn name_of(command: &Command) -> impl fmt::Display {
    Path::new(command.get_program()).file_name().unwrap_or_default().display()
}
