//! `roundpen replay`: feeds the journal of a finished or running run to trackers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roundpen_core::config::{PluginConfig, Seconds};
use roundpen_core::plugin::Kind;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking::{self, Delivery, Feeds, TrackerEntry};
use roundpen_sandbox::{Plugin, Sandbox, record_plugins};
use serde::Deserialize;

use crate::command::print_line;
use crate::flags::PluginFlags;

const EXAMPLES: &str = "\
Examples:
  roundpen replay runs/digits                   deliver what the run's own trackers still lack
  roundpen replay runs/digits --tracker report  add a tracker after the run
  roundpen replay runs/digits --tracker mlflow --config url=http://127.0.0.1:5000 \\
      --grant http=http://127.0.0.1:5000
  roundpen replay runs/digits --tracker mine.wasm --fresh

Each tracker goes on from where it was, so repeating a command is safe.
The exit status is 1 if records remain undelivered.";

/// Feed a finished or running run to trackers
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Replay {
    /// The run's folder
    #[arg(value_name = "RUN_DIR")]
    folder: PathBuf,
    /// One of the run's trackers, a bundled name, a .wasm file or an address; may be repeated
    #[arg(long = "tracker", value_name = "NAME_OR_WASM")]
    trackers: Vec<String>,
    /// Another name for the tracker, under which it has its own position and folder
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    flags: PluginFlags,
    /// Delete the tracker's position and folder, and start from the first record
    #[arg(long, requires = "trackers")]
    fresh: bool,
    /// Go on until the run ends
    #[arg(long)]
    follow: bool,
    /// How long to keep trying a tracker whose service does not answer
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = seconds)]
    wait: Duration,
}

fn seconds(text: &str) -> Result<Duration> {
    let value = text.parse::<f64>().map_or_else(|_| text.into(), serde_json::Value::from);
    Ok(serde_json::from_value::<Seconds>(value)?.0)
}

/// What replay needs of `run.toml`. It reads no more, so that it works on any version's run.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    seed: u64,
    tracker: Vec<PluginConfig>,
    hook: Vec<Named>,
    trainer: Trainer,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Trainer {
    ranks: Option<usize>,
}

