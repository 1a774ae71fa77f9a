//! Sends the run to an MLflow tracking server.

mod artifacts;
mod keys;
mod remote;
mod server;
mod service;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use remote::{RemoteRun, Target};
use roundpen_sdk::prelude::*;
use roundpen_sdk::system::env_if_granted;
use roundpen_support::live::Live;
use roundpen_support::{live_tracker, rank_suffix};
use server::Server;
use service::MlflowRun;

/// The environment variables that it reads, each only if it is granted.
const VARIABLES: [&str; 8] = [
    "MLFLOW_TRACKING_URI",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_WORKSPACE",
    "MLFLOW_EXPERIMENT_NAME",
    "MLFLOW_EXPERIMENT_ID",
    "MLFLOW_RUN_ID",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mlflow {
    url: Option<String>,
    experiment: Option<String>,
    run_name: Option<String>,
    run_id: Option<String>,
    tags: BTreeMap<String, String>,
    #[serde(skip)]
    server: Server,
    #[serde(skip)]
    live: Live<MlflowRun>,
}

impl Tracker for Mlflow {
    fn describe(about: About) -> About {
        VARIABLES
            .into_iter()
            .fold(about, About::needs_env)
            .doc("url", "The server; else MLFLOW_TRACKING_URI.")
            .doc("experiment", "Its name; else MLFLOW_EXPERIMENT_NAME or _ID, else the run's name.")
            .doc("run_name", "The name shown for the run; else the run's name.")
            .doc("run_id", "An MLflow run to log into; else MLFLOW_RUN_ID, else a new one.")
            .doc("tags", "The run's tags, as a table of strings.")
            .needs_http("the origin of url, or of MLFLOW_TRACKING_URI")
            .service_traits(json!({"rewind": false, "deduplicate": true}))
            .example(json!({"url": "https://example.org"}))
            .example_answer(json!({
                "experiment": {"experiment_id": "1"},
                "run": {"info": {"run_id": "1", "experiment_id": "1", "artifact_uri": "mlflow-artifacts:/1"}},
            }))
    }

    fn configure(&mut self) -> Result {
        let url = self.url.take().or_else(|| env_if_granted("MLFLOW_TRACKING_URI"));
        let url = url.context(
            "url is missing; set it, such as url = \"http://127.0.0.1:5000\", or set and grant MLFLOW_TRACKING_URI",
        )?;
        self.server = Server::new(&url)?;
        for key in self.tags.keys() {
            ensure!(
                keys::clean(key) == *key,
                "tags: MLflow refuses the key \"{key}\"; try \"{}\"",
                keys::clean(key)
            );
        }
        Ok(())
    }

    fn start(&mut self, run: &Run) -> Result {
        let rank = rank_suffix(run);
        let named_run = self.run_id.clone().or_else(|| env_if_granted("MLFLOW_RUN_ID"));
        let experiment =
            self.experiment.clone().or_else(|| env_if_granted("MLFLOW_EXPERIMENT_NAME"));
        let target = Target {
            run_id: named_run.filter(|_| run.rank == 0),
            experiment_id: env_if_granted("MLFLOW_EXPERIMENT_ID").filter(|_| experiment.is_none()),
            experiment: experiment.unwrap_or_else(|| run.name.clone()),
            name: format!("{}{rank}", self.run_name.as_ref().unwrap_or(&run.name)),
            roundpen_id: format!("{}{rank}", run.id),
            tags: self.tags.clone(),
        };
        let destination = format!("{} {}", self.server.url, target.roundpen_id);
        self.live.service.remote = RemoteRun::new(std::mem::take(&mut self.server), target);
        self.live.start(destination)
    }

    live_tracker!(live);
}

export_tracker!(Mlflow);
