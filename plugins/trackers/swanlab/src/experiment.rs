//! One SwanLab experiment: finding or creating it, and its config, points, media and status.

use std::collections::BTreeMap;
use std::time::Duration;

use roundpen_sdk::prelude::*;
use roundpen_support::live::{Kind, Outbox, Service, Upload, absolute};
use roundpen_support::{ConfigSoFar, log_unsupported, values};

use crate::series::{MAX_REQUEST_BYTES, Series, point, time};
use crate::server::{Server, checked};

const MAX_BINS: usize = 512;
const COLOURS: [&str; 6] = ["#2f7ed8", "#d9730d", "#2e9e5b", "#c2415d", "#7a5cc2", "#1a9aa8"];

/// The experiment to find or create.
#[derive(Default)]
pub struct Target {
    pub id: String,
    pub project: String,
    pub workspace: Option<String>,
    pub is_public: bool,
    pub name: String,
    pub description: Option<String>,
    pub group: Option<String>,
    pub job_type: Option<String>,
    pub tags: Vec<String>,
    pub interval: Duration,
}

/// What this instance has learnt from the server.
#[derive(Default)]
struct Remote {
    /// `USER/PROJECT`.
    project: String,
    project_id: String,
    /// Older projects declare series for each experiment.
    has_series: bool,
    id: String,
    began: At,
    has_finished: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Experiment {
    #[serde(skip)]
    pub server: Server,
    #[serde(skip)]
    pub target: Target,
    #[serde(skip)]
    remote: Remote,
    /// The last step that each key had at the server when this attempt began; `None` before the
    /// first connection. As in SwanLab's client, nothing up to that step is sent again.
    last_steps: Option<BTreeMap<String, u64>>,
    config: ConfigSoFar,
    has_new_config: bool,
    series: Series,
    scalars: Outbox<10_000, MAX_REQUEST_BYTES>,
    histograms: Outbox<128, MAX_REQUEST_BYTES>,
}

impl Remote {
    fn run_path(&self, part: &str) -> String {
        format!("/project/{}/runs/{}/{part}", self.project, self.id)
    }

