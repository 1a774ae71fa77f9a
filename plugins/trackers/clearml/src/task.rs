//! One ClearML task: finding or creating it, and its events, files and status.

use std::time::Duration;

use roundpen_sdk::http::Form;
use roundpen_sdk::prelude::*;
use roundpen_support::live::{Kind, Outbox, Service, Upload};
use roundpen_support::{log_unsupported, safe_path, values};

use crate::events::{Events, hyperparameter, with_series};
use crate::server::Server;

/// The task to find or create.
#[derive(Default)]
pub struct Target {
    pub task_id: Option<String>,
    pub project: String,
    pub name: String,
    pub tags: Vec<String>,
    /// Identifies the task, so that a retry after a lost response does not create a second one.
    pub id_tag: String,
    pub interval: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Task {
    #[serde(skip)]
    pub server: Server,
    #[serde(skip)]
    pub target: Target,
    /// Empty until the task is found or made.
    id: String,
    hyperparameters: Outbox<1000, 4_000_000>,
    events: Events,
}

fn id_in(object: &Value) -> Option<String> {
    object["id"].as_str().map(String::from)
}

impl Task {
    fn call(&mut self, action: &str, mut body: Value) -> Result {
        body["task"] = self.id.as_str().into();
        self.server.call(action, body).map(drop)
    }

    fn find_or_create(&mut self) -> Result<String> {
        let project = self.project_id()?;
        let Target { name, tags, id_tag, .. } = &self.target;
        let search = json!({"project": [project], "tags": [id_tag], "only_fields": ["id"]});
        if let Some(id) = id_in(&self.server.call("tasks.get_all", search)?["tasks"][0]) {
            return Ok(id);
        }
        let tags: Vec<_> = tags.iter().chain([id_tag]).collect();
        let task = json!({"name": name, "type": "training", "project": project, "tags": tags});
        id_in(&self.server.call("tasks.create", task)?).context("the server made no task")
    }

    fn project_id(&mut self) -> Result<String> {
        let name = &self.target.project;
        let mut pattern = String::new();
        for character in name.chars() {
            pattern.extend(r"\.^$*+?()[]{}|".contains(character).then_some('\\'));
            pattern.push(character);
        }
        let find = |server: &mut Server| -> Result<_> {
            let search = json!({"name": format!("^{pattern}$"), "only_fields": ["id"], "search_hidden": true});
            Ok(id_in(&server.call("projects.get_all", search)?["projects"][0]))
        };
        if let Some(id) = find(&mut self.server)? {
            return Ok(id);
        }
        match self.server.call("projects.create", json!({"name": name, "description": ""})) {
            Ok(made) => id_in(&made).context("the server made no project"),
            // Another run may have made it just now.
            Err(error) => find(&mut self.server)?.ok_or(error),
        }
    }

    /// Where a file lies on the file server.
    fn key(&self, upload: &Upload) -> String {
        let Target { project, name, .. } = &self.target;
        format!("{}/{}.{}/{}", safe_path(project), safe_path(name), self.id, upload.path)
    }
}

/// Sends events, each a JSON object that lacks its task.
fn add_events(server: &mut Server, task: &str, events: &[String]) -> Result {
    let head = format!("{{\"task\":{},", Value::from(task));
    let lines: Vec<String> = events.iter().map(|event| head.clone() + &event[1..]).collect();
    let answer = server.send("events.add_batch", "application/json-lines", &lines.join("\n"))?;
    let (refused, reasons) = (answer["errors"].as_u64().unwrap_or(0), &answer["errors_info"]);
    ensure!(refused < events.len() as u64, "ClearML takes no event for task {task}: {reasons}");
    if refused > 0 {
        log::warn(format!("ClearML refused {refused} of {} events: {reasons}", events.len()));
    }
    Ok(())
}

impl Service for Task {
    fn connect(&mut self, _: At) -> Result {
        if self.id.is_empty() {
            self.id = self.target.task_id.clone().map_or_else(|| self.find_or_create(), Ok)?;
        }
        self.call("tasks.started", json!({"force": true}))?;
        log::INFO.once(format!("logs to task {}", self.id));
        Ok(())
    }

