//! Writes a Weights & Biases offline run, for `wandb sync`.

mod frames;
mod offline_run;

use offline_run::{Identity, OfflineRun};
use roundpen_sdk::prelude::*;
use roundpen_support::{ExactlyOnce, rank_suffix};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wandb {
    project: Option<String>,
    entity: Option<String>,
    name: Option<String>,
    group: Option<String>,
    tags: Vec<String>,
    notes: Option<String>,
    #[serde(skip)]
    state: ExactlyOnce<OfflineRun>,
}

impl Tracker for Wandb {
    fn describe(about: About) -> About {
        about
            .doc("project", "The project; else WANDB_PROJECT, else the run's name.")
            .doc("entity", "The user or team; else WANDB_ENTITY, else that of whoever syncs.")
            .doc("name", "The name shown for the run; else the run's name.")
            .doc("group", "The group of runs.")
            .doc("tags", "The run's tags.")
            .doc("notes", "The run's notes.")
            .needs_env("WANDB_PROJECT")
            .needs_env("WANDB_ENTITY")
    }

    fn configure(&mut self) -> Result {
        self.project = self.project.take().or_else(|| system::env_if_granted("WANDB_PROJECT"));
        self.entity = self.entity.take().or_else(|| system::env_if_granted("WANDB_ENTITY"));
        if let Some(project) = &self.project {
            ensure!(
                !project.is_empty() && *project == project_name(project),
                "project \"{project}\" is not one that W&B takes; give 1 to 128 characters, without {NOT_IN_PROJECTS}"
            );
        }
        for tag in &self.tags {
            ensure!(
                (1..=64).contains(&tag.chars().count()),
                "tags: \"{tag}\" must have 1 to 64 characters"
            );
        }
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, run: &Run) -> Result {
        let rank = rank_suffix(run);
        self.state.writer.identity = Identity {
            id: format!("{}{rank}", run.id),
            project: self.project.clone().unwrap_or_else(|| project_name(&run.name)),
            entity: self.entity.clone().unwrap_or_default(),
            name: format!("{}{rank}", self.name.as_ref().unwrap_or(&run.name)),
            group: self.group.clone().unwrap_or_default(),
            tags: self.tags.clone(),
            notes: self.notes.clone().unwrap_or_default(),
        };
        self.state.start()
    }

    fn write(&mut self, records: &[Record]) -> Result {
        self.state.write(records)
    }

    fn close(&mut self) -> Result {
        self.state.close()?;
        self.state.writer.write_end()
    }
}

const NOT_IN_PROJECTS: &str = "/\\#?%:";

fn project_name(name: &str) -> String {
    name.chars().take(128).map(|c| if NOT_IN_PROJECTS.contains(c) { '-' } else { c }).collect()
}

export_tracker!(Wandb);
