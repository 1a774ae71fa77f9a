//! The command line.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use roundpen_core::plugin::Kind;

use crate::project::parse_kind;
use crate::{BuildFailed, Language};

/// The `plugin` commands.
#[derive(Clone, Debug, clap::Subcommand)]
pub enum Command {
    /// Write a new plugin that builds as it is
    #[command(after_help = "Example:\n  roundpen plugin new my-tracker --kind tracker --lang python")]
    New {
        /// The plugin's name, and the folder to make
        name: PathBuf,
        /// What it is
        #[arg(long, default_value = "tracker", value_parser = kinds())]
        kind: Kind,
        /// Its language
        #[arg(long, default_value = "rust")]
        lang: Language,
    },
    /// Build a plugin's folder into a .wasm component
    #[command(after_help = "Example:\n  roundpen plugin build my-tracker")]
    Build {
        /// The plugin's folder
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// The file to write [default: DIR/NAME.wasm]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(["tracker", "hook", "scheduler"]).try_map(|name| parse_kind(&name))
}

impl Command {
    /// Runs the command. An error is bad input, for which the exit status is 2.
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::New { name, kind, lang } => {
                crate::scaffold(&name, kind, lang)?;
                let source = name.join(lang.source());
                say(format!(
                    "Wrote a {kind} in {}. Next: roundpen plugin build {}",
                    source.display(),
                    name.display()
                ));
            }
            Self::Build { dir, output } => match crate::build(&dir, output.as_deref()) {
                Ok(file) => {
                    let file = file.display();
                    say(format!("Built {file}. Next: roundpen plugin check {file}"));
                }
                Err(error) if error.is::<BuildFailed>() => {
                    eprintln!("error: {error:#}");
                    return Ok(ExitCode::FAILURE);
                }
                Err(error) => return Err(error),
            },
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Like `println!`, but a reader that has gone, such as `head`, is no panic.
fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}
