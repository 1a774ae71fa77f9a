//! A run's metrics: what hooks and schedulers read, journal records, and lines for people.

use std::time::{Duration, Instant};

use anyhow::Result;
use roundpen_core::engine::Engine;
use roundpen_core::metrics::{Metrics, Sums, numbers};
use roundpen_core::plugin::EventKind;
use roundpen_core::profile::Profiler;
use roundpen_core::progress::Progress;
use roundpen_core::run::Status;
use roundpen_core::tracking::{Delivery, TrackerHandle, Tracking};
use serde::{Deserialize, Serialize};

/// Throughput and memory are logged this often, and at the end of each epoch.
const PERFORMANCE_PERIOD: Duration = Duration::from_secs(10);

/// Shows a run's progress, on the main rank.
pub trait Watcher {
    /// Called once, with the step that the run starts from and its last, if that is known.
    fn start(&mut self, step: u64, last_step: Option<u64>);

    /// Called after each step, so it must be cheap.
    fn step(&mut self, progress: &Progress, metrics: &Metrics);
}

/// What a checkpoint keeps of the log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LogState {
    /// The latest value of each metric, which hooks and schedulers read.
    #[serde(with = "numbers")]
    metrics: Metrics,
    /// The last value of each metric in the journal.
    #[serde(with = "numbers")]
    logged: Metrics,
    since_logged: Sums,
    this_epoch: Sums,
}

pub(crate) struct MetricLog {
    pub state: LogState,
    pub journal: Tracking,
    pub watcher: Option<Box<dyn Watcher>>,
    trackers: TrackerHandle,
    every_n_steps: u64,
    /// The learning rates and scalars of a step that is yet to be written.
    unwritten_step: Option<Metrics>,
    /// Results that no line has shown yet.
    unshown: Metrics,
    /// This rank's sums in the current evaluation.
    evaluation: Sums,
    throughput: Throughput,
    profiler: Profiler,
}

struct Throughput {
    since: Instant,
    own_samples: usize,
    steps: u64,
}

impl Throughput {
    fn from_now() -> Self {
        Self { since: Instant::now(), own_samples: 0, steps: 0 }
    }
}

impl MetricLog {
    pub fn new(
        journal: Tracking,
        watcher: Option<Box<dyn Watcher>>,
        every_n_steps: u64,
        profiler: Profiler,
    ) -> Self {
        Self {
            state: LogState::default(),
            trackers: journal.handle(),
            journal,
            watcher,
            every_n_steps,
            unwritten_step: None,
            unshown: Metrics::new(),
            evaluation: Sums::default(),
            throughput: Throughput::from_now(),
            profiler,
        }
    }

    pub fn trackers(&self) -> &TrackerHandle {
        &self.trackers
    }

    pub fn latest(&self) -> &Metrics {
        &self.state.metrics
    }

    /// Replaces what hooks and schedulers read, and logs nothing.
    pub fn set_latest(&mut self, metrics: Metrics) {
        self.state.metrics = metrics;
    }

    /// Each metric as it was last logged, or else its latest value.
    pub fn for_summary(&self) -> Metrics {
        self.state.metrics.clone().into_iter().chain(self.state.logged.clone()).collect()
    }

    pub fn start_clock(&mut self) {
        self.throughput = Throughput::from_now();
    }

    pub fn count_samples(&mut self, samples: usize) {
        self.throughput.own_samples += samples;
    }

    pub fn logs_step(&self, step: u64) -> bool {
        step.is_multiple_of(self.every_n_steps)
    }

    /// Lets hooks see the model's scalars in the current step.
    pub fn set_step_scalars(&mut self, scalars: &Sums) {
        self.state.metrics.extend(means(scalars, "train/", ""));
    }

    /// Records a step's scalars, and the learning rates and other scheduled values that it used.
    pub fn record_step(&mut self, progress: &Progress, scalars: &Sums, rates: Vec<(String, f64)>) {
        // Sums that are not finite stay out of the running means, so that one skipped update does not
        // blank an epoch. A logged step with nothing else still shows them.
        for (name, sum) in scalars.iter().filter(|(_, sum)| sum.total.is_finite()) {
            let name = format!("train/{name}");
            self.state.since_logged.add_sum(&name, sum);
            self.state.this_epoch.add_sum(&name, sum);
        }
        if self.logs_step(progress.step) {
            self.unwritten_step =
                Some(rates.iter().cloned().chain(means(scalars, "train/", "")).collect());
        }
        self.state.metrics.extend(rates);
        self.throughput.steps += 1;
        if let Some(watcher) = &mut self.watcher {
            watcher.step(progress, &self.state.metrics);
        }
    }

