//! A run that goes straight to a W&B server.

use std::time::Duration;

use roundpen_sdk::prelude::*;
use roundpen_sdk::serde_json;
use roundpen_support::live::{Kind, Service, Upload, absolute};
use roundpen_support::{log_unsupported, safe_path, values};
use sha2::{Digest, Sha256};

use crate::history::{History, Sent, object};
use crate::row::{self, AXIS, Identity, Row, entry};
use crate::server::{Server, is_retried};

const FIND_RUN: &str = "query RunResumeStatus($project: String, $entity: String, $name: String!) {
    model(name: $project, entityName: $entity) {
        bucket(name: $name, missingOk: true) { historyLineCount historyTail config }
    }
}";
const UPSERT_RUN: &str = "mutation UpsertBucket($name: String, $project: String, $entity: String,
    $displayName: String, $groupName: String, $jobType: String, $notes: String, $tags: [String!],
    $config: JSONString) {
    upsertBucket(input: {name: $name, modelName: $project, entityName: $entity,
        displayName: $displayName, groupName: $groupName, jobType: $jobType, notes: $notes,
        tags: $tags, config: $config}) { bucket { id project { name entity { name } } } }
}";
const REWIND_RUN: &str = "mutation RewindRun($runName: String!, $entity: String, $project: String,
    $metricName: String!, $metricValue: Float!) {
    rewindRun(input: {runName: $runName, entityName: $entity, projectName: $project,
        metricName: $metricName, metricValue: $metricValue}) { rewoundRun { historyLineCount } }
}";
const CREATE_FILES: &str = "mutation CreateRunFiles($entity: String!, $project: String!,
    $run: String!, $files: [String!]!) {
    createRunFiles(input: {entityName: $entity, projectName: $project, runName: $run,
        files: $files}) { uploadHeaders files { name uploadUrl } }
}";

/// A longer value is in the history alone, since the summary is sent whole each time.
const MAX_SUMMARY_VALUE_BYTES: usize = 16 << 10;

/// This instance's server and settings. They are not saved.
#[derive(Default)]
pub struct Connection {
    pub server: Server,
    pub identity: Identity,
    /// Whether the run may exist already, with a history, because the user chose its id.
    pub may_exist: bool,
    pub interval: Duration,
    /// The time of the first record.
    pub start: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct OnlineRun {
    #[serde(skip)]
    pub connection: Connection,
    progress: Progress,
    gathered: Gathered,
}

#[derive(Default, Serialize, Deserialize)]
struct Progress {
    history: Sent,
    /// The config that the run had at the server already; `None` before the first connection.
    earlier_config: Option<Settings>,
}

/// The history, config and summary built from the records so far. A rewind may rebuild them.
#[derive(Default, Serialize, Deserialize)]
struct Gathered {
    history: History,
    config: Settings,
    has_new_config: bool,
    summary: Row,
    has_new_summary: bool,
    /// The last record with values.
    last: At,
    /// The last record that changed any of this.
    seq: u64,
}

impl Connection {
    fn stream(&mut self, body: Value) -> Result {
        let Identity { entity, project, id, .. } = &self.identity;
        let path = [entity, project, id].map(|part| http::encode(part)).join("/");
        self.server.stream(&path, &body)
    }

    /// Runs a query with the run's project and entity among its variables.
    fn graphql(&self, query: &str, mut variables: Value) -> Result<Value> {
        variables["project"] = self.identity.project.as_str().into();
        variables["entity"] = json!(if_set(&self.identity.entity));
        self.server.graphql(query, variables)
    }
}

fn if_set(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// Reads the JSON that a string holds.
fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap_or_default()).unwrap_or_default()
}

