//! `roundpen predict`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use roundpen_core::config::{DataConfig, RunFile};
use roundpen_core::run::Status;
use roundpen_data::{Predictions, Sets};

use crate::eval::Subject;
use crate::flags::RunFlags;
use crate::job::{Job, Weights};

const EXAMPLES: &str = "\
Examples:
  roundpen predict run.toml --checkpoint runs/spirals --output val.csv
  roundpen predict run.toml --checkpoint runs/spirals --output new.safetensors --select logits \\
      --split test --set data.test.csv.file=new.csv";

/// The training set's, once the job has opened it. A process runs one command.
static CLASS_NAMES: OnceLock<Vec<String>> = OnceLock::new();

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub run: RunFlags,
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
    let (file, mut config) = run.read(None)?;
    let split = subject.narrow(&mut config, false)?;
    file.find_files(&mut config)?;
    refuse_an_input(&output, &file, &subject.checkpoint).context("--output")?;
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
fn refuse_an_input(output: &Path, file: &RunFile, checkpoint: &Path) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let Some(own) = identity(output) else { return Ok(()) };
    let weights = ["model.safetensors", "optimizer.safetensors"].map(|name| checkpoint.join(name));
    let inputs = [&weights[..], &[checkpoint.to_owned()], &file.inputs()?].concat();
    ensure!(
        inputs.iter().all(|input| identity(input) != Some(own)),
        "{} is one of the run's own files; name another",
        output.display()
    );
    Ok(())
}