    /// Records a hook's metrics. Those of a training batch are logged with the step, and others at once.
    pub fn record_reported(&mut self, kind: EventKind, sums: &Sums) -> Result<()> {
        if !matches!(kind, EventKind::BatchStart | EventKind::BeforeUpdate | EventKind::BatchEnd) {
            return self.write_results(means(sums, "", "").collect());
        }
        self.state.metrics.extend(means(sums, "", ""));
        self.state.since_logged.merge(sums);
        for (name, sum) in sums.iter().filter(|(name, _)| name.starts_with("train/")) {
            self.state.this_epoch.add_sum(name, sum);
        }
        Ok(())
    }

    pub fn add_to_evaluation(&mut self, prefix: &str, sums: &Sums) {
        sums.iter()
            .for_each(|(name, sum)| self.evaluation.add_sum(&format!("{prefix}{name}"), sum));
    }

    pub fn take_evaluation(&mut self) -> Sums {
        std::mem::take(&mut self.evaluation)
    }

    /// Writes the latest step if it is one that is logged, with the means since the last such step.
    pub fn write_step(&mut self, engine: &mut dyn Engine) -> Result<()> {
        let Some(mut values) = self.unwritten_step.take() else { return Ok(()) };
        let _span = self.profiler.span("journal");
        values.extend(means(&std::mem::take(&mut self.state.since_logged), "", ""));
        self.state.logged.extend(values.clone());
        if self.throughput.since.elapsed() >= PERFORMANCE_PERIOD {
            values.extend(self.take_performance(engine)?);
        }
        self.trackers.log_scalars(values)
    }

    pub fn write_epoch(&mut self, engine: &mut dyn Engine) -> Result<()> {
        let mut values = means(&std::mem::take(&mut self.state.this_epoch), "", "_epoch").collect();
        self.remember(&values);
        values.extend(self.take_performance(engine)?);
        self.trackers.log_scalars(values)
    }

    /// Writes values that all ranks have agreed on, and lets hooks and schedulers see them.
    pub fn write_results(&mut self, values: Metrics) -> Result<()> {
        self.remember(&values);
        self.trackers.log_scalars(values)
    }

    /// Shows the results since the last line.
    pub fn show(&mut self, Progress { epoch, step, .. }: &Progress) {
        let results = std::mem::take(&mut self.unshown);
        if !results.is_empty() {
            tracing::info!("epoch {epoch}, step {step}: {}", format_metrics(&results));
        }
    }

    /// Ends the journal, and gives the trackers `wait` to take what is left.
    pub fn finish(self, status: Status, wait: Duration) -> Result<Vec<Delivery>> {
        self.journal.finish(status, wait)
    }

    fn remember(&mut self, values: &Metrics) {
        for known in [&mut self.state.metrics, &mut self.state.logged, &mut self.unshown] {
            known.extend(values.clone());
        }
    }

    /// These differ between ranks and runs, so hooks, schedulers and checkpoints never see them.
    fn take_performance(&mut self, engine: &mut dyn Engine) -> Result<Metrics> {
        let Throughput { since, own_samples, steps } =
            std::mem::replace(&mut self.throughput, Throughput::from_now());
        if steps == 0 || !self.trackers.is_active() {
            return Ok(Metrics::new());
        }
        let (seconds, samples) =
            (since.elapsed().as_secs_f64(), own_samples * self.trackers.run().ranks);
        let mut figures = engine.device_metrics()?;
        figures.insert("steps_per_second".into(), steps as f64 / seconds);
        figures.insert("rows_per_second".into(), samples as f64 / seconds);
        figures.extend(resident_mebibytes().map(|size| ("memory_mib".into(), size)));
        Ok(figures.into_iter().map(|(name, value)| (format!("perf/{name}"), value)).collect())
    }
}

fn means(sums: &Sums, prefix: &str, suffix: &str) -> impl Iterator<Item = (String, f64)> {
    sums.means().map(move |(name, mean)| ([prefix, name, suffix].concat(), mean))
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

fn resident_mebibytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}
