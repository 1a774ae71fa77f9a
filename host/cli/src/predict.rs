//! `roundpen predict`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use roundpen_core::folder::FINAL_WEIGHTS;
use roundpen_core::run::Status;
use roundpen_outputs::Predictions;
use roundpen_run::{RunFile, Weights};

use crate::eval_flags::EvalFlags;
use crate::flags::RunFlags;
use crate::job::{self, Job};

const EXAMPLES: &str = "\
Examples:
  roundpen predict run.toml --checkpoint runs/spirals --output val.csv
  roundpen predict run.toml --checkpoint runs/spirals --input new.csv --output scores.csv
  roundpen predict run.toml --checkpoint runs/spirals --output test.safetensors --select logits \\
      --split test";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    eval: EvalFlags,
    /// The file to write: NAME.safetensors or NAME.csv
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// The model's outputs to write; by default each that has a value for every row
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    select: Vec<String>,
}

pub(crate) fn run(Args { run, eval, output, mut select }: Args) -> Result<ExitCode> {
    let (file, mut config) = run.read(None)?;
    let (split, mut data) = eval.select_split(&file, &mut config, false)?;
    refuse_an_input(&output, &file, &eval).context("--output")?;
    let mut predictions = Predictions::new(&output).context("--output")?;
    let mut seen = std::collections::BTreeSet::new();
    select.retain(|name| seen.insert(name.clone()));

    data.predicts = true;
    let job = Job { data, ..Job::new(config, run, Weights::Loaded(eval.checkpoint)) };
    job.run(|session, job::Context { is_main, class_names }| {
        let summary = session.predict(split, &select, &mut |outputs| predictions.push(&outputs));
        if is_main && summary.status == Status::Finished {
            let rows = predictions.finish(&class_names)?;
            tracing::info!("wrote {rows} rows to {}", output.display());
        }
        Ok(summary.status)
    })
}

/// Data and weights have the same extensions as predictions, so one slip could replace them.
fn refuse_an_input(output: &Path, file: &RunFile, eval: &EvalFlags) -> Result<()> {
    let checkpoint = &eval.checkpoint;
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let Some(output_id) = identity(output) else { return Ok(()) };
    let weights = ["model.safetensors", "optimizer.safetensors"].map(|name| checkpoint.join(name));
    let inputs =
        [&weights[..], &[checkpoint.to_owned()], &file.inputs()?, &eval.inputs()?].concat();
    ensure!(
        inputs.iter().all(|input| identity(input) != Some(output_id)) && !is_a_runs_result(output),
        "{} is one of the run's own files; name another",
        output.display()
    );
    Ok(())
}

/// Whether `path` is weights, a checkpoint or a tracker's file in any run folder. Earlier
/// predictions that the user put there are none of these.
fn is_a_runs_result(path: &Path) -> bool {
    const RESULTS: [&str; 6] = [
        FINAL_WEIGHTS,
        "ema.safetensors",
        "failed.safetensors",
        "checkpoints",
        "earlier",
        "plugins",
    ];
    let Ok(path) = path.canonicalize() else { return false };
    path.ancestors().any(|entry| {
        RESULTS.iter().any(|name| entry.ends_with(name))
            && entry.with_file_name("journal.jsonl").exists()
    })
}
