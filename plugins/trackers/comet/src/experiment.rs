//! One Comet experiment: its parameters, metrics, assets and status.

use std::time::Duration;

use roundpen_sdk::http::Form;
use roundpen_sdk::prelude::*;
use roundpen_support::live::{Kind, Outbox, Service, Upload};
use roundpen_support::values::{self, milliseconds, status_name};
use roundpen_support::{log_unsupported, safe_path};

use crate::server::{Server, checked};

/// The client whose requests these follow. The server refuses a version that it finds too old.
const CLIENT_VERSION: &str = "3.59.1";

/// The experiment to find or create.
#[derive(Default)]
pub struct Target {
    pub key: String,
    pub project: String,
    pub workspace: Option<String>,
    pub name: String,
    pub tags: Vec<String>,
    /// An asset's id is this and its record's `seq`, so that a second upload makes no second asset.
    pub asset_prefix: String,
    pub interval: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Experiment {
    #[serde(skip)]
    pub server: Server,
    #[serde(skip)]
    pub target: Target,
    /// The server's ids for this connection and the project.
    #[serde(skip)]
    ids: (String, String),
    /// The status that this instance has last logged as `roundpen.status`.
    #[serde(skip)]
    sent_status: Option<Status>,
    parameters: Outbox<1000, 4_000_000>,
    metrics: Outbox<1000, 4_000_000>,
    has_crashed: bool,
}

fn now() -> u64 {
    (system::now() * 1000.0) as u64
}

impl Experiment {
    fn write(&self, call: &str, mut body: Value) -> Result {
        body["experimentKey"] = self.target.key.as_str().into();
        self.server.post(&format!("api/rest/v2/write/experiment/{call}"), body).map(drop)
    }

    fn log_status_name(&mut self, status: Option<Status>) -> Result {
        self.write("log-other", json!({"key": "roundpen.status", "value": status_name(status)}))?;
        self.sent_status = status;
        Ok(())
    }

    fn report(&self, is_alive: bool) -> Result<Value> {
        let (run_id, project_id) = &self.ids;
        let report = json!({
            "apiKey": self.server.key, "runId": run_id, "projectId": project_id,
            "experimentKey": self.target.key, "is_alive": is_alive, "local_timestamp": now(),
            "offline": false,
        });
        Ok(self.server.post("clientlib/status-report/update", report)?.json().unwrap_or_default())
    }
}

impl Service for Experiment {
    fn connect(&mut self, _: At) -> Result {
        let Target { key, project, workspace, name, tags, .. } = &self.target;
        let run = json!({
            "apiKey": self.server.key, "experimentKey": key, "projectName": project,
            "teamName": workspace, "libVersion": CLIENT_VERSION, "local_timestamp": now(),
            "offline": false, "getOrCreateEnabled": true,
        });
        let run: Value = self.server.post("clientlib/logger/add/run", run)?.json()?;
        ensure!(!run["runId"].is_null(), "the answer names no run; is url a Comet server?");
        self.ids = (values::text(&run["runId"]), values::text(&run["project_id"]));
        self.write("log-other", json!({"key": "Name", "value": name}))?;
        if !tags.is_empty() {
            let tags = json!({"apiKey": self.server.key, "experimentKey": key, "addedTags": tags});
            self.server.post("clientlib/tags/add-tags-to-experiment", tags)?;
        }
        let page = run["focusUrl"].as_str().unwrap_or("experiment ");
        log::INFO.once(format!("logs to {page}{key}"));
        Ok(())
    }

    fn take(&mut self, &Record { at, ref body }: &Record) -> Result<Vec<Upload>> {
        let (step, timestamp) = (at.step, milliseconds(at));
        let unique_path = |name| format!("{}-{}", safe_path(name), at.seq);
        let mut upload = None;
        match body {
            Body::Config(settings) => {
                for (name, value) in values::flatten_with(settings, '|') {
                    self.parameters.push(json!({
                        "parameterName": name, "parameterValue": value, "step": step,
                        "source": "manual", "timestamp": timestamp,
                    }));
                }
            }
            Body::Scalars(scalars) => {
                for (name, value) in scalars {
                    self.metrics.push(json!({
                        "metricName": name, "metricValue": json_number(*value), "step": step,
                        "epoch": at.epoch, "timestamp": timestamp,
                    }));
                }
            }
            Body::Text(Text { name, text, .. }) => {
                upload = Some(Upload::of_bytes(at, Kind::Text, name, unique_path(name), &**text));
            }
            Body::Image(Image { name, png, .. }) => {
                upload =
                    Some(Upload::of_attachment(at, Kind::Image, name, unique_path(name), *png));
            }
            Body::Table(table) => {
                let path = format!("{}-step-{step}.csv", safe_path(&table.name));
                upload = Some(Upload::of_bytes(at, Kind::Table, &table.name, path, csv(table)));
            }
            Body::Artifact(Artifact { name, file, .. }) => {
                let path = safe_path(name);
                upload = Some(Upload::of_attachment(at, Kind::Artifact, name, path, *file));
            }
            Body::Finish(status) => self.has_crashed = *status == Status::Failed,
            other => log_unsupported(other),
        }
        Ok(upload.into_iter().collect())
    }

