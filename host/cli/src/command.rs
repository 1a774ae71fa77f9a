//! The command line.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser, Subcommand};
use roundpen_core::logging;
use roundpen_plugin::LogFlags;

use crate::flags::RunFlags;
use crate::inputs::Supplier;
use crate::output::{BAD_INPUT, FAILED, INTERRUPTED};
use crate::{doctor, eval, init, predict, python, signals, train};

const EXAMPLES: &str = "\
Examples:
  roundpen init first-run
  roundpen train run.toml --ranks 2
  roundpen train run.toml --set trainer.max_epochs=20 --resume
  roundpen eval run.toml --checkpoint runs/spirals --split test
  roundpen replay runs/spirals --tracker report
  roundpen report runs/* --output runs.html
  roundpen plugin new my-tracker --kind tracker --lang python

Exit status: 0 finished, or stopped by a hook; 1 failed; 2 bad input, before any training;
75 interrupted, with a checkpoint saved.";

const PLUGIN_EXAMPLES: &str = "\
Examples:
  roundpen plugin list
  roundpen plugin new my-tracker --kind tracker --lang python
  roundpen plugin build my-tracker
  roundpen plugin check my-tracker/my-tracker.wasm";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  roundpen completions bash > ~/.local/share/bash-completion/completions/roundpen
  roundpen completions fish > ~/.config/fish/completions/roundpen.fish";

/// Trains PyTorch models, with sandboxed WebAssembly trackers, hooks and schedulers.
#[derive(Parser)]
#[command(name = "roundpen", version, after_help = EXAMPLES)]
struct CommandLine {
    #[command(flatten)]
    log: LogFlags,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a small project that trains at once
    Init(init::Args),
    /// Train as a run file says
    Train(train::Args),
    /// Evaluate a checkpoint on the validation or test data
    Eval(eval::Args),
    /// Write a model's outputs for each row of a file, or of the validation or test data
    Predict(predict::Args),
    /// Feed a finished or running run to trackers
    Replay(roundpen_plugin::Replay),
    /// Write one page that compares runs
    Report(roundpen_plugin::RunReport),
    /// Make, build, inspect and check plugins
    #[command(subcommand, after_help = PLUGIN_EXAMPLES)]
    Plugin(roundpen_plugin::Command),
    /// Show versions, devices and toolchains, and try an all-reduce
    #[command(after_help = "Example:\n  roundpen doctor")]
    Doctor,
    /// Compile the wheel's bridge to libtorch, for a torch version that it has none for
    #[command(after_help = "Example:\n  roundpen build-bridge")]
    BuildBridge,
    /// Print a completion script for a shell
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn run_flags(&self) -> Option<&RunFlags> {
        match self {
            Self::Train(args) => Some(&args.run),
            Self::Eval(args) => Some(&args.run),
            Self::Predict(args) => Some(&args.run),
            _ => None,
        }
    }
}

/// Runs the `roundpen` command.
pub fn run_command_line() -> ExitCode {
    run_arguments(std::env::args_os())
}

/// Runs the command inside a Python interpreter, which leaves the whole process to it.
pub fn run_with_supplier(
    arguments: Vec<OsString>,
    supplier: Option<Box<dyn Supplier + Send + Sync>>,
) -> u8 {
    python::set_supplier(supplier, &arguments);
    let status = run_arguments(arguments);
    (0..=u8::MAX).find(|&number| status == number.into()).unwrap_or(FAILED)
}

fn run_arguments(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let CommandLine { log, command } = CommandLine::parse_from(arguments);
    let run_flags = command.run_flags().cloned();
    // What can go wrong once work has begun is reported as a status, so an error is bad input.
    let status = log.install().and_then(|()| run(command)).unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        if let Some(flags) = run_flags {
            flags.tell_other_ranks(&error);
        }
        BAD_INPUT.into()
    });
    logging::flush(|| status == INTERRUPTED.into() || signals::interrupt().load(Relaxed));
    status
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Init(args) => init::run(args),
        Command::Train(args) => train::run(args),
        Command::Eval(args) => eval::run(args),
        Command::Predict(args) => predict::run(args),
        Command::Replay(args) => args.run(),
        Command::Report(args) => args.run(),
        Command::Plugin(command) => command.run(),
        Command::Doctor => doctor::run(),
        // The wheel's command handles this itself, since the binary cannot start without a bridge.
        Command::BuildBridge => bail!(
            "this binary has its bridge, for libtorch {}; the wheel's command serves other versions",
            roundpen_torch::torch_version()
        ),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), "roundpen", &mut script);
            std::io::stdout().write_all(&script)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        let root = CommandLine::command();
        for command in root.get_subcommands().chain([&root]) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let help = help.replace("\\\n      ", "");
            let examples: Vec<_> = help.lines().filter(|l| l.starts_with("  roundpen ")).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples {
                // A remark or a redirection may follow.
                let words = example.trim().split(' ').take_while(|word| !["", ">"].contains(word));
                let error = CommandLine::try_parse_from(words).err().map(|e| e.to_string());
                assert_eq!(error, None, "{example}");
            }
        }
    }
}
