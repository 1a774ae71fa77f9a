//! The command line.

use std::fs;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::Kind;

use crate::assets;
use crate::check::CheckFlags;
use crate::flags::PluginFlags;
use crate::project::{Language, parse_kind};
use crate::sdk_copy::{self, Update};
use crate::toolchain::{BuildFailed, build};

/// A component of more bytes than this carries an interpreter.
const LARGE: u64 = 5 << 20;

/// The `plugin` commands.
#[derive(Clone, Debug, clap::Subcommand)]
pub enum Command {
    /// Write a new plugin that builds as it is
    #[command(
        after_help = "Example:\n  roundpen plugin new my-tracker --kind tracker --lang python"
    )]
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
    /// Bring a plugin's copy of the SDK up to date; its own code stays as it is
    #[command(after_help = "Example:\n  roundpen plugin update my-tracker")]
    Update {
        /// The plugin's folder
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Run the conformance rules on a plugin, in the real sandbox; exits 1 if one fails
    #[command(after_help = "Examples:\n  roundpen plugin check my-tracker/my-tracker.wasm\n  \
        roundpen plugin check early-stopping --config patience=5 --junit report.xml")]
    Check {
        /// A bundled name, a .wasm file, or an https:// or oci:// address
        #[arg(value_name = "NAME_OR_WASM")]
        plugin: String,
        /// Its config, grants and limits
        #[command(flatten)]
        flags: PluginFlags,
        /// What is checked, and against which server
        #[command(flatten)]
        options: CheckFlags,
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
        /// Write the report as JUnit XML to FILE, or print it
        #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
        junit: Option<PathBuf>,
    },
    /// Show a plugin's kind, version, SHA-256, config, subscriptions and the grants it asks for
    #[command(after_help = "Example:\n  roundpen plugin inspect torch-lr")]
    Inspect {
        /// A bundled name, a .wasm file, or an https:// or oci:// address
        #[arg(value_name = "NAME_OR_WASM")]
        plugin: String,
        /// Its config, grants and limits
        #[command(flatten)]
        flags: PluginFlags,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the bundled plugins
    List,
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(["tracker", "hook", "scheduler"]).try_map(|name| parse_kind(&name))
}

impl Command {
    /// Runs the command. An error is bad input, for which the exit status is 2.
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::New { name, kind, lang } => {
                crate::scaffold::scaffold(&name, kind, lang)?;
                let source = name.join(lang.source());
                print_line(format!(
                    "Wrote a {kind} in {}. Next: roundpen plugin build {}",
                    source.display(),
                    name.display()
                ));
            }
            Self::Build { dir, output } => match build(&dir, output.as_deref()) {
                Ok(file) => {
                    let file = file.display();
                    print_line(format!("Built {file}. Next: roundpen plugin check {file}"));
                }
                Err(error) if error.is::<BuildFailed>() => {
                    eprintln!("error: {error:#}");
                    return Ok(ExitCode::FAILURE);
                }
                Err(error) => return Err(error),
            },
            Self::Update { dir } => print_line(match sdk_copy::update(&dir)? {
                Update::AlreadyCurrent => format!("The SDK in {} is up to date", dir.display()),
                Update::Replaced(earlier) => format!(
                    "Updated the SDK{}. Next: roundpen plugin build {}",
                    earlier
                        .map(|kept| format!("; the earlier copy is in {}", kept.display()))
                        .unwrap_or_default(),
                    dir.display()
                ),
            }),
            Self::Check { plugin, flags, options, json, junit } => {
                return check(&configured(&plugin, &flags)?, &options, json, junit.as_deref());
            }
            Self::Inspect { plugin, flags, json } => {
                let found = crate::inspect::inspect(&configured(&plugin, &flags)?)?;
                print_line(if json {
                    serde_json::to_string_pretty(&found)?
                } else {
                    found.to_string()
                });
            }
            Self::List => {
                for (kind, name, summary) in crate::inspect::list()? {
                    print_line(format!("{name:17}{:11}{summary}", kind.to_string()));
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn configured(source: &str, flags: &PluginFlags) -> Result<PluginConfig> {
    let mut plugin = PluginConfig::new(source);
    flags.apply(&mut plugin)?;
    if std::io::stderr().is_terminal() && fs::metadata(source).is_ok_and(|file| file.len() > LARGE)
    {
        eprintln!("Loading {source}; the first time, that takes some seconds");
    }
    Ok(plugin)
}

fn check(
    plugin: &PluginConfig,
    options: &CheckFlags,
    json: bool,
    junit: Option<&Path>,
) -> Result<ExitCode> {
    let prints_junit = junit == Some(Path::new("-"));
    ensure!(!(json && prints_junit), "--json and --junit cannot both print; give --junit a file");
    let report = crate::check::check_with(plugin, options)?;
    match (json, prints_junit) {
        (true, _) => print_line(format!("{:#}", report.to_json())),
        (_, true) => print_line(report.to_junit()),
        _ => print_line(&report),
    }
    if let Some(file) = junit.filter(|_| !prints_junit) {
        assets::write(file, report.to_junit() + "\n")?;
    }
    let is_in_doubt = options.strict && !report.unverified().is_empty();
    Ok(if report.passed() && !is_in_doubt { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Like `println!`, but a reader that has gone, such as `head`, is no panic.
pub(crate) fn print_line(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}
