//! Progress for people: a bar on a terminal, and a plain line now and then elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use roundpen_core::logging;
use roundpen_core::metrics::Metrics;
use roundpen_core::progress::Progress;
use roundpen_loop::{Watcher, format_metrics};

const BAR_PERIOD: Duration = Duration::from_millis(100);
const LINE_PERIOD: Duration = Duration::from_secs(15);

pub(crate) fn watcher() -> Box<dyn Watcher> {
    let now = Instant::now();
    Box::new(ProgressDisplay { bar: None, started: (now, 0), last_step: None, shown: now })
}

struct ProgressDisplay {
    bar: Option<ProgressBar>,
    /// When this attempt began, and at which step.
    started: (Instant, u64),
    last_step: Option<u64>,
    shown: Instant,
}

impl Watcher for ProgressDisplay {
    fn start(&mut self, step: u64, last_step: Option<u64>) {
        (self.started, self.last_step) = ((Instant::now(), step), last_step);
        let is_dumb = std::env::var_os("TERM").is_none_or(|term| term == "dumb");
        if !std::io::stderr().is_terminal()
            || is_dumb
            || !tracing::event_enabled!(tracing::Level::INFO)
        {
            return;
        }
        let template = match last_step {
            Some(_) => "{prefix} {bar:20.cyan} {pos}/{len} {wide_msg}",
            None => "{prefix} {spinner} step {pos} {wide_msg}",
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(last_step, ProgressDrawTarget::stderr())
            .with_style(style)
            .with_position(step);
        let around = bar.clone();
        logging::set_terminal(Some(Box::new(move |line| around.suspend(|| logging::print(line)))));
        self.bar = Some(bar);
    }

    fn step(&mut self, progress: &Progress, metrics: &Metrics) {
        let is_first = self.bar.is_some() && progress.step == self.started.1 + 1;
        if !is_first
            && self.shown.elapsed() < if self.bar.is_some() { BAR_PERIOD } else { LINE_PERIOD }
        {
            return;
        }
        self.shown = Instant::now();
        let Progress { step, epoch, .. } = *progress;
        let rate = (step - self.started.1) as f64 / self.started.0.elapsed().as_secs_f64();
        let left = self.last_step.and_then(|last| {
            Duration::try_from_secs_f64(last.saturating_sub(step) as f64 / rate).ok()
        });
        let left = left.map(|left| format!(", {:#} left", HumanDuration(left))).unwrap_or_default();
        // The losses come first, since a narrow terminal cuts the line.
        let mut shown: Vec<_> =
            metrics.iter().filter(|(name, _)| !name.ends_with("_epoch")).collect();
        shown.sort_by_key(|(name, _)| (!name.ends_with("/loss"), name.starts_with("lr")));
        let text = format!("{rate:.1} steps/s{left}; {}", format_metrics(shown));
        match &self.bar {
            Some(bar) => {
                bar.set_prefix(format!("epoch {epoch}"));
                bar.set_position(step);
                bar.set_message(text);
            }
            None => {
                let of = self.last_step.map(|last| format!(" of {last}")).unwrap_or_default();
                tracing::info!("epoch {epoch}, step {step}{of}: {text}");
            }
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            logging::set_terminal(None);
            bar.finish_and_clear();
        }
    }
}