    fn take(&mut self, &Record { at, ref body }: &Record) -> Result<Vec<Upload>> {
        match body {
            Body::Config(settings) => {
                for (name, value) in values::flatten_with(settings, '/') {
                    self.hyperparameters.push(hyperparameter(&name, value));
                }
            }
            Body::Scalars(scalars) => {
                scalars.iter().for_each(|(name, value)| self.events.scalar(at, name, *value));
            }
            Body::Text(Text { name, text, .. }) => self.events.log(at, "info", name, text),
            Body::Histogram(histogram) => self.events.histogram(at, histogram),
            Body::Table(table) => self.events.table(at, table),
            Body::Image(Image { name, png, .. }) => {
                let series = self.events.series(name);
                let path = format!("metrics/{}/{:08}-{}.png", safe_path(&series), at.step, at.seq);
                return Ok(vec![Upload::of_attachment(at, Kind::Image, &series, path, *png)]);
            }
            Body::Artifact(Artifact { name, file, .. }) => {
                let path = format!("artifacts/{}", safe_path(name));
                return Ok(vec![Upload::of_attachment(at, Kind::Artifact, name, path, *file)]);
            }
            other => log_unsupported(other),
        }
        Ok(Vec::new())
    }

    fn discard(&mut self) {
        self.hyperparameters.clear();
        self.events.outbox.clear();
    }

    fn is_full(&self) -> bool {
        self.hyperparameters.is_full() || self.events.outbox.is_full()
    }

    fn flush(&mut self, _: bool) -> Result {
        self.hyperparameters.send(|items| {
            let (task, items) = (Value::from(&*self.id), items.join(","));
            let body = format!(r#"{{"task":{task},"force":true,"hyperparams":[{items}]}}"#);
            self.server.send("tasks.edit_hyper_params", "application/json", &body).map(drop)
        })?;
        self.events.outbox.send(|events| add_events(&mut self.server, &self.id, events))
    }

    fn resume(&mut self, at: At, _: u64) -> Result<bool> {
        let reason = format!("resumed from step {}", at.step);
        self.call("tasks.started", json!({"force": true, "status_reason": reason})).map(|()| false)
    }

    fn finish(&mut self, _: At, status: Status) -> Result {
        let action = match status {
            Status::Finished | Status::Stopped => "tasks.completed",
            Status::Interrupted => "tasks.stopped",
            _ => "tasks.failed",
        };
        self.call(action, json!({"force": true, "status_reason": status.name()}))
    }

    fn upload(&mut self, upload: &Upload) -> Result<http::Request> {
        let (url, key) = (format!("{}/", self.server.files_url), format!("/{}", self.key(upload)));
        let kind =
            if upload.kind == Kind::Image { "image/png" } else { "application/octet-stream" };
        let form = Form::new().file(&key, &key, kind, upload.content());
        Ok(http::post(&url).bearer(self.server.token()?).form(form))
    }

    fn check_upload(&mut self, response: http::Response) -> Result {
        if response.status == 401 {
            self.server.forget_token();
        }
        let is_retried = |status| matches!(status, 401 | 408 | 429 | 500 | 502..=504 | 509);
        response.require_success_or_retry(is_retried).map(drop)
    }

    fn register_upload(&mut self, upload: &Upload) -> Result {
        let Upload { at, name, size, .. } = upload;
        let key = self.key(upload);
        let url = format!("{}/{}", self.server.files_url, values::encode_path(&key));
        if upload.kind == Kind::Image {
            let event = json!({"type": "training_debug_image", "key": key, "url": url});
            return add_events(
                &mut self.server,
                &self.id,
                &[with_series(event, *at, name).to_string()],
            );
        }
        let artifact = json!({
            "key": name, "type": "custom", "uri": url, "content_size": size,
            "timestamp": at.time as u64,
        });
        self.call("tasks.add_or_update_artifacts", json!({"artifacts": [artifact], "force": true}))
    }

    fn keep_alive(&mut self) -> Result<Duration> {
        self.call("tasks.ping", json!({})).map(|()| Duration::from_secs(30))
    }

    fn flush_interval(&self) -> Duration {
        self.target.interval
    }

    fn progress(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.id)
    }
}
