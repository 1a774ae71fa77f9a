//! `roundpen predict`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use roundpen_core::config::{DataConfig, RunConfig};
use roundpen_core::run::Status;
use roundpen_data::{Predictions, Sets};
use serde_json::Value;

use crate::eval::Subject;
use crate::job::{Job, RunFlags, Weights};

/// The training set's, once the job has opened it. A process runs one command.
static CLASS_NAMES: OnceLock<Vec<String>> = OnceLock::new();

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    subject: Subject,
    /// The file to write: NAME.safetensors or NAME.csv
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// The model's outputs to write; by default each that has a value for every row
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    select: Vec<String>,
}

pub(crate) fn run(Args { run, subject, output, mut select }: Args) -> Result<ExitCode> {
    let config = run.load(None)?;
    let split = subject.split(&config)?;
    refuse_an_input(&output, &config, &subject.checkpoint).context("--output")?;
    let mut predictions = Predictions::new(&output).context("--output")?;
    let mut seen = std::collections::BTreeSet::new();
    select.retain(|name| seen.insert(name.clone()));

    let job = Job { open_data, ..Job::new(config, run, Weights::Loaded(subject.checkpoint)) };
    job.run(|session, is_main| {
        let summary = session.predict(split, &select, &mut |outputs| predictions.push(&outputs));
        if is_main && summary.status == Status::Finished {
            let rows = predictions.finish(CLASS_NAMES.get_or_init(Vec::new))?;
            tracing::info!("wrote {rows} rows to {}", output.display());
        }
        Ok(summary.status)
    })
}

fn open_data(config: &DataConfig) -> Result<Sets> {
    let sets = roundpen_data::open_to_predict(config)?;
    CLASS_NAMES.get_or_init(|| sets.train.class_names().unwrap_or_default().to_vec());
    Ok(sets)
}

/// Data and weights have the same extensions as predictions, so one slip could replace them.
fn refuse_an_input(output: &Path, config: &RunConfig, checkpoint: &Path) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let Some(own) = identity(output) else { return Ok(()) };
    let weights = ["model.safetensors", "optimizer.safetensors"].map(|name| checkpoint.join(name));
    let mut inputs = [&weights[..], &[checkpoint.to_owned()]].concat();
    collect_paths(&serde_json::to_value((&config.model, &config.data))?, &mut inputs);
    ensure!(
        inputs.iter().all(|input| identity(input) != Some(own)),
        "{} is one of the run's own files; name another",
        output.display()
    );
    Ok(())
}

/// Every absolute path among some settings.
fn collect_paths(settings: &Value, paths: &mut Vec<PathBuf>) {
    match settings {
        Value::String(text) if text.starts_with('/') => paths.push(text.into()),
        Value::Array(items) => items.iter().for_each(|item| collect_paths(item, paths)),
        Value::Object(table) => table.values().for_each(|item| collect_paths(item, paths)),
        _ => {}
    }
}
