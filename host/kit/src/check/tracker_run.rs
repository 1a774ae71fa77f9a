//! Feeds a made-up journal to a tracker, and looks at what comes out.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};
use roundpen_core::run::{RunInfo, Status};
use roundpen_core::tracking::{Body, Record, ReplayRequest, Tracker, TrackerError};
use roundpen_sandbox::Plugin;
use tempfile::TempDir;

use super::mock_server::MockServer;
use super::subject::{Subject, run_folder, run_info};

pub struct TrackerRun<'a> {
    pub plugin: Plugin,
    server: Option<&'a MockServer>,
    out: TempDir,
    info: RunInfo,
    instance: Option<Box<dyn Tracker>>,
    replay: ReplayRequest,
    /// The records that the tracker has taken, without the void ones.
    journal: Vec<Record>,
    /// The last record that the saved state covers.
    saved_seq: u64,
    /// That of the last record made.
    pub seq: u64,
    began: f64,
}

impl<'a> TrackerRun<'a> {
    /// A run whose tracker has not started.
    pub fn new(subject: &'a Subject) -> Result<Self> {
        let out = run_folder()?;
        let server = subject.server.as_ref();
        if let Some(server) = server {
            server.set_busy(false);
            server.take_received();
        }
        let (plugin, info) = (subject.plugin()?, run_info(out.path(), 0));
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64().floor();
        let (instance, replay, journal) = Default::default();
        Ok(Self {
            plugin,
            server,
            out,
            info,
            instance,
            replay,
            journal,
            saved_seq: 0,
            seq: 0,
            began,
        })
    }

    /// A run whose tracker has taken the `start` record.
    pub fn started(subject: &'a Subject) -> Result<Self> {
        let mut run = Self::new(subject)?;
        run.open(None)?;
        run.begin()?;
        Ok(run)
    }

    pub fn begin(&mut self) -> Result<()> {
        let RunInfo { id: run_id, name, .. } = self.info.clone();
        self.log(0, Body::Start { format: 1, run_id, name })
    }

    /// Starts a new instance, and drops the old one without a word, as a crash does.
    pub fn open(&mut self, state: Option<&[u8]>) -> Result<()> {
        self.instance = None;
        self.journal.retain(|record| record.seq <= self.saved_seq);
        let instance = with_retries(|| self.try_open(state));
        let what = if state.is_some() { "starting from its saved state" } else { "starting" };
        self.instance = Some(instance.context(what)?);
        self.replay_if_requested()
    }

    pub fn try_open(&mut self, state: Option<&[u8]>) -> Result<Box<dyn Tracker>, TrackerError> {
        self.replay = ReplayRequest::default();
        let open = || self.plugin.tracker().open(&self.info, self.out.path(), state, &self.replay);
        self.replay.allow_during(Some(self.saved_seq), open)
    }

    fn instance(&mut self) -> Result<&mut dyn Tracker> {
        Ok(self.instance.as_mut().context("the tracker has not started")?.as_mut())
    }

    /// The journal's next record.
    pub fn record(&mut self, step: u64, body: Body) -> Record {
        self.seq += 1;
        let time = self.began + self.seq as f64;
        Record { seq: self.seq, body, step, epoch: step / 100, time, tracker: None }
    }

    /// Stores the file of an image or artifact, and gives its path in the run folder.
    pub fn attach(&self, name: &str, content: &[u8]) -> Result<String> {
        fs::write(self.out.path().join(name), content)?;
        Ok(name.into())
    }

    pub fn write(&mut self, records: &[Record]) -> Result<()> {
        with_retries(|| self.try_write(records)).with_context(|| match records {
            [record] => {
                let kind = serde_json::to_value(&record.body).unwrap_or_default()["kind"].take();
                format!("writing a {kind} record at step {}", record.step)
            }
            _ => format!("writing {} records", records.len()),
        })?;
        self.replay_if_requested()
    }

    /// Offers new records once.
    pub fn try_write(&mut self, records: &[Record]) -> Result<(), TrackerError> {
        let newest_seq = records.last().map(|last| last.seq);
        self.replay.clone().allow_during(newest_seq, || self.instance()?.write(records))?;
        for record in records {
            if let Body::Rewind { kept_seq } = record.body {
                self.journal.retain(|earlier| earlier.seq <= kept_seq);
            }
            self.journal.push(record.clone());
        }
        Ok(())
    }

    fn replay_if_requested(&mut self) -> Result<()> {
        let journal = if self.replay.take() { self.journal.clone() } else { Vec::new() };
        let replay = |batch| with_retries(|| self.instance()?.write(batch));
        journal.chunks(256).try_for_each(replay).context("in the replay that it asked for")
    }

    /// Writes a batch of one record.
    pub fn log(&mut self, step: u64, body: Body) -> Result<()> {
        let record = self.record(step, body);
        self.write(&[record])
    }

    pub fn save(&mut self) -> Result<Vec<u8>> {
        self.saved_seq = self.journal.last().map_or(0, |last| last.seq);
        self.instance()?.save().context("saving")
    }

    /// Saves and closes the instance, and gives its state.
    pub fn close(&mut self) -> Result<Vec<u8>> {
        let state = self.save()?;
        let instance = self.instance()?;
        with_retries(|| instance.close()).context("closing")?;
        Ok(state)
    }

    pub fn finish(&mut self, step: u64, status: Status) -> Result<Vec<u8>> {
        self.log(step, Body::Finish { status })?;
        self.close()
    }

    /// Those of `traces` that show in the tracker's files, their names, or its requests.
    pub fn shown(self, traces: &[String]) -> Result<BTreeSet<String>> {
        let mut output = self.server.map(MockServer::take_received).unwrap_or_default();
        gather(&self.out.path().join("plugins"), &mut output)?;
        let output = String::from_utf8_lossy(&output);
        Ok(traces.iter().filter(|trace| output.contains(*trace)).cloned().collect())
    }
}

fn gather(path: &Path, output: &mut Vec<u8>) -> Result<()> {
    output.extend(path.as_os_str().as_encoded_bytes());
    if path.is_file() {
        output.extend(fs::read(path)?);
    } else if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| gather(&entry?.path(), output))?;
    }
    Ok(())
}

/// Repeats a call a few times while it answers "retry later".
fn with_retries<T>(mut call: impl FnMut() -> Result<T, TrackerError>) -> Result<T> {
    let mut tries = 0;
    loop {
        tries += 1;
        match call() {
            Ok(answer) => return Ok(answer),
            Err(TrackerError::Fatal(error)) => return Err(error),
            Err(TrackerError::Retry { cause, .. }) if tries == 4 => {
                return Err(anyhow!("it still asks to retry later after {tries} tries: {cause}"));
            }
            Err(TrackerError::Retry { after, .. }) => {
                thread::sleep(
                    after.unwrap_or(Duration::from_millis(50)).min(Duration::from_secs(5)),
                );
            }
        }
    }
}
