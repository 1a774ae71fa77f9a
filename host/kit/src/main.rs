//! `roundpen-plugin`: the `roundpen plugin` commands, `replay` and `report`, without libtorch.

use std::process::ExitCode;

use clap::Parser;
use roundpen_plugin::{Command, LogFlags, Replay, RunReport};

/// Scaffolds, builds, inspects and checks Roundpen plugins, and replays and compares runs.
#[derive(Parser)]
#[command(name = "roundpen-plugin", version)]
enum Cli {
    #[command(flatten)]
    Plugin(Command),
    /// Feed a finished or running run to trackers
    Replay {
        #[command(flatten)]
        replay: Replay,
        #[command(flatten)]
        log: LogFlags,
    },
    /// Write one page that compares runs
    Report {
        #[command(flatten)]
        report: RunReport,
        #[command(flatten)]
        log: LogFlags,
    },
}

fn main() -> ExitCode {
    let result = match Cli::parse() {
        Cli::Plugin(command) => command.run(),
        Cli::Replay { replay, log } => log.install().and_then(|()| replay.run()),
        Cli::Report { report, log } => log.install().and_then(|()| report.run()),
    };
    roundpen_core::logging::flush(|| false);
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
