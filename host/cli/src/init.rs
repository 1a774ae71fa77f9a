//! `roundpen init`: a small project that trains at once.

use std::f64::consts::TAU;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use roundpen_core::random::Random;
use roundpen_core::storage;

const RUN_FILE: &str = include_str!("../templates/run.toml");
const MODEL: &str = include_str!("../templates/model.py");

#[derive(clap::Args)]
#[command(after_help = "Example:\n  roundpen init first-run")]
pub(crate) struct Args {
    /// Where to write it; no file there is overwritten
    #[arg(value_name = "DIR", default_value = ".")]
    folder: PathBuf,
}

pub(crate) fn run(Args { folder }: Args) -> Result<ExitCode> {
    let files =
        [("model.py", MODEL.into()), ("train.csv", spirals(0, 1500)), ("val.csv", spirals(1, 300))];
    for name in files.iter().map(|(name, _)| *name).chain(["run.toml", "model.pt2"]) {
        let path = folder.join(name);
        ensure!(
            !path.exists(),
            "{} exists; name a new folder, as in `roundpen init first-run`",
            path.display()
        );
    }
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for (name, content) in &files {
        storage::replace(&folder.join(name), content.as_bytes())?;
    }
    let mut run_file = RUN_FILE.to_owned();
    if !export(&folder) {
        tracing::warn!(
            "model.py needs a Python with torch and roundpen, so run.toml has the built-in model for now"
        );
        run_file = run_file.replace("\nfile = \"model.pt2\"  ", "\n# file = \"model.pt2\"");
        run_file =
            run_file.replace("\n# mlp = { hidden = [64, 64] }", "\nmlp = { hidden = [64, 64] }  ");
    }
    let path = folder.join("run.toml");
    storage::replace(&path, run_file.as_bytes())?;
    let path = path.strip_prefix(".").unwrap_or(&path).display();
    tracing::info!("wrote a run file, a model and data. Next: roundpen train {path}");
    Ok(ExitCode::SUCCESS)
}

/// Runs model.py with the Python that the wheel is installed in, or else the one on the path.
fn export(folder: &Path) -> bool {
    let python = std::env::var_os("ROUNDPEN_PYTHON").unwrap_or("python3".into());
    let mut command = Command::new(python);
    command.arg(folder.join("model.py")).stdin(Stdio::null());
    let output = command
        .output()
        .inspect(|output| tracing::debug!("model.py: {}", String::from_utf8_lossy(&output.stderr)));
    output.is_ok_and(|output| output.status.success())
}

/// Noisy points on three arms of a spiral, as CSV.
fn spirals(set: u64, rows: usize) -> String {
    let mut random = Random::new("spirals", &[set]);
    let row = |arm: usize| {
        let radius = 0.2 + 1.8 * random.uniform();
        let angle = TAU * arm as f64 / 3.0 + 2.0 * radius + 0.8 * random.uniform();
        format!("{:.4},{:.4},{arm}\n", radius * angle.cos(), radius * angle.sin())
    };
    "x,y,arm\n".to_owned() + &(0..3).cycle().take(rows).map(row).collect::<String>()
}
