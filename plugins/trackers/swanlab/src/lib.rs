//! Sends the run to SwanLab.

mod experiment;
mod series;
mod server;

use experiment::{Experiment, Target};
use roundpen_sdk::prelude::*;
use roundpen_sdk::system::env_if_granted;
use roundpen_support::live::{Live, comma_list, interval};
use roundpen_support::{live_tracker, rank_suffix};
use server::Server;

/// The environment variables that it reads, each only if it is granted.
const VARIABLES: [&str; 10] = [
    "SWANLAB_API_KEY",
    "SWANLAB_API_HOST",
    "SWANLAB_PROJ_NAME",
    "SWANLAB_WORKSPACE",
    "SWANLAB_EXP_NAME",
    "SWANLAB_DESCRIPTION",
    "SWANLAB_GROUP",
    "SWANLAB_JOB_TYPE",
    "SWANLAB_TAGS",
    "SWANLAB_RUN_ID",
];
const NOT_IN_IDS: &str = "<>:\"/\\|?*#%";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Swanlab {
    url: Option<String>,
    api_key: Option<String>,
    project: Option<String>,
    workspace: Option<String>,
    public: bool,
    name: Option<String>,
    description: Option<String>,
    group: Option<String>,
    job_type: Option<String>,
    tags: Option<Vec<String>>,
    run_id: Option<String>,
    every_seconds: Option<f64>,
    #[serde(skip)]
    server: Server,
    #[serde(skip)]
    live: Live<Experiment>,
}

impl Tracker for Swanlab {
    fn describe(about: About) -> About {
        VARIABLES
            .into_iter()
            .fold(about, About::needs_env)
            .doc("url", "The server; else SWANLAB_API_HOST, else SwanLab's.")
            .doc("api_key", "The key, where SWANLAB_API_KEY cannot be used.")
            .doc("project", "The project; else SWANLAB_PROJ_NAME, else the run's name.")
            .doc("workspace", "The user or team; else SWANLAB_WORKSPACE, else the key's user.")
            .doc("public", "Whether a project that it makes is public.")
            .default("public", false)
            .doc("name", "The name shown; else SWANLAB_EXP_NAME, else the run's name.")
            .doc("description", "The run's description; else SWANLAB_DESCRIPTION.")
            .doc("group", "The group of runs; else SWANLAB_GROUP.")
            .doc("job_type", "The kind of job; else SWANLAB_JOB_TYPE.")
            .doc("tags", "The run's tags; else SWANLAB_TAGS.")
            .doc("run_id", "A SwanLab run to log into; else SWANLAB_RUN_ID, else the run's id.")
            .doc("every_seconds", "The least time between two requests of metrics.")
            .default("every_seconds", 2)
            .needs_http("https://api.swanlab.cn, or the origin of url")
            .needs_http("the storage that it names for files, or grant uploads = true")
            .service_traits(json!({"rewind": false, "non_finite": false}))
            .example(json!({"url": "https://example.org", "api_key": "example"}))
            // The mock would vary fixed ids, and so make a restart look like another run.
            .example_routes(json!([
                {"path": "*/login/*", "answer": {"sid": "{{path.1}}", "userInfo": {"username": "me"}}},
                {"method": "GET", "path": "/api/project/*", "answer": {"cuid": "{{path.3}}", "version": 1}},
                {"method": "POST", "path": "*/experiment", "answer": {"cuid": "{{body.cuid}}"}},
            ]))
            .example_answer(json!({
                "sid": "example", "userInfo": {"username": "me"}, "cuid": "1", "version": 1,
                "urls": ["/upload"],
            }))
    }

    fn configure(&mut self) -> Result {
        let key = self.api_key.take().or_else(|| env_if_granted("SWANLAB_API_KEY")).context(
            "SwanLab needs a key; set SWANLAB_API_KEY, and add grant = { env = [\"SWANLAB_API_KEY\"] }",
        )?;
        self.server =
            Server::new(self.url.take().or_else(|| env_if_granted("SWANLAB_API_HOST")), key)?;
        self.project = self.project.take().or_else(|| env_if_granted("SWANLAB_PROJ_NAME"));
        if let Some(project) = &self.project {
            ensure!(
                !project.is_empty() && *project == project_name(project),
                "project \"{project}\" is not one that SwanLab takes; give 1 to 100 letters, digits \
                 and _-+."
            );
        }
        self.run_id = self.run_id.take().or_else(|| env_if_granted("SWANLAB_RUN_ID"));
        if let Some(id) = &self.run_id {
            let is_plain = !id.contains(|c| NOT_IN_IDS.contains(c));
            ensure!(!id.is_empty() && is_plain, "run_id must not be empty, or hold {NOT_IN_IDS}");
        }
        interval(self.every_seconds, 2.0).map(drop)
    }

    fn start(&mut self, run: &Run) -> Result {
        let rank = rank_suffix(run);
        let name = self.name.take().or_else(|| env_if_granted("SWANLAB_EXP_NAME"));
        let target = Target {
            id: format!("{}{rank}", self.run_id.as_ref().unwrap_or(&run.id)),
            project: self.project.take().unwrap_or_else(|| project_name(&run.name)),
            workspace: self.workspace.take().or_else(|| env_if_granted("SWANLAB_WORKSPACE")),
            is_public: self.public,
            name: format!("{}{rank}", name.as_ref().unwrap_or(&run.name)),
            description: self.description.take().or_else(|| env_if_granted("SWANLAB_DESCRIPTION")),
            group: self.group.take().or_else(|| env_if_granted("SWANLAB_GROUP")),
            job_type: self.job_type.take().or_else(|| env_if_granted("SWANLAB_JOB_TYPE")),
            tags: self.tags.take().unwrap_or_else(|| comma_list(env_if_granted("SWANLAB_TAGS"))),
            interval: interval(self.every_seconds, 2.0)?,
        };
        let destination = format!("{} {} {}", self.server.url, target.project, target.id);
        (self.live.service.server, self.live.service.target) =
            (std::mem::take(&mut self.server), target);
        self.live.start(destination)
    }

    live_tracker!(live);
}

fn project_name(name: &str) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-+.".contains(c);
    name.chars().take(100).map(|c| if is_allowed(c) { c } else { '-' }).collect()
}

export_tracker!(Swanlab);
