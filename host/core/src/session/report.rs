//! What the loop says of itself: journal records, lines for people, and throughput.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Session;
use crate::metrics::{Metrics, Sums};
use crate::progress::Progress;

/// Throughput and memory are logged this often, and at the end of each epoch.
const PERFORMANCE_PERIOD: Duration = Duration::from_secs(10);

/// Shows a run's progress, on the main rank.
pub trait Watcher {
    /// Called once, with the step that the run starts from and its last, if that is known.
    fn start(&mut self, step: u64, last_step: Option<u64>);

    /// Called after each step, so it must be cheap.
    fn step(&mut self, progress: &Progress, metrics: &Metrics);
}

pub(super) struct Report {
    pub watcher: Option<Box<dyn Watcher>>,
    /// Training time of earlier attempts.
    pub earlier_seconds: f64,
    started: Instant,
    /// The rates and scalars of a step that is yet to be logged.
    step: Option<Metrics>,
    /// Results that no line has shown yet.
    unshown: Metrics,
    /// The start of the current throughput figure, and this rank's rows and steps since.
    measured: (Instant, usize, u64),
}

impl Report {
    pub fn new(watcher: Option<Box<dyn Watcher>>) -> Self {
        let (started, unshown) = (Instant::now(), Metrics::new());
        Self {
            watcher,
            earlier_seconds: 0.0,
            started,
            step: None,
            unshown,
            measured: (started, 0, 0),
        }
    }

    pub fn start_clock(&mut self) {
        self.started = Instant::now();
        self.measured = (self.started, 0, 0);
    }

    /// Training time over all attempts.
    pub fn seconds(&self) -> f64 {
        self.earlier_seconds + self.started.elapsed().as_secs_f64()
    }

    pub fn count_rows(&mut self, rows: usize) {
        self.measured.1 += rows;
    }

    /// Shows the results since the last line.
    pub fn show(&mut self, progress: &Progress) {
        let results = std::mem::take(&mut self.unshown);
        if !results.is_empty() {
            tracing::info!(
                "epoch {}, step {}: {}",
                progress.epoch,
                progress.step,
                format_metrics(&results)
            );
        }
    }
}

/// `train/loss 0.3121, lr 1.000e-4`: the first few of `metrics`, for a line of text.
pub fn format_metrics<'a>(metrics: impl IntoIterator<Item = (&'a String, &'a f64)>) -> String {
    const SHOWN: usize = 12;
    let format = |(name, value): (&String, &f64)| match value.abs() {
        0.0 | 0.001..100_000.0 => format!("{name} {value:.4}"),
        _ => format!("{name} {value:.3e}"),
    };
    let mut metrics = metrics.into_iter();
    let line = metrics.by_ref().take(SHOWN).map(format).collect::<Vec<_>>().join(", ");
    match metrics.count() {
        0 => line,
        more => format!("{line}, and {more} more"),
    }
}

impl Session<'_> {
    /// Takes in a step's scalars and the rates it used, before schedulers change them.
    pub(super) fn record_step(&mut self, sums: &Sums) {
        self.add_training_sums("train/", sums);
        let groups = &self.state.groups;
        let rates = groups.iter().filter_map(|group| {
            let name = if groups.len() == 1 { "lr".into() } else { format!("lr/{}", group.name) };
            Some((name, *group.values.get("lr")?))
        });
        let mut step: Metrics = rates.collect();
        self.state.metrics.extend(step.clone());
        if self.state.progress.step.is_multiple_of(self.config.trainer.log_every_n_steps) {
            step.extend(sums.means().map(|(name, mean)| (format!("train/{name}"), mean)));
            self.report.step = Some(step);
        }
        self.report.measured.2 += 1;
        if let Some(watcher) = &mut self.report.watcher {
            watcher.step(&self.state.progress, &self.state.metrics);
        }
    }

    /// Adds to the running means. The model's non-finite sums stay out, so that one skipped update
    /// does not blank an epoch; a step with nothing else still logs them.
    pub(super) fn add_training_sums(&mut self, prefix: &str, sums: &Sums) {
        for (name, sum) in sums.iter().filter(|(_, sum)| prefix.is_empty() || sum.total.is_finite())
        {
            let name = format!("{prefix}{name}");
            self.state.since_logged.add_sum(&name, sum);
            if name.starts_with("train/") {
                self.state.this_epoch.add_sum(&name, sum);
            }
        }
    }

    /// Logs the latest step if it is due, with what hooks have reported around its batches.
    pub(super) fn log_step(&mut self) -> Result<()> {
        let Some(mut values) = self.report.step.take() else { return Ok(()) };
        let _span = self.profiler.span("journal");
        let sums = std::mem::take(&mut self.state.since_logged);
        values.extend(sums.means().map(|(name, mean)| (name.to_owned(), mean)));
        self.state.logged.extend(values.clone());
        if self.report.measured.0.elapsed() >= PERFORMANCE_PERIOD {
            values.extend(self.take_performance());
        }
        self.trackers.log_scalars(values)
    }

    pub(super) fn log_epoch(&mut self) -> Result<()> {
        self.settle()?;
        let sums = std::mem::take(&mut self.state.this_epoch);
        let mut values: Metrics =
            sums.means().map(|(name, mean)| (format!("{name}_epoch"), mean)).collect();
        self.take_results(&values);
        values.extend(self.take_performance());
        self.trackers.log_scalars(values)
    }

    /// Logs values that all ranks have agreed on, and lets hooks and schedulers see them.
    pub(super) fn log_results(&mut self, values: Metrics) -> Result<()> {
        self.take_results(&values);
        self.trackers.log_scalars(values)
    }

    fn take_results(&mut self, values: &Metrics) {
        for known in [&mut self.state.metrics, &mut self.state.logged, &mut self.report.unshown] {
            known.extend(values.clone());
        }
    }

    /// These differ between ranks and runs, so hooks, schedulers and checkpoints never see them.
    fn take_performance(&mut self) -> Metrics {
        let (since, rows, steps) =
            std::mem::replace(&mut self.report.measured, (Instant::now(), 0, 0));
        if steps == 0 || !self.trackers.is_active() {
            return Metrics::new();
        }
        let seconds = since.elapsed().as_secs_f64();
        let mut figures = self.engine.device_metrics();
        figures.insert("steps_per_second".into(), steps as f64 / seconds);
        figures.insert("rows_per_second".into(), (rows * self.ranks.count()) as f64 / seconds);
        figures.extend(resident_mebibytes().map(|size| ("memory_mib".into(), size)));
        figures.into_iter().map(|(name, value)| (format!("perf/{name}"), value)).collect()
    }
}

fn resident_mebibytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}
