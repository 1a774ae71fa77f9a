//! Sends the run to an MLflow tracking server.

mod artifacts;
mod keys;
mod remote;
mod server;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use artifacts::Artifacts;
use keys::Keys;
use remote::{RemoteRun, Wanted};
use roundpen_sdk::prelude::*;
use roundpen_support::values::{self, milliseconds};
use roundpen_support::{notice_dropped, rank_suffix};
use server::Server;

/// All that it reads, each only where it is granted.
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
    remote: RemoteRun,
    #[serde(skip)]
    state: Saved,
    /// The last record that the server has whole. A batch that is offered again goes on from here.
    #[serde(skip)]
    sent_seq: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    /// MLflow's id for the run.
    run_id: Option<String>,
    metric_keys: Keys,
    param_keys: Keys,
    /// The params whose new value has gone to a tag.
    changed_params: BTreeSet<String>,
    artifacts: Artifacts,
}

impl Mlflow {
    fn take(&mut self, Record { at, body }: &Record) -> Result {
        let (at, Self { remote, state, .. }) = (*at, self);
        match body {
            Body::Start => Ok(()),
            Body::Config(settings) => {
                let flat = values::flatten(settings);
                let keys = state.param_keys.of(flat.keys().map(String::as_str));
                let params = keys.into_iter().zip(flat.values().map(|value| values::text(value)));
                remote.log_params(params, &mut state.changed_params)
            }
            Body::Scalars(scalars) => {
                let keys = state.metric_keys.of(scalars.iter().map(|(name, _)| name.as_str()));
                for (key, (_, value)) in keys.iter().zip(scalars) {
                    remote.add_metric(key, *value, milliseconds(at), at.step);
                }
                Ok(())
            }
            Body::Text(text) => state.artifacts.text(remote, at, text),
            Body::Image(image) => state.artifacts.image(remote, at, image),
            Body::Table(table) => state.artifacts.table(remote, at, table),
            Body::Artifact(artifact) => state.artifacts.file(remote, artifact),
            Body::Rewind { .. } => {
                remote.set_tag("roundpen.resumed_from_step", &at.step.to_string())?;
                remote.set_status(None, milliseconds(at))
            }
            Body::Finish(status) => remote.set_status(Some(*status), milliseconds(at)),
            other => {
                notice_dropped(other);
                Ok(())
            }
        }
    }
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
        let url = self.url.take().or_else(|| system::env_if_granted("MLFLOW_TRACKING_URI"));
        let url = url.context(
            "url is missing; set it, such as url = \"http://127.0.0.1:5000\", or set and grant MLFLOW_TRACKING_URI",
        )?;
        self.remote = RemoteRun::new(Server::new(&url)?);
        for key in self.tags.keys() {
            ensure!(
                keys::clean(key) == *key,
                "tags: MLflow refuses the key \"{key}\"; try \"{}\"",
                keys::clean(key)
            );
        }
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, run: &Run) -> Result {
        let rank = rank_suffix(run);
        let named_run = self.run_id.clone().or_else(|| system::env_if_granted("MLFLOW_RUN_ID"));
        let experiment =
            self.experiment.clone().or_else(|| system::env_if_granted("MLFLOW_EXPERIMENT_NAME"));
        self.remote.wanted = Wanted {
            run_id: self.state.run_id.clone().or(named_run.filter(|_| run.rank == 0)),
            experiment_id: system::env_if_granted("MLFLOW_EXPERIMENT_ID")
                .filter(|_| experiment.is_none()),
            experiment: experiment.unwrap_or_else(|| run.name.clone()),
            name: format!("{}{rank}", self.run_name.as_ref().unwrap_or(&run.name)),
            own_id: format!("{}{rank}", run.id),
            tags: self.tags.clone(),
        };
        Ok(())
    }

    fn write(&mut self, records: &[Record]) -> Result {
        let Some(first) = records.first() else { return Ok(()) };
        self.state.run_id = Some(self.remote.connect(milliseconds(first.at))?);
        self.remote.forget_unsent();
        let sent_before = self.sent_seq;
        let mut records = records.iter().filter(|record| record.at.seq > sent_before).peekable();
        while let Some(record) = records.next() {
            self.take(record)?;
            // Scalars gather until a request is full; anything else keeps its place in the order.
            let more_fit = records.peek().is_some_and(|next| match &next.body {
                Body::Scalars(scalars) => self.remote.has_room_for(scalars.len()),
                _ => false,
            });
            if !more_fit {
                self.remote.send_metrics()?;
                self.sent_seq = record.at.seq;
            }
        }
        Ok(())
    }
}

export_tracker!(Mlflow);
