//! `roundpen eval`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use roundpen_core::metrics::numbers;
use roundpen_core::run::Status;
use roundpen_run::{Output, Weights};

use crate::eval_flags::EvalFlags;
use crate::flags::RunFlags;
use crate::job::{Context, Job};

const EXAMPLES: &str = "\
Examples:
  roundpen eval run.toml --checkpoint runs/spirals
  roundpen eval run.toml --checkpoint runs/spirals/model.safetensors --split test --json
  roundpen eval run.toml --checkpoint runs/spirals --input new.csv";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    eval: EvalFlags,
    /// Record the evaluation as a run of its own in this folder, with the hooks and trackers
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print the metrics as one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (file, mut config) = args.run.read(args.out.as_deref())?;
    let (split, data) = args.eval.select_split(&file, &mut config, args.out.is_some())?;
    let output = if args.out.is_some() { Output::RunFolder } else { Output::Nowhere };
    let job =
        Job { output, data, ..Job::new(config, args.run, Weights::Loaded(args.eval.checkpoint)) };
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
