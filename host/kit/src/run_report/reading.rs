//! From a run's folder to its part of the page.

use anyhow::{Context, Result};
use cap_std::ambient_authority;
use cap_std::fs::Dir;
use roundpen_core::tracking::{self, Body, Record};
use roundpen_report_page::{At, Budget, Heading, History, Panel, RunData};
use serde_json::{Map, json};

use super::selection::Run;

/// Reads the main rank's journal, and warns of what the page will lack.
pub fn read(run: &Run, budget: Budget) -> Result<RunData> {
    // The journal may be a stranger's, so the files that it names must lie inside the run folder.
    let folder = Dir::open_ambient_dir(&run.folder, ambient_authority());
    let folder = folder.with_context(|| format!("cannot read {}", run.folder.display()))?;
    let mut reading = Reading { history: History::new(budget), folder, lost_images: 0, gaps: 0 };
    let journal = tracking::journal_path(&run.folder, 0);
    let unreadable = tracking::scan(&journal, |record| reading.take(record))?;
    let Reading { mut history, folder, lost_images, gaps } = reading;
    for (count, what) in [
        (unreadable, "lines that are damaged, or of a kind that this version does not know"),
        (gaps, "places where it has lost records"),
        (lost_images, "images whose files are not in the run folder"),
    ] {
        if count > 0 {
            tracing::warn!("{} has {what}: {count}. The page lacks them", journal.display());
        }
    }

    match roundpen_sandbox::used_plugins(&run.folder) {
        Ok(used) => used.iter().for_each(|plugin| {
            let build = json!({&plugin.name: {"version": plugin.version, "sha256": plugin.sha256}});
            history.config(&Map::from_iter([("plugins".into(), build)]));
        }),
        Err(error) => tracing::warn!("{error:#}; the page lacks the plugins' versions"),
    }
    let heading = Heading { name: &run.label, id: &run.id, is_live: false };
    Ok(history.render(&heading, |file| folder.read(file).ok()))
}

struct Reading {
    history: History,
    folder: Dir,
    lost_images: u64,
    gaps: u64,
}

impl Reading {
    fn take(&mut self, Record { body, step, epoch, time, tracker, .. }: Record) {
        if tracker.is_some_and(|only| only != "report") {
            return;
        }
        let (history, at) = (&mut self.history, At { step, epoch, time });
        match body {
            Body::Start { .. } => history.start(at),
            Body::Config { values } => history.config(&values),
            Body::Scalars { values } => {
                history.scalars(at, values.iter().map(|(name, value)| (name.as_str(), *value)));
            }
            Body::Text { name, text } => history.panel(at, &name, Panel::text(&text)),
            Body::Image(image) => match self.folder.metadata(&image.file) {
                Ok(metadata) if metadata.is_file() => {
                    history.panel(at, &image.name, Panel::image(image.file, metadata.len()));
                }
                _ => self.lost_images += 1,
            },
            Body::Histogram(histogram) => {
                let panel = Panel::histogram(&histogram.edges, &histogram.counts);
                history.panel(at, &histogram.name, panel);
            }
            Body::Table(table) => {
                history.panel(at, &table.name, Panel::table(&table.columns, &table.rows));
            }
            Body::Artifact(artifact) => history.artifact(at, &artifact.name, artifact.size),
            Body::Rewind { .. } => history.resume(at),
            Body::Gap => self.gaps += 1,
            Body::Finish { status } => history.finish(at, status.name()),
        }
    }
}