    fn discard(&mut self) {
        self.parameters.clear();
        self.metrics.clear();
    }

    fn is_full(&self) -> bool {
        self.parameters.is_full() || self.metrics.is_full()
    }

    fn flush(&mut self, _: bool) -> Result {
        let send = |kind: &str, items: &[String]| {
            let (key, items) = (&self.target.key, items.join(","));
            let body = format!(r#"{{"experimentKey":"{key}","values":[{items}]}}"#);
            self.server.post(&format!("clientlib/batch/logger/experiment/{kind}"), body).map(drop)
        };
        self.parameters.send(|items| send("parameter", items))?;
        self.metrics.send(|items| send("metric", items))
    }

    fn resume(&mut self, at: At, _: u64) -> Result<bool> {
        if self.has_crashed {
            self.write("update-status", json!({"isAlive": true, "hasCrashed": false}))?;
        }
        self.write("log-other", json!({"key": "roundpen.resumed_from_step", "value": at.step}))?;
        self.log_status_name(None)?;
        self.report(true).map(|_| false)
    }

    fn finish(&mut self, _: At, status: Status) -> Result {
        if self.sent_status != Some(status) {
            self.log_status_name(Some(status))?;
        }
        if status == Status::Failed {
            let crash = json!({"isAlive": false, "hasCrashed": true, "error": "The run failed."});
            self.write("update-status", crash)?;
        }
        self.report(false).map(drop)
    }

    fn upload(&mut self, upload: &Upload) -> Result<http::Request> {
        let Upload { at, name, path, .. } = upload;
        let id = format!("{}{:016x}", self.target.asset_prefix, at.seq);
        let mut form =
            Form::new().file("file", "file", "application/octet-stream", upload.content());
        let (call, query) = match upload.kind {
            Kind::Image => {
                let name: String = name.chars().take(250).collect();
                let query = format!("figName={}&figCounter={}", http::encode(&name), at.seq);
                ("visualizations", format!("{query}&imageId={id}&extension=png&overwrite=False"))
            }
            Kind::Text => {
                form = form.field("metadata", &json!({ "name": name }).to_string());
                let query = "fileName=auto-generated-in-the-backend&type=text-sample";
                ("asset", format!("{query}&assetId={id}&epoch={}&overwrite=False", at.epoch))
            }
            Kind::Table | Kind::Artifact => {
                let file_name = path.rsplit('/').next().unwrap_or_default();
                let extension = http::encode(file_name.rsplit_once('.').unwrap_or_default().1);
                let query = format!("fileName={}&extension={extension}", http::encode(path));
                ("asset", format!("{query}&assetId={id}&overwrite=True"))
            }
        };
        let (run_id, project_id) = (http::encode(&self.ids.0), http::encode(&self.ids.1));
        let ids = format!("experimentId={}&projectId={project_id}&runId={run_id}", self.target.key);
        let path = format!("clientlib/{call}/upload?{ids}&step={}&{query}", at.step);
        Ok(self.server.request(&path).form(form))
    }

    fn check_upload(&mut self, response: http::Response) -> Result {
        checked(response).map(drop)
    }

    fn keep_alive(&mut self) -> Result<Duration> {
        let asked = self.report(true)?["is_alive_beat_duration_millis"].as_u64();
        Ok(Duration::from_millis(asked.unwrap_or(10_000)))
    }

    fn flush_interval(&self) -> Duration {
        self.target.interval
    }
}

/// Comet shows a table from a CSV asset.
fn csv(table: &Table) -> String {
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) if text.contains([',', '"', '\n', '\r']) => {
            format!("\"{}\"", text.replace('"', "\"\""))
        }
        other => values::text(other),
    };
    let header: Vec<Value> = table.columns.iter().map(|column| column.as_str().into()).collect();
    let line = |row: &Vec<Value>| row.iter().map(cell).collect::<Vec<_>>().join(",") + "\r\n";
    std::iter::once(&header).chain(&table.rows).map(line).collect()
}
