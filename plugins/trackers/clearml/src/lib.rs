//! Sends the run to a ClearML server.

mod events;
mod server;
mod task;

use roundpen_sdk::prelude::*;
use roundpen_sdk::system::env_if_granted;
use roundpen_support::live::{Live, interval};
use roundpen_support::{live_tracker, rank_suffix};
use server::{Login, Server};
use task::{Target, Task};

/// The environment variables that it reads, each only if it is granted.
const VARIABLES: [&str; 8] = [
    "CLEARML_API_ACCESS_KEY",
    "CLEARML_API_SECRET_KEY",
    "CLEARML_AUTH_TOKEN",
    "CLEARML_API_HOST",
    "CLEARML_FILES_HOST",
    "CLEARML_PROJECT",
    "CLEARML_TASK",
    "CLEARML_TASK_ID",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Clearml {
    url: Option<String>,
    files_url: Option<String>,
    access_key: Option<String>,
    secret_key: Option<String>,
    project: Option<String>,
    name: Option<String>,
    tags: Vec<String>,
    task_id: Option<String>,
    every_seconds: Option<f64>,
    #[serde(skip)]
    server: Server,
    #[serde(skip)]
    live: Live<Task>,
}

impl Tracker for Clearml {
    fn describe(about: About) -> About {
        let url = "https://example.org";
        VARIABLES
            .into_iter()
            .fold(about, About::needs_env)
            .doc("url", "The API server; else CLEARML_API_HOST, else ClearML's.")
            .doc("files_url", "The file server; else CLEARML_FILES_HOST, else the one beside url.")
            .doc("access_key", "The access key, where CLEARML_API_ACCESS_KEY cannot be used.")
            .doc("secret_key", "The secret key, where CLEARML_API_SECRET_KEY cannot be used.")
            .doc("project", "The project; else CLEARML_PROJECT, else the run's name.")
            .doc("name", "The task's name; else CLEARML_TASK, else the run's name.")
            .doc("tags", "The tags of a new task.")
            .doc("task_id", "A task to log into; else CLEARML_TASK_ID, else a new one.")
            .doc("every_seconds", "The least time between two requests of events.")
            .default("every_seconds", 2)
            .needs_http("https://api.clear.ml, or the origin of url")
            .needs_http("https://files.clear.ml, or the origin of files_url")
            .service_traits(json!({"rewind": false, "deduplicate": true, "non_finite": false}))
            .example(json!({"url": url, "files_url": url, "access_key": "a", "secret_key": "b"}))
            .example_answer(json!({"data": {"token": "example", "id": "1"}}))
    }

    fn configure(&mut self) -> Result {
        let access = self.access_key.take().or_else(|| env_if_granted("CLEARML_API_ACCESS_KEY"));
        let secret = self.secret_key.take().or_else(|| env_if_granted("CLEARML_API_SECRET_KEY"));
        let keys = access.zip(secret).map(|(access, secret)| Login::Keys { access, secret });
        let login = keys.or_else(|| env_if_granted("CLEARML_AUTH_TOKEN").map(Login::Token)).context(
            "ClearML needs credentials; set CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY, and \
             list both in grant = { env = [...] }",
        )?;
        let url = self.url.take().or_else(|| env_if_granted("CLEARML_API_HOST"));
        let files_url = self.files_url.take().or_else(|| env_if_granted("CLEARML_FILES_HOST"));
        self.server = Server::new(url, files_url, login)?;
        interval(self.every_seconds, 2.0).map(drop)
    }

    fn start(&mut self, run: &Run) -> Result {
        let rank = rank_suffix(run);
        let name = self.name.take().or_else(|| env_if_granted("CLEARML_TASK"));
        let project = self.project.take().or_else(|| env_if_granted("CLEARML_PROJECT"));
        let task_id = self.task_id.take().or_else(|| env_if_granted("CLEARML_TASK_ID"));
        let target = Target {
            task_id: task_id.filter(|_| run.rank == 0),
            project: project.unwrap_or_else(|| run.name.clone()),
            // A name has three characters or more.
            name: format!("{:_<3}{rank}", name.as_ref().unwrap_or(&run.name)),
            tags: std::mem::take(&mut self.tags),
            id_tag: format!("roundpen:{}{rank}", run.id),
            interval: interval(self.every_seconds, 2.0)?,
        };
        let destination = format!("{} {}", self.server.url, target.id_tag);
        (self.live.service.server, self.live.service.target) =
            (std::mem::take(&mut self.server), target);
        self.live.start(destination)
    }

    live_tracker!(live);
}

export_tracker!(Clearml);
