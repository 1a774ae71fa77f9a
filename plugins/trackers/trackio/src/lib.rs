//! Writes a Trackio folder, whose dashboard imports the run as it goes.

mod inbox;

use inbox::Inbox;
use roundpen_sdk::prelude::*;
use roundpen_support::{
    ConfigSoFar, copy_or_warn, log_unsupported, rank_suffix, safe_path, values,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Trackio {
    project: String,
    name: String,
    #[serde(skip)]
    inbox: Inbox,
    #[serde(skip)]
    state: Saved,
}

/// Trackio replaces a run's config, so each change sends all of it.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    config: ConfigSoFar,
    status: Option<Status>,
}

impl Trackio {
    fn log(&mut self, at: At, metrics: Settings, config: Option<Settings>) {
        self.inbox.add(
            at.seq,
            json!({
                "project": self.project,
                "run": self.name,
                "metrics": metrics,
                "step": at.step,
                "timestamp": values::utc(at.time) + "+00:00",
                "config": config,
            }),
        );
    }

    fn log_one(&mut self, at: At, name: &str, value: Value) {
        self.log(at, Settings::from_iter([(key(name), value)]), None);
    }

    fn log_config(&mut self, at: At) {
        let mut config = self.state.config.merged();
        config.insert("run_status".into(), values::status_name(self.state.status).into());
        self.log(at, Settings::new(), Some(config));
    }

    fn set_status(&mut self, at: At, status: Option<Status>) {
        self.state.status = status;
        self.log_config(at);
    }

    fn log_image(&mut self, at: At, image: &Image) {
        let plain = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
        let project: String = self.project.chars().filter(plain).collect();
        let project = if project.is_empty() { "default" } else { &project };
        let file = format!("{}-{}.png", self.inbox.run_id, at.seq);
        let path = format!("{project}/{}/{}/{file}", safe_path(&self.name), at.step);
        if copy_or_warn(image.png, &format!("media/{path}")) {
            let value = json!({"_type": "trackio.image", "file_path": path, "caption": null});
            self.log_one(at, &image.name, value);
        }
    }
}

/// Prefixes a reserved key with `__`, as Trackio's client does.
fn key(name: &str) -> String {
    let is_reserved = ["project", "run", "timestamp", "step", "time", "metrics"].contains(&name);
    if is_reserved || name.starts_with("__") { format!("__{name}") } else { name.into() }
}

impl Tracker for Trackio {
    fn describe(about: About) -> About {
        about
            .doc("project", "The project; else the run's name.")
            .doc("name", "The name shown for the run; else the run's name and the start of its id.")
            // The dashboard ignores a line whose `log_id` it has seen.
            .service_traits(json!({"deduplicate": true}))
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, run: &Run) -> Result {
        let rank = rank_suffix(run);
        if self.project.is_empty() {
            self.project = if run.name.is_empty() { "roundpen".into() } else { run.name.clone() };
        }
        if self.name.is_empty() {
            self.name = format!("{}-{:.8}", run.name, run.id);
        }
        self.name += &rank;
        self.inbox = Inbox::new(format!("{}{rank}", run.id));
        Ok(())
    }

    fn record(&mut self, Record { at, body }: &Record) -> Result {
        let at = *at;
        match body {
            Body::Start => self.set_status(at, None),
            Body::Config(more) => {
                self.state.config.add(at, more);
                self.log_config(at);
            }
            Body::Scalars(scalars) => {
                let metrics = scalars.iter().map(|(name, value)| (key(name), json_number(*value)));
                self.log(at, metrics.collect(), None);
            }
            Body::Text(Text { name, text, .. }) => {
                self.log_one(at, name, json!({"_type": "trackio.markdown", "_value": text}));
            }
            Body::Image(image) => self.log_image(at, image),
            Body::Histogram(Histogram { name, edges, counts, .. }) => {
                self.log_one(
                    at,
                    name,
                    json!({"_type": "trackio.histogram", "bins": edges, "values": counts}),
                );
            }
            Body::Table(table) => {
                let value = json!({"_type": "trackio.table", "_value": values::row_objects(table)});
                self.log_one(at, &table.name, value);
            }
            Body::Rewind { kept_seq } => {
                self.inbox.remove_void_lines(*kept_seq, at.seq)?;
                self.state.config.rewind(*kept_seq);
                self.set_status(at, None);
            }
            Body::Finish(status) => self.set_status(at, Some(*status)),
            other => log_unsupported(other),
        }
        Ok(())
    }

    fn flush(&mut self) -> Result {
        self.inbox.flush()
    }
}

export_tracker!(Trackio);
