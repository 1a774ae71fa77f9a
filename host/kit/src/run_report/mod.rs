//! `roundpen report`: one page that compares runs.

mod reading;
mod selection;

use std::fs::{self};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use roundpen_core::storage;
use roundpen_report_page::{Budget, page};

use crate::command::print_line;

const EXAMPLES: &str = "\
Examples:
  roundpen report runs/small runs/large --output sizes.html
  roundpen report runs/*

It reads each run's journal, finished or not, and changes nothing in a run's folder.";

/// The buckets that all runs on a page share, which keep the curves under 20 MB.
const BUCKETS: usize = 200_000;
const PANEL_BYTES: usize = 32 << 20;
const BUCKETS_A_CURVE: usize = 16_384;

/// Write one page that compares runs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct RunReport {
    /// The runs' folders
    #[arg(value_name = "RUN_DIR", required = true)]
    folders: Vec<PathBuf>,
    /// The page to write, or - to print it
    #[arg(long, short, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
}

impl RunReport {
    /// Runs the command. An error is bad input, and leaves an earlier page as it was.
    pub fn run(self) -> Result<ExitCode> {
        let prints = self.output == Path::new("-");
        if !prints {
            check_replaceable(&self.output)?;
        }
        let runs = selection::select(&self.folders)?;
        let budget = Budget {
            buckets: BUCKETS / runs.len(),
            buckets_a_curve: BUCKETS_A_CURVE,
            panel_bytes: PANEL_BYTES / runs.len(),
        };
        let data = runs.iter().map(|run| reading::read(run, budget)).collect::<Result<Vec<_>>>()?;
        let write =
            |to: &mut dyn Write| page(&data).try_for_each(|text| to.write_all(text.as_bytes()));
        if prints {
            write(&mut io::stdout()).context("cannot print the page")?;
            return Ok(ExitCode::SUCCESS);
        }
        let shown = self.output.display();
        let made = self.output.parent().map_or(Ok(()), fs::create_dir_all);
        made.with_context(|| format!("cannot write {shown}"))?;
        // Write through a symbolic link instead of replacing it.
        let target = self.output.canonicalize().unwrap_or_else(|_| self.output.clone());
        storage::replace_with(&target, |file| Ok(write(file)?))?;
        let plural = if runs.len() == 1 { "" } else { "s" };
        print_line(format!("Wrote {shown}, with {} run{plural}", runs.len()));
        Ok(ExitCode::SUCCESS)
    }
}

/// Refuses to overwrite anything but a page, so that a mistyped `--output` destroys no journal or
/// model.
fn check_replaceable(output: &Path) -> Result<()> {
    let Ok(metadata) = fs::metadata(output) else { return Ok(()) };
    let shown = output.display();
    ensure!(
        metadata.is_file(),
        "--output {shown} is no plain file; name one such as report.html, or - to print the page"
    );
    ensure!(
        metadata.len() == 0 || selection::is_page(output),
        "--output {shown} exists and is no HTML page; choose another name, or remove it"
    );
    Ok(())
}
