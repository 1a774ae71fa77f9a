//! One run on the server: finding or making it, and its metrics, params, tags and status.

use std::collections::{BTreeMap, BTreeSet};

use roundpen_sdk::prelude::*;
use roundpen_support::values::status_word;

use crate::keys::truncated;
use crate::server::{Server, checked};

/// Marks a run as ours, so that a request whose answer was lost makes no second one.
const ID_TAG: &str = "roundpen.run_id";
const METRICS_A_REQUEST: usize = 1000;
const OTHERS_A_REQUEST: usize = 100;
const BYTES_A_REQUEST: usize = 900_000;

/// The run to find or make.
#[derive(Default)]
pub struct Wanted {
    pub run_id: Option<String>,
    pub experiment_id: Option<String>,
    pub experiment: String,
    pub name: String,
    pub own_id: String,
    pub tags: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct RemoteRun {
    pub wanted: Wanted,
    server: Server,
    /// Empty until connected.
    id: String,
    artifact_uri: String,
    params: BTreeMap<String, String>,
    /// As JSON.
    unsent_metrics: Vec<String>,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn pair(key: &str, value: &str) -> String {
    json!({"key": key, "value": value}).to_string()
}

impl RemoteRun {
    pub fn new(server: Server) -> Self {
        Self { server, ..Self::default() }
    }

    /// Finds or makes the run, and gives its id.
    pub fn connect(&mut self, start_time: u64) -> Result<String> {
        if self.id.is_empty() {
            let run = self.find_or_make(start_time)?;
            let (info, params) = (&run["info"], run["data"]["params"].as_array());
            let id = info["run_id"]
                .as_str()
                .context("the server's answer holds no run; is url an MLflow server?")?;
            let tags =
                self.wanted.tags.iter().map(|(key, value)| pair(key, &truncated(key, value, 8000)));
            self.send(id, "tags", &tags.collect::<Vec<_>>(), OTHERS_A_REQUEST)?;
            self.params = params
                .into_iter()
                .flatten()
                .map(|p| (text(&p["key"]), text(&p["value"])))
                .collect();
            (self.id, self.artifact_uri) = (id.into(), text(&info["artifact_uri"]));
            log::info(format!("logs to run {id} of experiment {}", text(&info["experiment_id"])));
        }
        Ok(self.id.clone())
    }

    fn find_or_make(&self, start_time: u64) -> Result<Value> {
        let Wanted { run_id, name, own_id, .. } = &self.wanted;
        if let Some(id) = run_id {
            let mut found = self.server.get("runs/get", "run_id", id)?.with_context(|| {
                format!("the server has no run {id}; `roundpen replay --fresh` sends all records to a new one")
            })?;
            return Ok(found["run"].take());
        }
        let experiment = self.experiment_id()?;
        let filter = format!("tags.`{ID_TAG}` = '{own_id}'");
        let search = json!({"experiment_ids": [experiment], "filter": filter, "max_results": 1});
        if let Some(run) = self.server.post("runs/search", search)?["runs"].get(0) {
            return Ok(run.clone());
        }
        let run = json!({
            "experiment_id": experiment,
            "run_name": name.chars().take(250).collect::<String>(),
            "start_time": start_time,
            "tags": [{"key": ID_TAG, "value": own_id}, {"key": "roundpen.status", "value": "running"}],
        });
        Ok(self.server.post("runs/create", run)?["run"].take())
    }

    fn experiment_id(&self) -> Result<String> {
        if let Some(id) = &self.wanted.experiment_id {
            return Ok(id.clone());
        }
        let name = truncated("experiment", &self.wanted.experiment, 500);
        let find = || -> Result<Option<String>> {
            let found = self.server.get("experiments/get-by-name", "experiment_name", &name)?;
            Ok(found.map(|found| text(&found["experiment"]["experiment_id"])))
        };
        if let Some(id) = find()? {
            return Ok(id);
        }
        match self.server.post("experiments/create", json!({ "name": name })) {
            Ok(made) => Ok(text(&made["experiment_id"])),
            // Another run may have made it just now.
            Err(error) => find()?.ok_or(error),
        }
    }

    pub fn add_metric(&mut self, key: &str, value: f64, timestamp: u64, step: u64) {
        let (key, value) = (Value::from(key), json_number(value));
        self.unsent_metrics.push(format!(
            r#"{{"key":{key},"value":{value},"timestamp":{timestamp},"step":{step}}}"#
        ));
    }

    pub fn has_room_for(&self, metrics: usize) -> bool {
        self.unsent_metrics.len() + metrics <= METRICS_A_REQUEST
    }

    pub fn forget_unsent(&mut self) {
        self.unsent_metrics.clear();
    }

    /// The server drops a point that it has already, so sending one twice does no harm.
    pub fn send_metrics(&mut self) -> Result {
        let metrics = std::mem::take(&mut self.unsent_metrics);
        self.send(&self.id, "metrics", &metrics, METRICS_A_REQUEST)
    }

    /// A param cannot change, so a new value for one goes to the tag of the same key. `tagged` are
    /// the keys of such tags, which must follow a change back too.
    pub fn log_params(
        &mut self,
        params: impl Iterator<Item = (String, String)>,
        tagged: &mut BTreeSet<String>,
    ) -> Result {
        let (mut new, mut changed) = (BTreeMap::new(), Vec::new());
        for (key, value) in params {
            let value = truncated(&key, &value, 6000);
            match self.params.get(&key) {
                None => drop(new.insert(key, value)),
                Some(old) if *old != value || tagged.contains(&key) => {
                    log::INFO.once(format!("MLflow cannot change the param \"{key}\"; the tag of that key has the new value"));
                    changed.push(pair(&key, &value));
                    tagged.insert(key);
                }
                Some(_) => {}
            }
        }
        let pairs: Vec<String> = new.iter().map(|(key, value)| pair(key, value)).collect();
        self.send(&self.id, "params", &pairs, OTHERS_A_REQUEST)?;
        self.params.append(&mut new);
        self.send(&self.id, "tags", &changed, OTHERS_A_REQUEST)
    }

    pub fn set_tag(&self, key: &str, value: &str) -> Result {
        self.send(&self.id, "tags", &[pair(key, value)], OTHERS_A_REQUEST)
    }

    /// `None` is a run that goes on.
    pub fn set_status(&self, status: Option<Status>, time: u64) -> Result {
        self.set_tag("roundpen.status", status_word(status))?;
        let word = match status {
            None => "RUNNING",
            Some(Status::Finished | Status::Stopped) => "FINISHED",
            Some(Status::Interrupted) => "KILLED",
            Some(_) => "FAILED",
        };
        let mut update = json!({"run_id": self.id, "status": word});
        if status.is_some() {
            update["end_time"] = time.into();
        }
        self.server.post("runs/update", update).map(drop)
    }

    /// Uploads the body that `fill` gives a request, and says whether the server keeps files.
    pub fn upload(
        &self,
        path: &str,
        fill: impl FnOnce(http::Request) -> http::Request,
    ) -> Result<bool> {
        let Some(root) = self.artifact_uri.strip_prefix("mlflow-artifacts:") else {
            log::WARN.once(
                "the server does not take this experiment's files (see its --serve-artifacts), so texts, images, tables and artifacts are left out",
            );
            return Ok(false);
        };
        let root = root
            .strip_prefix("//")
            .map_or(root, |rest| rest.find('/').map_or("", |at| &rest[at..]));
        let path = path.split('/').map(http::encode).collect::<Vec<_>>().join("/");
        let path = format!("mlflow-artifacts/artifacts/{}/{path}", root.trim_matches('/'));
        let request =
            self.server.request("PUT", &path).header("Content-Type", "application/octet-stream");
        match fill(request).send().and_then(checked) {
            // One file that is refused, such as for its size, is no reason to lose the metrics.
            Err(error) if Retry::of(&error).is_none() => {
                log::warn(format!("a file is left out: {error:#}"));
                Ok(false)
            }
            sent => sent.map(|_| true),
        }
    }

    /// Sends `items` in as many requests as the server's limits call for.
    fn send(&self, id: &str, field: &str, mut items: &[String], most: usize) -> Result {
        while !items.is_empty() {
            let mut bytes = 0;
            let fitting = items.iter().take(most).take_while(|item| {
                // The server counts a character beyond ASCII as its escape.
                bytes += item.len() * if item.is_ascii() { 1 } else { 3 } + 16;
                bytes <= BYTES_A_REQUEST
            });
            let (now, later) = items.split_at(fitting.count().max(1));
            let body = format!(r#"{{"run_id":{},"{field}":[{}]}}"#, Value::from(id), now.join(","));
            self.server.post("runs/log-batch", body)?;
            items = later;
        }
        Ok(())
    }
}
