//! `roundpen-plugin`: the `roundpen plugin` commands, without libtorch.

use std::process::ExitCode;

use clap::Parser;

/// Scaffolds, builds, inspects and checks Roundpen plugins.
#[derive(Parser)]
#[command(name = "roundpen-plugin", version)]
struct Cli {
    #[command(subcommand)]
    command: roundpen_plugin::Command,
}

fn main() -> ExitCode {
    Cli::parse().command.run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
