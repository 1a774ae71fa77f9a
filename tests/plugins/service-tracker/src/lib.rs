//! A tracker for several kinds of HTTP API, each used rightly unless `fault` names a mistake.

mod apis;

use mischief::picker::{Picker, Row, summary};
use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ServiceTracker {
    url: String,
    api: String,
    keeps: String,
    /// Who names the remote run: the `server`, the server after a `search`, or else the tracker.
    naming: String,
    fault: String,
    #[serde(skip)]
    run: Option<Run>,
    #[serde(skip)]
    token: String,
    #[serde(skip)]
    state: Saved,
    #[serde(skip)]
    unsent: Vec<Row>,
    #[serde(skip)]
    failures: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Saved {
    picker: Picker,
    remote_id: Option<String>,
    /// How many rows the server has.
    offset: usize,
    /// For the summary.
    rows: Vec<Row>,
}

impl ServiceTracker {
    /// Sends a request, and gives the answer's JSON.
    fn call(&mut self, request: http::Request) -> Result<Value> {
        let sent = request.bearer(&self.token).send();
        let (is_unreachable, answer) = (sent.is_err(), sent.and_then(|r| r.require_success()));
        self.failures = if answer.is_ok() { 0 } else { self.failures + 1 };
        match (answer, self.fault.as_str()) {
            (Ok(answer), _) => answer.json(),
            (Err(_), "swallows-refusal") if is_unreachable => Ok(Value::Null),
            (Err(_), "ignores-status") if !is_unreachable => Ok(Value::Null),
            (Err(_), "gives-up") if self.failures >= 5 => Ok(Value::Null),
            (Err(error), "fatal-refusal") if is_unreachable => bail!("{error}"),
            (Err(error), "fatal-429") if error.to_string().contains(" 429") => bail!("{error}"),
            (Err(error), _) => Err(error),
        }
    }

    fn post(&mut self, path: &str, body: Value) -> Result<Value> {
        self.call(http::post(&format!("{}{path}", self.url)).json(&body))
    }

    /// The path of the remote run, which is made if need be.
    fn remote_run(&mut self) -> Result<String> {
        let run = self.run.clone().context("it has not started")?;
        let key = if self.fault == "mixes-ranks" { run.id.clone() } else { output::run_key(&run) };
        if self.state.remote_id.is_none() {
            let id = match self.naming.as_str() {
                "server" => self.post("/runs", json!({ "name": run.name }))?["id"].take(),
                "server-by-key" => self.post("/runs", json!({ "key": key }))?["id"].take(),
                "search" => {
                    let found = match self.fault.as_str() {
                        "never-searches" => Value::Null,
                        _ => self.post("/search", json!({ "tag": key }))?["runs"][0].clone(),
                    };
                    match found.get("id") {
                        Some(id) => id.clone(),
                        None => self.post("/runs", json!({ "tag": key }))?["id"].take(),
                    }
                }
                "random" => format!("r{:020}", system::random_bits()).into(),
                _ => key.into(),
            };
            self.state.remote_id = Some(id.as_str().context("the answer has no id")?.into());
        }
        Ok(format!("/runs/{}", self.state.remote_id.as_deref().unwrap_or_default()))
    }

    fn send_rows(&mut self) -> Result {
        let rows = match self.fault.as_str() {
            "keeps-unsent" | "never-clears" => self.unsent.clone(),
            _ => std::mem::take(&mut self.unsent),
        };
        let address = format!("{}{}", self.url.clone(), self.remote_run()?);
        for request in apis::requests(&self.api, &address, self.state.offset, &rows) {
            self.call(request)?;
        }
        self.state.offset += rows.len();
        self.unsent.retain(|_| self.fault == "never-clears");
        Ok(())
    }

    fn take(&mut self, &Record { at, ref body }: &Record) -> Result {
        match body {
            Body::Scalars(values) => {
                let rows = self.state.picker.rows(&self.keeps, &self.fault, at, values);
                if self.fault == "copies-to-a-file" {
                    files::append("copy.txt", format!("{} {values:?}\n", at.step))?;
                }
                let is_summary = self.api == "summary";
                if is_summary { &mut self.state.rows } else { &mut self.unsent }.extend(rows);
            }
            Body::Artifact(Artifact { name, file, .. }) if self.api == "put" => {
                let path = format!("{}/files/{}", self.remote_run()?, http::encode(name));
                let sent = self.call(http::put(&format!("{}{path}", self.url)).attachment(*file));
                if self.fault != "loses-uploads" {
                    sent?;
                }
            }
            Body::Rewind { .. } if self.fault == "ignores-rewind" => {}
            Body::Rewind { kept_seq } => {
                self.state.rows.retain(|row| row.seq <= *kept_seq);
                if apis::keeps_history(&self.api) {
                    self.send_rows()?;
                    let path = self.remote_run()? + "/void";
                    let sent = self.post(&path, json!({ "after": kept_seq }));
                    if self.fault != "loses-rewind" {
                        sent?;
                    }
                }
            }
            Body::Finish(status) => {
                self.send_rows()?;
                let (path, rows) = (self.remote_run()? + "/end", &self.state.rows);
                let summary = (self.api == "summary").then(|| summary(rows));
                self.post(&path, json!({ "status": status, "summary": summary }))?;
                self.state.remote_id.take_if(|_| self.fault == "forgets-id-at-finish");
            }
            _ => {}
        }
        Ok(())
    }
}

impl Tracker for ServiceTracker {
    fn describe(about: About) -> About {
        let about = about.needs_env("SERVICE_TOKEN").example_answer(json!({ "id": "1" }));
        about.example(json!({ "url": "https://example.org" }))
    }

    fn configure(&mut self) -> Result {
        self.token = system::env("SERVICE_TOKEN")?.context("set SERVICE_TOKEN")?;
        system::require_http(&self.url)
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, run: &Run) -> Result {
        self.run = Some(run.clone());
        let forgets = matches!(self.fault.as_str(), "forgets-id" | "never-searches");
        self.state.remote_id.take_if(|_| forgets || self.naming == "search");
        Ok(())
    }

    fn write(&mut self, records: &[Record]) -> Result {
        let before = self.state.clone();
        let result = records.iter().try_for_each(|r| self.take(r)).and_then(|()| self.send_rows());
        if result.is_err() && self.fault != "counts-twice" {
            self.state = Saved { remote_id: self.state.remote_id.take(), ..before };
        }
        result
    }
}

export_tracker!(ServiceTracker);