impl Replay {
    /// Runs the command. An error is bad input, found before any tracker has started.
    pub fn run(self) -> Result<ExitCode> {
        let out = std::path::absolute(&self.folder)?;
        let journal = tracking::journal_path(&out, 0);
        let identity = tracking::identity(&journal)?.with_context(|| {
            format!(
                "{} has no journal.jsonl; give a run's folder, its `out`",
                self.folder.display()
            )
        })?;
        tracking::finish_if_killed(&out)?;
        let settings = read_settings(&out)?;
        let ranks = ranks_with_journals(&out)?;
        let run = RunInfo {
            id: identity.id,
            name: identity.name,
            folder: out.clone(),
            seed: settings.seed,
            rank: 0,
            ranks: settings.trainer.ranks.unwrap_or(1).max(ranks.last().map_or(1, |last| last + 1)),
        };
        let ranks_of =
            |config: &PluginConfig| if config.all_ranks == Some(true) { &ranks[..] } else { &[0] };

        let sandbox = Sandbox::new(roundpen_bundled::ALL)?;
        let mut trackers = Vec::new();
        for config in self.choose(&settings)? {
            let is_done = |rank: &usize| tracking::is_delivered(&out, &config.name, *rank);
            // Such a tracker is not even loaded: its file or its service may be long gone.
            if self.trackers.is_empty() && ranks_of(&config).iter().all(is_done) {
                print_line(format!("{}: up to date", config.name));
                continue;
            }
            trackers.push((sandbox.load(&config, Kind::Tracker)?, config));
        }
        for (_, config) in trackers.iter().filter(|_| self.fresh) {
            ranks_of(config)
                .iter()
                .try_for_each(|rank| tracking::forget(&out, &config.name, *rank))?;
        }

        record_plugins(&out, trackers.iter().map(|(plugin, _)| plugin))?;
        let mut feeds = Vec::new();
        for &rank in &ranks {
            let here = trackers.iter().filter(|(_, config)| ranks_of(config).contains(&rank));
            feeds.push(Feeds::start(
                &out,
                &RunInfo { rank, ..run.clone() },
                here.map(entry).collect(),
            )?);
        }
        while self.follow && !tracking::has_ended(&journal)? && !feeds.iter().all(Feeds::have_ended)
        {
            std::thread::sleep(Duration::from_millis(250));
            tracking::finish_if_killed(&out)?;
        }
        let mut is_complete = true;
        for (rank, feeds) in ranks.into_iter().zip(feeds) {
            for delivery in feeds.finish_patiently(self.wait)? {
                print_line(outcome(&delivery, rank, &self.folder));
                is_complete &= delivery.is_complete();
            }
        }
        Ok(if is_complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// The trackers to feed, with the flags applied.
    fn choose(&self, settings: &Settings) -> Result<Vec<PluginConfig>> {
        let configured = &settings.tracker;
        let mut chosen: Vec<_> =
            self.trackers.iter().map(|source| resolve(source, configured)).collect();
        if chosen.is_empty() {
            chosen.clone_from(configured);
        }
        if chosen.is_empty() {
            print_line("This run has no trackers of its own. Name one, such as --tracker report.");
        }
        ensure!(
            chosen.len() == 1
                || (self.flags.config.is_empty()
                    && self.name.is_none()
                    && self.flags.sha256.is_none()),
            "--config, --name and --sha256 are for one tracker; name it with a single --tracker"
        );
        let mut names = Vec::new();
        for config in &mut chosen {
            config.name = self.name.clone().unwrap_or_else(|| config.name.clone());
            self.flags.apply(config)?;
            let name = &config.name;
            let checked = config.check(Kind::Tracker);
            checked
                .map_err(|wrong| anyhow!("tracker \"{name}\": {} {}", wrong.key, wrong.problem))?;
            let is_another = |other: &PluginConfig| self.name.is_some() && other.name == *name;
            ensure!(
                !names.contains(name)
                    && !configured.iter().any(is_another)
                    && !settings.hook.iter().any(|hook| hook.name == *name),
                "the name \"{name}\" belongs to another plugin; give this one its own with --name"
            );
            names.push(name.clone());
        }
        Ok(chosen)
    }
}

/// A tracker that the run has under that name keeps its settings and grants, even from a new file.
fn resolve(source: &str, configured: &[PluginConfig]) -> PluginConfig {
    let new = PluginConfig::new(source);
    if let Some(tracker) = configured.iter().find(|tracker| tracker.name == source) {
        return tracker.clone();
    }
    let mut alike = configured.iter().filter(|tracker| tracker.source == source);
    if let (Some(only), None) = (alike.next(), alike.next()) {
        return only.clone();
    }
    match configured.iter().find(|tracker| tracker.name == new.name) {
        Some(tracker) => PluginConfig { source: new.source, ..tracker.clone() },
        None => new,
    }
}

fn entry((plugin, config): &(Plugin, PluginConfig)) -> TrackerEntry {
    let all_ranks = config.all_ranks == Some(true);
    TrackerEntry { name: config.name.clone(), all_ranks, factory: plugin.tracker() }
}

fn read_settings(out: &Path) -> Result<Settings> {
    let path = out.join("run.toml");
    if !path.exists() {
        return Ok(Settings::default());
    }
    let read = || anyhow::Ok(toml::from_str(&fs::read_to_string(&path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// In rising order, from 0.
fn ranks_with_journals(out: &Path) -> Result<Vec<usize>> {
    let rank =
        |name: &str| name.strip_prefix("journal.rank-")?.strip_suffix(".jsonl")?.parse().ok();
    let mut ranks = vec![0];
    for entry in fs::read_dir(out).with_context(|| format!("cannot read {}", out.display()))? {
        ranks.extend(entry?.file_name().to_str().and_then(rank).filter(|rank: &usize| *rank > 0));
    }
    ranks.sort_unstable();
    Ok(ranks)
}

fn outcome(delivery: &Delivery, rank: usize, folder: &Path) -> String {
    let Delivery { name, delivered, undelivered, .. } = delivery;
    let who = if rank == 0 { name.clone() } else { format!("{name}, rank {rank}") };
    let files = folder.join("plugins").join(name);
    match &delivery.cause {
        Some(cause) => format!("{who}: {delivered} records delivered, {undelivered} not: {cause}"),
        None if *delivered == 0 => format!("{who}: up to date (--fresh starts it again)"),
        None if files.exists() => {
            format!("{who}: {delivered} records delivered, in {}", files.display())
        }
        None => format!("{who}: {delivered} records delivered"),
    }
}
