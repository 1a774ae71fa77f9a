//! The journal's records as those of an offline run. The field numbers are those of `wandb_internal.proto`.

use roundpen_sdk::prelude::*;
use roundpen_support::proto::Message;
use roundpen_support::{AppendFile, OutputDir, Writer, safe_path, values};

use crate::frames;
use crate::row::{self, AXIS, Identity, Row, entry};

const HISTORY: u32 = 2;
const SUMMARY: u32 = 3;
const CONFIG: u32 = 5;
const FILES: u32 = 6;
const METRIC: u32 = 12;
const RUN: u32 = 17;
const EXIT: u32 = 18;

#[derive(Default, Serialize, Deserialize)]
pub struct OfflineRun {
    #[serde(skip)]
    pub identity: Identity,
    /// The time of the first record, which is part of the folder's name.
    start: Option<f64>,
    output: AppendFile,
    config: Settings,
    /// W&B takes one row a step, so the last waits for a later step or for the end.
    row: Row,
    last: At,
    summary: Row,
    status: Option<Status>,
}

impl OfflineRun {
    /// Puts the waiting row, the summary and any exit at the file's end, until more records come.
    pub fn write_end(&mut self) -> Result {
        if self.output.length() == 0 {
            return Ok(());
        }
        let mut summary = self.summary.clone();
        summary.extend(self.row.clone());
        summary.extend(self.status.map(|status| ("run/status".into(), json!(status).to_string())));
        let summary = Message::new().bytes(SUMMARY, Message::new().each(1, items(&summary)));
        let exit = self.status.map(|status| {
            let code = row::exit_code(status);
            Message::new()
                .bytes(EXIT, Message::new().integer(1, code).integer(2, self.runtime() as u64))
        });
        let mut end = Vec::new();
        for record in [self.history(), Some(summary), exit].into_iter().flatten() {
            let offset = self.output.length() + end.len() as u64;
            frames::push(&mut end, offset, record.as_ref());
        }
        self.flush_file(&end)
    }

    fn flush_file(&mut self, end: &[u8]) -> Result {
        self.output.flush(end)?;
        // `wandb sync` leaves this file, and passes over a run that has it.
        files::remove(&format!("{}.synced", self.file()))
    }

    fn file(&self) -> String {
        format!("{}/run-{}.wandb", self.folder(), self.identity.id)
    }

    fn begin_file(&mut self, start: f64) -> Result {
        self.start = Some(start);
        let Identity { id, project, entity, name, group, job_type, tags, notes } = &self.identity;
        self.output = AppendFile::create(&self.file())?;
        self.output.pending.extend(frames::HEADER);
        let began =
            Message::new().integer(1, start as u64).integer(2, (start.fract() * 1e9) as u64);
        let run = Message::new().bytes(1, id).bytes(2, entity).bytes(3, project).bytes(6, group);
        let run =
            run.bytes(7, job_type).bytes(8, name).bytes(9, notes).each(10, tags).bytes(17, began);
        self.push(Message::new().bytes(RUN, run));
        self.push(Message::new().bytes(METRIC, Message::new().bytes(1, AXIS)));
        self.push(Message::new().bytes(METRIC, Message::new().bytes(2, "*").bytes(4, AXIS)));
        Ok(())
    }

    fn folder(&self) -> String {
        let began = values::utc(self.start.unwrap_or(0.0))[..19].replace(['-', ':'], "");
        format!("wandb/offline-run-{}-{}", began.replace('T', "_"), self.identity.id)
    }

    fn runtime(&self) -> f64 {
        (self.last.time - self.start.unwrap_or(0.0)).max(0.0)
    }

    fn push(&mut self, record: Message) {
        let offset = self.output.length();
        frames::push(&mut self.output.pending, offset, record.as_ref());
    }

    fn history(&self) -> Option<Message> {
        if self.row.is_empty() {
            return None;
        }
        let step = self.last.step;
        let builtin = row::builtin_entries(step, self.last, self.start.unwrap_or(0.0));
        let history = Message::new().each(1, items(&self.row).chain(items(&builtin)));
        Some(Message::new().bytes(HISTORY, history.bytes(2, Message::new().integer(1, step))))
    }

    /// Has a file under `files/` uploaded; gives its path there.
    fn upload<'a>(&mut self, path: &'a str) -> &'a str {
        let path = path.split_once("/files/").map_or(path, |(_, inside)| inside);
        let files = Message::new().bytes(1, Message::new().bytes(1, path));
        self.push(Message::new().bytes(FILES, files));
        path
    }

    fn media_path(&self, kind: &str, name: &str, at: At, extension: &str) -> String {
        let (folder, name) = (self.folder(), safe_path(name));
        format!("{folder}/files/media/{kind}/{name}_{}_{}.{extension}", at.step, at.seq)
    }
}

fn item(key: &str, json: &str) -> Message {
    Message::new().bytes(1, key).bytes(16, json)
}

fn items(row: &Row) -> impl Iterator<Item = Message> {
    row.iter().map(|(key, json)| item(key, json))
}

impl Writer for OfflineRun {
    fn is_intact(&self) -> Result<bool> {
        self.output.is_intact()
    }

    fn reset(&mut self) -> Result {
        *self = Self { identity: std::mem::take(&mut self.identity), ..Self::default() };
        Ok(())
    }

    fn take(&mut self, &Record { at, ref body }: &Record, dir: &mut OutputDir) -> Result {
        if self.start.is_none() {
            self.begin_file(at.time)?;
        }
        if at.step != self.last.step
            && let Some(history) = self.history()
        {
            self.push(history);
            self.summary.extend(std::mem::take(&mut self.row));
        }
        self.last = at;
        match body {
            Body::Config(more) => {
                values::merge(&mut self.config, more);
                let updates = more.keys().map(|key| item(key, &self.config[key].to_string()));
                self.push(Message::new().bytes(CONFIG, Message::new().each(1, updates)));
            }
            Body::Image(image @ Image { name, png, .. }) => {
                let path = self.media_path("images", name, at, "png");
                let Some(size) = dir.copy_once(*png, &path) else { return Ok(()) };
                let value = row::image_value(image, self.upload(&path), size);
                self.row.extend([entry(name, value)]);
            }
            Body::Table(table) => {
                let path = self.media_path("table", &table.name, at, "table.json");
                let content = row::table_file(table);
                dir.replace(&path, &content)?;
                let value = row::table_value(table, self.upload(&path), content.len());
                self.row.extend([entry(&table.name, value)]);
            }
            Body::Artifact(Artifact { name, file, .. }) => {
                let path = format!("{}/files/{}", self.folder(), safe_path(name));
                if dir.copy(*file, &path).is_some() {
                    self.upload(&path);
                }
            }
            Body::Finish(status) => self.status = Some(*status),
            other => self.row.extend(row::entries(other)),
        }
        self.output.write_if_large()
    }

    fn flush(&mut self, _: &mut OutputDir) -> Result {
        if self.status.is_some() {
            return self.write_end();
        }
        self.flush_file(&[])
    }

    fn outputs(&self) -> Vec<String> {
        vec![format!("{}/files/", self.folder())]
    }
}