impl OnlineRun {
    /// Reads the config of an existing run, and where its history ends, in order to append to it.
    fn read_existing_run(&mut self) -> Result {
        let found =
            self.connection.graphql(FIND_RUN, json!({"name": self.connection.identity.id}))?;
        let run = &found["model"]["bucket"];
        let lines = run["historyLineCount"].as_u64().unwrap_or(0);
        // The line may hold NaN, which is no JSON.
        let tail = parsed(&run["historyTail"]);
        let last_line =
            tail.as_array().and_then(|lines| lines.last()?.as_str()).unwrap_or_default();
        let last_index = last_line.split_once("\"_step\":").and_then(|(_, rest)| {
            rest.trim_start().split(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok()
        });
        let next_index = last_index.map_or(lines, |index| index + 1);
        self.progress.history =
            Sent { lines, next_index, is_renumbered: lines > 0, ..Sent::default() };
        self.progress.earlier_config = parsed(&run["config"]).as_object().cloned();
        Ok(())
    }

    /// The whole config, with W&B's own entry that sets the x axis of every chart.
    fn config(&self) -> String {
        let mut config = self.progress.earlier_config.clone().unwrap_or_default();
        let own = self.gathered.config.iter();
        config.extend(own.map(|(key, value)| (key.clone(), json!({ "value": value }))));
        // W&B's client resumes only a run that has `t`.
        let axes = json!([{"1": AXIS, "6": [3]}, {"2": "*", "5": 1, "6": [1]}]);
        config.insert("_wandb".into(), json!({"value": {"t": {}, "m": axes}}));
        Value::Object(config).to_string()
    }

    fn summary(&self) -> Value {
        let Gathered { summary, last, .. } = &self.gathered;
        let index = last.step.max(self.progress.history.next_index.saturating_sub(1));
        let own = row::builtin_entries(index, *last, self.connection.start);
        json!({"offset": 0, "content": [object(summary.iter().chain(&own))]})
    }

    /// Has the server take back the steps from `step` on, and returns whether it did.
    fn rewind_on_server(&mut self, step: u64) -> Result<bool> {
        // The row of `step` itself may hold void values, so it goes too, and is sent again.
        let last_kept = step as i64 - 1;
        let run = &self.connection.identity.id;
        let variables = json!({"runName": run, "metricName": "_step", "metricValue": last_kept});
        let answer = match self.connection.graphql(REWIND_RUN, variables) {
            Err(error) if Retry::of(&error).is_none() => {
                log::info(format!("cannot rewind the run: {error:#}"));
                return Ok(false);
            }
            answer => answer?,
        };
        let lines = answer["rewindRun"]["rewoundRun"]["historyLineCount"].as_u64();
        if let Some(lines) = lines {
            let sent = &mut self.progress.history;
            (sent.lines, sent.next_index, sent.taken_back_from) = (lines, step, Some(step));
        }
        Ok(lines.is_some())
    }
}

fn media_path(kind: &str, name: &str, at: At, digest: &str, extension: &str) -> String {
    format!("media/{kind}/{}_{}_{digest:.20}.{extension}", safe_path(name), at.step)
}

fn sha256(content: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(content))
}

impl Service for OnlineRun {
    fn connect(&mut self, began: At) -> Result {
        self.connection.start = began.time;
        if self.connection.may_exist && self.progress.earlier_config.is_none() {
            self.read_existing_run()?;
        }
        self.progress.earlier_config.get_or_insert_default();
        let Identity { id, name, group, job_type, tags, notes, .. } = &self.connection.identity;
        let run = json!({
            "name": id, "displayName": name, "groupName": if_set(group), "notes": if_set(notes),
            "jobType": if_set(job_type), "tags": (!tags.is_empty()).then_some(tags),
            "config": self.config(),
        });
        let answer = self.connection.graphql(UPSERT_RUN, run)?;
        let project = &answer["upsertBucket"]["bucket"]["project"];
        let (project, entity) = (project["name"].as_str())
            .zip(project["entity"]["name"].as_str())
            .context("the answer names no project; is url a W&B server?")?;
        log::INFO.once(format!("logs to run {entity}/{project}/{id}"));
        let identity = &mut self.connection.identity;
        (identity.project, identity.entity) = (project.into(), entity.into());
        Ok(())
    }

