//! `roundpen train`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use roundpen_core::run::Status;
use roundpen_run::{Output, Resume, Weights};

use crate::flags::RunFlags;
use crate::job::{Context, Job};

const EXAMPLES: &str = "\
Examples:
  roundpen train run.toml --fast-dev-run
  roundpen train run.toml --find-lr
  roundpen train run.toml --ranks 2 --set optimizer.lr=3e-4 --out runs/slower
  roundpen train run.toml --resume --set trainer.max_epochs=20
  roundpen train run.toml --ranks 8 --nodes 2 --node-rank 0 --master node0:29500";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub run: RunFlags,
    /// The run folder, in place of the run file's `out`
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on from the newest whole checkpoint in the run folder, or start if there is none
    #[arg(long)]
    resume: bool,
    /// Go on from this checkpoint
    #[arg(long, value_name = "CHECKPOINT", conflicts_with = "resume")]
    resume_from: Option<PathBuf>,
    /// After a failure, start the ranks again from the last checkpoint, this often at most
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,
    /// Try N batches of each set (default 1), without trackers, and keep nothing
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..), conflicts_with_all = ["resume", "resume_from", "profile"])]
    fast_dev_run: Option<u64>,
    /// Raise the learning rate step by step, and suggest one. It writes a report, in OUT-lr-finder
    #[arg(long, conflicts_with_all = ["fast_dev_run", "resume_from"])]
    find_lr: bool,
    /// The first learning rate that is tried
    #[arg(long, value_name = "RATE", default_value_t = 1e-8, requires = "find_lr")]
    min_lr: f64,
    /// The last one
    #[arg(long, value_name = "RATE", default_value_t = 1.0, requires = "find_lr")]
    max_lr: f64,
    /// How many are tried
    #[arg(long, value_name = "N", default_value_t = 100, requires = "find_lr")]
    lr_steps: u64,
    /// Time each stage and plugin, and write a trace for Perfetto to OUT/profile
    #[arg(long)]
    profile: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (file, mut config) = args.run.read(args.out.as_deref())?;
    file.find_files(&mut config)?;
    args.fast_dev_run.inspect(|&batches| config.shorten_to(batches));
    if args.find_lr {
        let given = args.out.is_some().then(|| config.out.clone());
        config.sweep_learning_rate((args.min_lr, args.max_lr), args.lr_steps)?;
        config.out = given.unwrap_or(config.out);
    }
    let resume = match args.resume_from {
        Some(path) => Resume::From(path),
        None if args.resume => Resume::Newest,
        None => Resume::Never,
    };
    let (out, is_trial) = (config.out.clone(), args.fast_dev_run.is_some());
    let job = Job {
        output: if is_trial { Output::Temporary } else { Output::RunFolder },
        max_restarts: args.max_restarts,
        profile: args.profile,
        ..Job::new(config, args.run, Weights::Trained(resume))
    };
    job.run(|session, Context { is_main, .. }| {
        let summary = session.fit();
        let (status, step, out) = (summary.status, summary.step, out.display());
        match status {
            _ if !is_main => {}
            Status::Finished | Status::Stopped if is_trial => {
                tracing::info!("the trial run went through; nothing was kept")
            }
            _ if is_trial => {}
            Status::Finished => tracing::info!("finished at step {step}; the results are in {out}"),
            Status::Stopped => {
                tracing::info!("stopped by a hook at step {step}; the results are in {out}")
            }
            Status::Interrupted => tracing::info!(
                "interrupted at step {step} and saved in {out}; add --resume to go on"
            ),
            _ => tracing::info!("failed after step {step}; the logs are in {out}"),
        }
        Ok(status)
    })
}
