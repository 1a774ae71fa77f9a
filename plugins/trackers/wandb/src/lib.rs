//! Writes a Weights & Biases offline run for `wandb sync`, or sends the run to a server.

mod frames;
mod history;
mod offline_run;
mod online_run;
mod row;
mod server;

use offline_run::OfflineRun;
use online_run::{Connection, OnlineRun};
use roundpen_sdk::prelude::*;
use roundpen_sdk::system::env_if_granted;
use roundpen_support::live::{Live, comma_list, interval};
use roundpen_support::{ExactlyOnce, rank_suffix};
use row::Identity;
use server::Server;

/// The environment variables that it reads, each only if it is granted.
const VARIABLES: [&str; 11] = [
    "WANDB_MODE",
    "WANDB_API_KEY",
    "WANDB_BASE_URL",
    "WANDB_PROJECT",
    "WANDB_ENTITY",
    "WANDB_NAME",
    "WANDB_RUN_GROUP",
    "WANDB_JOB_TYPE",
    "WANDB_TAGS",
    "WANDB_NOTES",
    "WANDB_RUN_ID",
];
const NOT_IN_NAMES: &str = "/\\#?%:";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Offline,
    Online,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wandb {
    mode: Option<Mode>,
    project: Option<String>,
    entity: Option<String>,
    name: Option<String>,
    group: Option<String>,
    job_type: Option<String>,
    tags: Option<Vec<String>>,
    notes: Option<String>,
    run_id: Option<String>,
    url: Option<String>,
    api_key: Option<String>,
    every_seconds: Option<f64>,
    /// `None` in offline mode.
    #[serde(skip)]
    server: Option<Server>,
    #[serde(skip)]
    state: Saved,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    #[serde(flatten)]
    offline: ExactlyOnce<OfflineRun>,
    /// `None` in offline mode.
    #[serde(default)]
    online: Option<Live<OnlineRun>>,
}

impl Wandb {
    fn configure_server(&mut self) -> Result {
        let is_online = match self.mode {
            Some(mode) => mode == Mode::Online,
            None => env_if_granted("WANDB_MODE").is_some_and(|mode| mode == "online"),
        };
        if !is_online {
            let is_default_mode = self.mode.is_none() && env_if_granted("WANDB_MODE").is_none();
            ensure!(
                !(is_default_mode && self.url.is_some()),
                "url is set, but the default mode is offline; add mode = \"online\""
            );
            return Ok(());
        }
        let key = self.api_key.take().or_else(|| env_if_granted("WANDB_API_KEY")).context(
            "W&B needs a key; set WANDB_API_KEY, and add grant = { env = [\"WANDB_API_KEY\"] }",
        )?;
        let url = self.url.take().or_else(|| env_if_granted("WANDB_BASE_URL"));
        self.server = Some(Server::new(url, &key)?);
        interval(self.every_seconds, 5.0).map(drop)
    }

    fn identity(&mut self, run: &Run) -> Identity {
        let rank = rank_suffix(run);
        let name = self.name.take().or_else(|| env_if_granted("WANDB_NAME"));
        let text = |setting: &mut Option<String>, fallback| setting.take().or(fallback);
        Identity {
            id: format!("{}{rank}", self.run_id.as_ref().unwrap_or(&run.id)),
            project: self.project.take().unwrap_or_else(|| plain_name(&run.name)),
            entity: text(&mut self.entity, env_if_granted("WANDB_ENTITY")).unwrap_or_default(),
            name: format!("{}{rank}", name.as_ref().unwrap_or(&run.name)),
            group: text(&mut self.group, env_if_granted("WANDB_RUN_GROUP")).unwrap_or_default(),
            job_type: text(&mut self.job_type, env_if_granted("WANDB_JOB_TYPE"))
                .unwrap_or_default(),
            tags: self.tags.take().unwrap_or_default(),
            notes: text(&mut self.notes, env_if_granted("WANDB_NOTES")).unwrap_or_default(),
        }
    }
}

