//! One run on the server: finding or creating it, and its metrics, params, tags and status.

use std::collections::{BTreeMap, BTreeSet};

use roundpen_sdk::prelude::*;
use roundpen_support::live::Outbox;
use roundpen_support::values::{encode_path, status_name};

use crate::keys::truncated;
use crate::server::Server;

/// Identifies the run, so that a retry after a lost response does not create a second one.
const ID_TAG: &str = "roundpen.run_id";
pub const MAX_REQUEST_BYTES: usize = 900_000;

/// The run to find or create.
#[derive(Default)]
pub struct Target {
    pub run_id: Option<String>,
    pub experiment_id: Option<String>,
    pub experiment: String,
    pub name: String,
    pub roundpen_id: String,
    pub tags: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct RemoteRun {
    pub target: Target,
    server: Server,
    /// Empty until connected.
    id: String,
    artifact_uri: Option<String>,
    params: BTreeMap<String, String>,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn pair(key: &str, value: &str) -> String {
    json!({"key": key, "value": value}).to_string()
}

impl RemoteRun {
    pub fn new(server: Server, target: Target) -> Self {
        Self { server, target, ..Self::default() }
    }

    /// Finds or makes the run, and returns its id.
    pub fn connect(&mut self, start_time: u64) -> Result<String> {
        let run = self.find_or_create(start_time)?;
        let (info, params) = (&run["info"], run["data"]["params"].as_array());
        let id = info["run_id"]
            .as_str()
            .context("the server's answer holds no run; is url an MLflow server?")?;
        (self.id, self.artifact_uri) = (id.into(), Some(text(&info["artifact_uri"])));
        let params = params.into_iter().flatten();
        self.params = params.map(|param| (text(&param["key"]), text(&param["value"]))).collect();
        let tags = self.target.tags.iter();
        self.send("tags", tags.map(|(key, value)| pair(key, &truncated(key, value, 8000))))?;
        log::INFO.once(format!("logs to run {id} of experiment {}", text(&info["experiment_id"])));
        Ok(id.into())
    }

    fn find_or_create(&self, start_time: u64) -> Result<Value> {
        let Target { run_id, name, roundpen_id, .. } = &self.target;
        if let Some(id) = run_id {
            let mut found = self.server.get("runs/get", "run_id", id)?.with_context(|| {
                format!("the server has no run {id}; `roundpen replay --fresh` sends all records to a new one")
            })?;
            return Ok(found["run"].take());
        }
        let experiment = self.experiment_id()?;
        let filter = format!("tags.`{ID_TAG}` = '{roundpen_id}'");
        let search = json!({"experiment_ids": [experiment], "filter": filter, "max_results": 1});
        if let Some(run) = self.server.post("runs/search", search)?["runs"].get(0) {
            return Ok(run.clone());
        }
        let run = json!({
            "experiment_id": experiment,
            "run_name": name.chars().take(250).collect::<String>(),
            "start_time": start_time,
            "tags": [{"key": ID_TAG, "value": roundpen_id}, {"key": "roundpen.status", "value": "running"}],
        });
        Ok(self.server.post("runs/create", run)?["run"].take())
    }

    fn experiment_id(&self) -> Result<String> {
        if let Some(id) = &self.target.experiment_id {
            return Ok(id.clone());
        }
        let name = truncated("experiment", &self.target.experiment, 500);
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

    /// MLflow cannot change a param, so a new value goes to the tag of the same key. `tagged` has
    /// the keys of those tags, which are also updated when a value returns to the original.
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
        self.send("params", pairs)?;
        self.params.append(&mut new);
        self.send("tags", changed)
    }

    pub fn set_tag(&self, key: &str, value: &str) -> Result {
        self.send("tags", [pair(key, value)])
    }

    /// `None` is a run that goes on.
    pub fn set_status(&self, status: Option<Status>, time: u64) -> Result {
        self.set_tag("roundpen.status", status_name(status))?;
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

    /// Whether files can be sent, as far as is known; if not, it warns once.
    pub fn takes_files(&self) -> bool {
        let refusal = self.artifact_uri.as_ref().and_then(|_| self.artifact_root().err());
        refusal.inspect(|refusal| log::WARN.once(refusal)).is_none()
    }

    /// The request that stores a file, without its body.
    pub fn upload_request(&self, path: &str) -> Result<http::Request> {
        let url = format!("{}/{}", self.artifact_root()?, encode_path(path));
        Ok(self.server.authorized("PUT", &url).header("Content-Type", "application/octet-stream"))
    }

    fn artifact_root(&self) -> Result<String> {
        self.server.artifact_root(self.artifact_uri.as_deref().unwrap_or_default()).context(
            "the server does not take this experiment's files (see its --serve-artifacts), so texts, images, tables and artifacts are left out",
        )
    }

    /// Sends params or tags, in as many requests as the server's limits call for.
    fn send(&self, field: &str, items: impl IntoIterator<Item = String>) -> Result {
        let mut outbox: Outbox<100, MAX_REQUEST_BYTES> = items.into_iter().collect();
        outbox.send(|items| self.log_batch(field, items))
    }

    pub fn log_batch(&self, field: &str, items: &[String]) -> Result {
        let (id, items) = (Value::from(&*self.id), items.join(","));
        let body = format!(r#"{{"run_id":{id},"{field}":[{items}]}}"#);
        self.server.post("runs/log-batch", body).map(drop)
    }
}
