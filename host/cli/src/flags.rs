//! The flags of every command that reads a run file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use roundpen_core::config::{Seconds, TrainerConfig};
use roundpen_run::{RunConfig, RunFile};

use crate::launch::flags::ClusterFlags;
use crate::launch::refusal;

/// In place of `trainer.timeout`, where the run file cannot be read.
const SHORT_TIMEOUT: Seconds = Seconds(Duration::from_secs(30));

#[derive(Clone, clap::Args)]
pub(crate) struct RunFlags {
    /// The run file
    #[arg(value_name = "RUN.toml")]
    file: PathBuf,
    /// Change a key of the run file: `trainer.max_steps=100`, `optimizer.lr=3e-4`
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Ranks on all nodes together, in place of the run file's `trainer.ranks`
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ranks: Option<u16>,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

impl RunFlags {
    /// The run file, and its settings under these flags. Its input files are yet to be found.
    pub fn read(&self, out: Option<&Path>) -> Result<(RunFile, RunConfig)> {
        let mut file = RunFile::read(&self.file)?;
        // Parsed here, since clap's message would repeat the whole of a long flag.
        file.overrides = self.set.iter().map(|set| set.parse()).collect::<Result<_>>()?;
        let mut config = file.settings()?;
        file.check_inputs(&config)?;
        config.trainer.ranks = self.ranks.map(usize::from).or(config.trainer.ranks);
        if let Some(out) = out {
            config.out = std::path::absolute(out).context("--out")?;
        }
        Ok((file, config))
    }

    /// Tells the ranks that would wait for this process that it refuses its input.
    pub fn tell_other_ranks(&self, error: &Error) {
        let guess = |_| TrainerConfig {
            ranks: self.ranks.map(usize::from),
            timeout: SHORT_TIMEOUT,
            ..TrainerConfig::default()
        };
        let trainer = self.read(None).map_or_else(guess, |(_, config)| config.trainer);
        refusal::tell_other_ranks(error, &self.cluster, &trainer);
    }
}
