//! `roundpen eval`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use roundpen_core::metrics::numbers;
use roundpen_core::run::Status;
use roundpen_loop::Split;
use roundpen_run::{Output, RunConfig, Weights};

use crate::flags::RunFlags;
use crate::job::{Context, Job};

const EXAMPLES: &str = "\
Examples:
  roundpen eval run.toml --checkpoint runs/spirals
  roundpen eval run.toml --checkpoint runs/spirals/model.safetensors --split test --json";

/// Which weights to run on which data.
#[derive(clap::Args)]
pub(crate) struct Subject {
    /// A checkpoint's folder, a run folder (for its newest checkpoint), or a safetensors file
    #[arg(long, value_name = "PATH")]
    pub checkpoint: PathBuf,
    /// The data; by default val, or test where the run file has only that
    #[arg(long, value_parser = ["val", "test"])]
    split: Option<String>,
}

impl Subject {
    /// Gives the split, and takes out of `config` what running it does not need, so that those
    /// files may be absent. The training set stays, since it gives the columns and the classes.
    pub fn narrow(&self, config: &mut RunConfig, keeps_plugins: bool) -> Result<Split> {
        let split = self.split(config)?;
        let data = &mut config.data;
        if let (Split::Test, Some(train), Some(test)) = (split, &data.train, &data.test) {
            // A test set of another format than the training set's may follow a validation set.
            let needs_val = !test.follows(train) && data.val.iter().any(|val| test.follows(val));
            data.val.retain(|_| needs_val);
        } else {
            data.test = None;
        }
        config.scheduler.clear();
        if !keeps_plugins {
            config.hook.clear();
            config.tracker.clear();
        }
        Ok(split)
    }

    /// The split that was asked for, if the run file has it.
    fn split(&self, config: &RunConfig) -> Result<Split> {
        let (has_val, has_test) = (!config.data.val.is_empty(), config.data.test.is_some());
        let is_test = self.split.as_deref().map_or(has_test && !has_val, |name| name == "test");
        let (split, is_there) =
            if is_test { (Split::Test, has_test) } else { (Split::Validation, has_val) };
        ensure!(
            is_there,
            "the run file has no [data.{}]; add it, or choose another --split",
            split.name()
        );
        Ok(split)
    }
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    subject: Subject,
    /// Record the evaluation as a run of its own in this folder, with the hooks and trackers
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print the metrics as one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (file, mut config) = args.run.read(args.out.as_deref())?;
    let split = args.subject.narrow(&mut config, args.out.is_some())?;
    file.find_files(&mut config)?;
    let output = if args.out.is_some() { Output::RunFolder } else { Output::Nowhere };
    let job =
        Job { output, ..Job::new(config, args.run, Weights::Loaded(args.subject.checkpoint)) };
    job.run(|session, Context { is_main, .. }| {
        let summary = session.evaluate(split);
        if is_main && summary.status == Status::Finished {
            let mut stdout = std::io::stdout().lock();
            if args.json {
                numbers::serialize(
                    &summary.metrics,
                    &mut serde_json::Serializer::new(&mut stdout),
                )?;
                writeln!(stdout)?;
            } else {
                let width = summary.metrics.keys().map(String::len).max().unwrap_or(0);
                for (name, value) in &summary.metrics {
                    writeln!(stdout, "{name:width$}  {value}")?;
                }
            }
        }
        Ok(summary.status)
    })
}