    fn take(&mut self, &Record { at, ref body }: &Record) -> Result<Vec<Upload>> {
        let gathered = &mut self.gathered;
        let (mut entries, mut upload) = (row::entries(body), None);
        match body {
            Body::Config(more) => {
                values::merge(&mut gathered.config, more);
                (gathered.has_new_config, gathered.seq) = (true, at.seq);
            }
            Body::Image(image @ Image { name, png, .. }) => match png.read().map(sha256) {
                Ok(digest) => {
                    let path = media_path("images", name, at, &digest, "png");
                    let mut value = row::image_value(image, &path, png.size);
                    value["sha256"] = digest.into();
                    entries.push(entry(name, value));
                    upload = Some(Upload::of_attachment(at, Kind::Image, name, path, *png));
                }
                Err(error) => log::WARN.once(format!("an image is left out: {error:#}")),
            },
            Body::Table(table @ Table { name, .. }) => {
                let content = row::table_file(table);
                let path = media_path("table", name, at, &sha256(&content), "table.json");
                entries.push(entry(name, row::table_value(table, &path, content.len())));
                upload = Some(Upload::of_bytes(at, Kind::Table, name, path, content));
            }
            Body::Artifact(Artifact { name, file, .. }) => {
                let path = safe_path(name);
                upload = Some(Upload::of_attachment(at, Kind::Artifact, name, path, *file));
            }
            Body::Rewind { .. } => {
                gathered.has_new_summary |= gathered.summary.remove("run/status").is_some();
            }
            Body::Finish(status) => {
                gathered.summary.insert("run/status".into(), json!(status).to_string());
                gathered.has_new_summary = true;
            }
            Body::Other { .. } => log_unsupported(body),
            _ => {}
        }
        if !entries.is_empty() {
            gathered.history.add(at, &entries);
            entries.retain(|(_, value)| value.len() <= MAX_SUMMARY_VALUE_BYTES);
            gathered.summary.extend(entries);
            (gathered.has_new_summary, gathered.last, gathered.seq) = (true, at, at.seq);
        }
        Ok(upload.into_iter().collect())
    }

    /// The config and the summary are sent whole, so they may go again.
    fn discard(&mut self) {
        self.gathered.history.discard(&self.progress.history);
    }

    fn is_full(&self) -> bool {
        self.gathered.history.is_full()
    }

    fn flush(&mut self, is_last: bool) -> Result {
        if self.gathered.has_new_config {
            let run = json!({"name": self.connection.identity.id, "config": self.config()});
            self.connection.graphql(UPSERT_RUN, run)?;
            self.gathered.has_new_config = false;
        }
        let mut summary = self.gathered.has_new_summary.then(|| self.summary());
        let Self { connection, progress, gathered } = self;
        gathered.history.send(
            &mut progress.history,
            connection.start,
            is_last,
            |offset, lines| {
                let mut files =
                    json!({"wandb-history.jsonl": {"offset": offset, "content": lines}});
                if let Some(summary) = summary.take() {
                    files["wandb-summary.json"] = summary;
                }
                connection.stream(json!({ "files": files }))
            },
        )?;
        if let Some(summary) = summary {
            connection.stream(json!({"files": {"wandb-summary.json": summary}}))?;
        }
        gathered.has_new_summary = false;
        Ok(())
    }

    fn resume(&mut self, at: At, kept_seq: u64) -> Result<bool> {
        let Sent { seq, is_renumbered, .. } = self.progress.history;
        let is_clean = seq <= kept_seq || (!is_renumbered && self.rewind_on_server(at.step)?);
        if !is_clean {
            log::info(format!(
                "W&B keeps what it has after step {}, so those steps will have two points",
                at.step
            ));
        }
        self.connection.stream(json!({})).map(|()| is_clean)
    }

    fn finish(&mut self, _: At, status: Status) -> Result {
        self.connection.stream(json!({"complete": true, "exitcode": row::exit_code(status)}))
    }

    fn upload(&mut self, upload: &Upload) -> Result<http::Request> {
        let files = json!({"run": self.connection.identity.id, "files": [upload.path]});
        let signed = &self.connection.graphql(CREATE_FILES, files)?["createRunFiles"];
        let url = signed["files"][0]["uploadUrl"].as_str().context("W&B gave no address for it")?;
        let headers = signed["uploadHeaders"].as_array().into_iter().flatten();
        let headers = headers.filter_map(|header| header.as_str()?.split_once(':'));
        let request = http::put(&absolute(&self.connection.server.url, url));
        Ok(upload
            .set_body(headers.fold(request, |request, (name, value)| request.header(name, value))))
    }

    fn check_upload(&mut self, response: http::Response) -> Result {
        response.require_success_or_retry(is_retried).map(drop)
    }

    fn register_upload(&mut self, upload: &Upload) -> Result {
        self.connection.stream(json!({"uploaded": [upload.path]}))
    }

    fn keep_alive(&mut self) -> Result<Duration> {
        self.connection.stream(json!({})).map(|()| Duration::from_secs(30))
    }

    fn flush_interval(&self) -> Duration {
        self.connection.interval.max(self.connection.server.pace)
    }

    fn progress(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.progress)
    }

    fn needs_replay(&self, kept_seq: u64) -> bool {
        self.gathered.seq > kept_seq || self.progress.history.taken_back_from.is_some()
    }

    fn reset(&mut self) {
        self.gathered = Gathered::default();
    }
}