    fn send(&self, server: &mut Server, kind: &str, points: &[String]) -> Result {
        let (project, id) = (Value::from(&*self.project_id), Value::from(&*self.id));
        let head = format!(r#""type":"{kind}","projectId":{project},"experimentId":{id}"#);
        let body = format!(r#"{{{head},"metrics":[{}]}}"#, points.join(","));
        server.call("POST", "/house/metrics", body).map(drop)
    }
}

impl Experiment {
    fn find_or_create_project(&mut self, user: &str) -> Result {
        let owner = http::encode(self.target.workspace.as_deref().unwrap_or(user));
        self.remote.project = format!("{owner}/{}", self.target.project);
        let path = format!("/project/{}", self.remote.project);
        let mut found = self.server.send("GET", &path, "")?;
        if found.status == 404 {
            let visibility = if self.target.is_public { "PUBLIC" } else { "PRIVATE" };
            let project = json!({"name": self.target.project, "visibility": visibility});
            let made = self.server.call("POST", &format!("/projects/{owner}"), project);
            // Another run may have made it just now.
            found = self.server.send("GET", &path, "")?;
            if found.status == 404 {
                made?;
            }
        }
        let project: Value = checked(found)?.json()?;
        self.remote.project_id = project["cuid"].as_str().context("the project has no id")?.into();
        self.remote.has_series = project["version"] == 1;
        Ok(())
    }

    /// Makes the experiment or marks it as running, and returns whether it is new.
    fn open(&mut self) -> Result<bool> {
        let Target { id, name, description, group, job_type, tags, .. } = &self.target;
        let colour = COLOURS[id.bytes().map(usize::from).sum::<usize>() % COLOURS.len()];
        let labels: Vec<Value> = tags.iter().map(|tag| json!({ "name": tag })).collect();
        let mut experiment = json!({
            "cuid": id, "name": name, "createdAt": time(self.remote.began),
            "colors": [colour, colour], "description": description, "cluster": group,
            "job": job_type, "labels": (!labels.is_empty()).then_some(labels),
        });
        if let Value::Object(fields) = &mut experiment {
            fields.retain(|_, value| !value.is_null());
        }
        let path = format!("/project/{}/experiment", self.remote.project);
        let answer = self.server.call("POST", &path, experiment)?;
        let id = answer.json::<Value>()?["cuid"].as_str().map(String::from);
        (self.remote.id, self.remote.has_finished) = (id.context("the server made no run")?, false);
        Ok(answer.status == 201)
    }

    fn read_last_steps(&mut self) -> Result {
        let Remote { project_id, id, began, .. } = &self.remote;
        let since = began.time as u64;
        let path = format!("/house/metrics/summaries/{project_id}/{id}?all=True&createdAt={since}");
        let summary: Value = self.server.call("GET", &path, "")?.json()?;
        let lists = ["scalar", "media", "histogram"].map(|kind| summary[kind].as_array());
        let last = |entry: &Value| Some((entry["key"].as_str()?.into(), entry["step"].as_u64()?));
        self.last_steps = Some(lists.into_iter().flatten().flatten().filter_map(last).collect());
        Ok(())
    }

    /// The key for a point, unless the server has one at that step or later.
    fn key(&mut self, at: At, kind: &str, name: &str) -> Option<String> {
        let key = self.series.key(kind, name);
        let last = self.last_steps.as_ref().and_then(|steps| steps.get(&key));
        if last.is_some_and(|&last| at.step <= last) {
            log::INFO.once(
                "SwanLab keeps its first value for each step, so repeated steps are not sent",
            );
            return None;
        }
        Some(key)
    }
}

impl Service for Experiment {
    fn connect(&mut self, began: At) -> Result {
        self.remote.began = began;
        let user = self.server.log_in()?;
        self.find_or_create_project(&user)?;
        if !self.open()? && self.last_steps.is_none() {
            self.read_last_steps()?;
        }
        self.last_steps.get_or_insert_default();
        log::INFO
            .once(format!("logs to run {} of project {}", self.target.id, self.remote.project));
        Ok(())
    }

    fn take(&mut self, &Record { at, ref body }: &Record) -> Result<Vec<Upload>> {
        let path = |kind, ending| format!("media/{kind}/{:03}-{:08x}.{ending}", at.step, at.seq);
        let mut upload = None;
        match body {
            Body::Config(settings) => {
                self.config.add(at, settings);
                self.has_new_config = true;
            }
            Body::Scalars(scalars) => {
                for (name, value) in scalars {
                    let Some(key) = self.key(at, "FLOAT", name) else { continue };
                    let data = if value.is_finite() { json!(value) } else { json!("nan") };
                    self.scalars.push(point(at, &key, data));
                }
            }
            Body::Histogram(histogram) => {
                if let Some(key) = self.key(at, "HISTOGRAM", &histogram.name) {
                    let (bins, values) = values::merge_bins(histogram, MAX_BINS);
                    self.histograms.push(point(at, &key, json!({"bins": bins, "values": values})));
                }
            }
            Body::Text(Text { name, text, .. }) => {
                upload = self.key(at, "TEXT", name).map(|key| {
                    Upload::of_bytes(at, Kind::Text, &key, path("text", "txt"), &**text)
                });
            }
            Body::Image(Image { name, png, .. }) => {
                upload = self.key(at, "IMAGE", name).map(|key| {
                    Upload::of_attachment(at, Kind::Image, &key, path("image", "png"), *png)
                });
            }
            Body::Rewind { kept_seq } => self.config.rewind(*kept_seq),
            other => log_unsupported(other),
        }
        Ok(upload.into_iter().collect())
    }

    fn discard(&mut self) {
        self.has_new_config = false;
        self.series.new.clear();
        self.scalars.clear();
        self.histograms.clear();
    }

    fn is_full(&self) -> bool {
        self.series.new.is_full() || self.scalars.is_full() || self.histograms.is_full()
    }

    fn flush(&mut self, _: bool) -> Result {
        let Self { server, remote, .. } = self;
        if self.has_new_config {
            let entries = self.config.merged().into_iter().zip(0..).map(|((key, value), sort)| {
                (key, json!({"value": value, "desc": "", "sort": sort}))
            });
            let profile = json!({"config": entries.collect::<Settings>()});
            server.call("PUT", &remote.run_path("profile"), profile)?;
            self.has_new_config = false;
        }
        self.series.new.send(|series| {
            let list = format!("[{}]", series.join(","));
            let (path, body) = if remote.has_series {
                (format!("/projects/{}/series", remote.project), format!(r#"{{"series":{list}}}"#))
            } else {
                (format!("/experiment/{}/columns", remote.id), list)
            };
            server.call("POST", &path, body).map(drop)
        })?;
        self.scalars.send(|points| remote.send(server, "scalar", points))?;
        self.histograms.send(|points| remote.send(server, "histogram", points))
    }

    fn resume(&mut self, _: At, _: u64) -> Result<bool> {
        if self.remote.has_finished {
            self.open()?;
        }
        self.read_last_steps().map(|()| false)
    }

    fn finish(&mut self, at: At, status: Status) -> Result {
        let state = match status {
            Status::Finished | Status::Stopped => "FINISHED",
            Status::Interrupted => "ABORTED",
            _ => "CRASHED",
        };
        self.remote.has_finished = true;
        let state = json!({"state": state, "finishedAt": time(at), "from": "sdk"});
        self.server.call("PUT", &self.remote.run_path("state"), state).map(drop)
    }

    fn upload(&mut self, upload: &Upload) -> Result<http::Request> {
        let paths = json!({"experimentId": self.remote.id, "paths": [upload.path]});
        let signed: Value = self.server.call("POST", "/resources/presigned/put", paths)?.json()?;
        let url = signed["urls"][0].as_str().context("the server gave no address for it")?;
        let kind = if upload.kind == Kind::Image { "image/png" } else { "text/plain" };
        Ok(upload
            .set_body(http::put(&absolute(&self.server.url, url)).header("Content-Type", kind)))
    }

    fn check_upload(&mut self, response: http::Response) -> Result {
        checked(response).map(drop)
    }

    fn register_upload(&mut self, upload: &Upload) -> Result {
        let mut point = point(upload.at, &upload.name, json!([upload.path]));
        point["more"] = json!([{}]);
        self.remote.send(&mut self.server, "media", &[point.to_string()])
    }

    fn keep_alive(&mut self) -> Result<Duration> {
        let path = format!("/house/experiments/{}/heartbeat", self.remote.id);
        self.server.call("POST", &path, json!({"flagId": self.target.id}))?;
        Ok(Duration::from_secs(600))
    }

    fn flush_interval(&self) -> Duration {
        self.target.interval
    }

    fn progress(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.last_steps)
    }
}
