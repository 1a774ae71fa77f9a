//! Sends the run to Comet.

mod experiment;
mod server;

use experiment::{Experiment, Target};
use roundpen_sdk::prelude::*;
use roundpen_sdk::system::env_if_granted;
use roundpen_support::live::{Live, comma_list, interval};
use roundpen_support::{live_tracker, rank_suffix};
use server::Server;

/// The environment variables that it reads, each only if it is granted.
const VARIABLES: [&str; 8] = [
    "COMET_API_KEY",
    "COMET_URL_OVERRIDE",
    "COMET_PROJECT_NAME",
    "COMET_WORKSPACE",
    "COMET_EXPERIMENT_KEY",
    "COMET_START_EXPERIMENT_NAME",
    "COMET_EXPERIMENT_NAME",
    "COMET_START_EXPERIMENT_TAGS",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Comet {
    url: Option<String>,
    api_key: Option<String>,
    project: Option<String>,
    workspace: Option<String>,
    name: Option<String>,
    tags: Option<Vec<String>>,
    experiment_key: Option<String>,
    every_seconds: Option<f64>,
    #[serde(skip)]
    server: Server,
    #[serde(skip)]
    live: Live<Experiment>,
}

impl Tracker for Comet {
    fn describe(about: About) -> About {
        VARIABLES
            .into_iter()
            .fold(about, About::needs_env)
            .doc("url", "The server; else COMET_URL_OVERRIDE, the key's own, or Comet's.")
            .doc("api_key", "The key, where COMET_API_KEY cannot be used.")
            .doc("project", "The project; else COMET_PROJECT_NAME, else the run's name.")
            .doc("workspace", "The workspace; else COMET_WORKSPACE, else the key's default.")
            .doc("name", "The name shown; else COMET_START_EXPERIMENT_NAME, else the run's name.")
            .doc("tags", "The experiment's tags; else COMET_START_EXPERIMENT_TAGS.")
            .doc("experiment_key", "One to log into; else COMET_EXPERIMENT_KEY, else the run's id.")
            .doc("every_seconds", "The least time between two requests of metrics.")
            .default("every_seconds", 2)
            .needs_http("https://www.comet.com, or the origin of url")
            .service_traits(json!({"rewind": false}))
            // Despite its name, it is no credential.
            .example_env("COMET_EXPERIMENT_KEY", "")
            .example(json!({"url": "https://example.org", "api_key": "example"}))
            .example_answer(json!({"runId": "1", "project_id": "1"}))
    }

    fn configure(&mut self) -> Result {
        let key = self.api_key.take().or_else(|| env_if_granted("COMET_API_KEY"));
        let key = key.context(
            "Comet needs a key; set COMET_API_KEY, and add grant = { env = [\"COMET_API_KEY\"] }",
        )?;
        self.server =
            Server::new(self.url.take().or_else(|| env_if_granted("COMET_URL_OVERRIDE")), key)?;
        self.experiment_key = self.experiment_key.take().or(env_if_granted("COMET_EXPERIMENT_KEY"));
        if let Some(key) = &self.experiment_key {
            ensure!(
                (32..=50).contains(&key.len()) && key.chars().all(|c| c.is_ascii_alphanumeric()),
                "experiment_key must be 32 to 50 letters and digits"
            );
        }
        interval(self.every_seconds, 2.0).map(drop)
    }

    fn start(&mut self, run: &Run) -> Result {
        let rank = rank_suffix(run);
        let named = self.experiment_key.take().filter(|_| run.rank == 0);
        let name = self.name.take().or_else(|| env_if_granted("COMET_START_EXPERIMENT_NAME"));
        let name = name.or_else(|| env_if_granted("COMET_EXPERIMENT_NAME"));
        let project = self.project.take().or_else(|| env_if_granted("COMET_PROJECT_NAME"));
        let tags = || comma_list(env_if_granted("COMET_START_EXPERIMENT_TAGS"));
        let target = Target {
            key: named.unwrap_or_else(|| format!("{}{}", run.id, rank.replace('-', ""))),
            project: project.unwrap_or_else(|| run.name.clone()),
            workspace: self.workspace.take().or_else(|| env_if_granted("COMET_WORKSPACE")),
            name: format!("{}{rank}", name.as_ref().unwrap_or(&run.name)),
            tags: self.tags.take().unwrap_or_else(tags),
            asset_prefix: format!("{:0>12.12}{:04x}", run.id, run.rank),
            interval: interval(self.every_seconds, 2.0)?,
        };
        let destination = format!("{} {}", self.server.url, target.key);
        (self.live.service.server, self.live.service.target) =
            (std::mem::take(&mut self.server), target);
        self.live.start(destination)
    }

    live_tracker!(live);
}

export_tracker!(Comet);
