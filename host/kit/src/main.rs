//! `roundpen-plugin`: the `roundpen plugin` commands and `roundpen replay`, without libtorch.

use std::process::ExitCode;

use clap::Parser;
use roundpen_plugin::{Command, LogFlags, Replay};

/// Scaffolds, builds, inspects and checks Roundpen plugins, and replays runs to trackers.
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
}

fn main() -> ExitCode {
    let result = match Cli::parse() {
        Cli::Plugin(command) => command.run(),
        Cli::Replay { replay, log } => log.install().and_then(|()| replay.run()),
    };
    roundpen_core::logging::flush(|| false);
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
