//! The wheel's `roundpen` command, where there is no torch that it can use.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::anyhow;
use clap::{Parser, Subcommand};
use roundpen_plugin::LogFlags;

const BAD_INPUT: u8 = 2;

/// Replays and compares runs, and makes plugins. The commands that run a model need PyTorch.
#[derive(Parser)]
#[command(name = "roundpen", version)]
struct CommandLine {
    #[command(flatten)]
    log: LogFlags,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Feed a finished or running run to trackers
    Replay(roundpen_plugin::Replay),
    /// Write one page that compares runs
    Report(roundpen_plugin::RunReport),
    /// Make, build, inspect and check plugins
    #[command(subcommand)]
    Plugin(roundpen_plugin::Command),
    #[command(external_subcommand)]
    Other(Vec<OsString>),
}

pub fn run(arguments: Vec<OsString>, refusal: &str) -> u8 {
    let CommandLine { log, command } = CommandLine::parse_from(arguments);
    let result = log.install().and_then(|()| match command {
        Command::Replay(replay) => replay.run(),
        Command::Report(report) => report.run(),
        Command::Plugin(command) => command.run(),
        Command::Other(words) => Err(anyhow!("cannot run `{}`: {refusal}", words[0].display())),
    });
    roundpen_core::logging::flush(|| false);
    let status = result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        BAD_INPUT.into()
    });
    (0..=u8::MAX).find(|&number| status == ExitCode::from(number)).unwrap_or(1)
}