impl Tracker for Wandb {
    fn describe(about: About) -> About {
        VARIABLES
            .into_iter()
            .fold(about, About::needs_env)
            .doc("mode", "Whether it sends to a server; else WANDB_MODE, else offline.")
            .doc("project", "The project; else WANDB_PROJECT, else the run's name.")
            .doc("entity", "The user or team; else WANDB_ENTITY, else the key's default.")
            .doc("name", "The name shown for the run; else WANDB_NAME, else the run's name.")
            .doc("group", "The group of runs; else WANDB_RUN_GROUP.")
            .doc("job_type", "The kind of job; else WANDB_JOB_TYPE.")
            .doc("tags", "The run's tags; else WANDB_TAGS.")
            .doc("notes", "The run's notes; else WANDB_NOTES.")
            .doc("run_id", "A W&B run to log into; else WANDB_RUN_ID, else the run's id.")
            .doc("url", "Online: the server; else WANDB_BASE_URL, else W&B's.")
            .doc("api_key", "Online: the key, where WANDB_API_KEY cannot be used.")
            .doc("every_seconds", "Online: the least time between two requests of history.")
            .default("every_seconds", 5)
            .needs_http("online: https://api.wandb.ai, or the origin of url")
            .needs_http("online: the storage that it names for files, or grant uploads = true")
            .example_answer(json!({"data": {
                "upsertBucket": {"bucket": {"project": {"name": "p", "entity": {"name": "me"}}}},
                "createRunFiles": {"files": [{"uploadUrl": "/upload"}]},
            }}))
    }

    fn configure(&mut self) -> Result {
        self.project = self.project.take().or_else(|| env_if_granted("WANDB_PROJECT"));
        self.run_id = self.run_id.take().or_else(|| env_if_granted("WANDB_RUN_ID"));
        for (key, value) in [("project", &self.project), ("run_id", &self.run_id)] {
            let Some(value) = value else { continue };
            ensure!(
                !value.is_empty() && *value == plain_name(value),
                "{key} \"{value}\" is not one that W&B takes; give 1 to 128 characters, without {NOT_IN_NAMES}"
            );
        }
        for tag in self.tags.get_or_insert_with(|| comma_list(env_if_granted("WANDB_TAGS"))) {
            ensure!(
                (1..=64).contains(&tag.chars().count()),
                "tags: \"{tag}\" must have 1 to 64 characters"
            );
        }
        self.configure_server()
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    /// If the mode has changed since the last instance, the journal is replayed from its start.
    fn start(&mut self, run: &Run) -> Result {
        let identity = self.identity(run);
        let Saved { offline, online } = &mut self.state;
        let Some(server) = self.server.take() else {
            (*online, offline.writer.identity) = (None, identity);
            return offline.start();
        };
        if online.is_none() {
            *offline = ExactlyOnce::default();
            request_replay();
        }
        let destination = format!("{} {} {}", server.url, identity.project, identity.id);
        let (may_exist, interval) = (self.run_id.is_some(), interval(self.every_seconds, 5.0)?);
        let live = online.get_or_insert_default();
        live.service.connection = Connection { server, identity, may_exist, interval, start: 0.0 };
        live.start(destination)
    }

    fn write(&mut self, records: &[Record]) -> Result {
        match &mut self.state.online {
            Some(live) => live.write(records),
            None => self.state.offline.write(records),
        }
    }

    fn heartbeat(&mut self) -> Result {
        self.state.online.as_mut().map_or(Ok(()), Live::heartbeat)
    }

    fn close(&mut self) -> Result {
        let Saved { offline, online } = &mut self.state;
        match online {
            Some(live) => live.close(),
            None => offline.close().and_then(|()| offline.writer.write_end()),
        }
    }
}

fn plain_name(name: &str) -> String {
    name.chars().take(128).map(|c| if NOT_IN_NAMES.contains(c) { '-' } else { c }).collect()
}

export_tracker!(Wandb);
