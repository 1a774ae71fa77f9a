//! Feeds a made-up journal to a tracker as the host does, with crashes and a failing server.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use roundpen_core::folder::plugin_folder;
use roundpen_core::run::RunInfo;
use roundpen_core::tracking::{Artifact, Body, Record, ReplayRequest, Tracker, TrackerError};
use roundpen_sandbox::Plugin;
use tempfile::TempDir;

use super::history::FILE_PREFIX;
use crate::check::mock::{Failure, MockServer};
use crate::check::output::Output;
use crate::check::subject::{PLUGIN_NAME, Subject, is_refusal, run_folder};
use crate::check::verdict::fail_with;

const FATAL_FIX: &str = "Answer \"retry later\" to 429, 5xx and an unreachable server, as \
    require_success and the SDK's requests do; after four other errors the host disables a tracker";

/// What goes wrong when a batch is first offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// The process dies before the batch, so the instance has lost nothing that it was given.
    Restart,
    /// The process dies after the tracker has taken records, before its state is saved.
    Crash,
    /// The server fails every request of this many tries.
    Outage(Failure, usize),
    /// The server fails from the first request of a try, then from the second, then from the third.
    Interruptions(Failure),
}

/// A run's output.
pub struct RunOutcome {
    pub output: Output,
    /// How many of the requests came before the tracker was offered the last `finish` record.
    pub before_finish: usize,
    pub log_lines: u64,
}

pub struct TrackerRun<'a> {
    pub plugin: Plugin,
    pub server: Option<&'a MockServer>,
    out: TempDir,
    info: RunInfo,
    instance: Option<Box<dyn Tracker>>,
    replay: ReplayRequest,
    /// Without the void records, as on disk.
    journal: Vec<Record>,
    /// The tracker's last saved state.
    state: Option<Vec<u8>>,
    /// The last record that `state` covers. A replay sets it back to 0.
    seq: u64,
    /// The newest record that any saved state has covered.
    newest_seq: u64,
    before_finish: usize,
}

impl<'a> TrackerRun<'a> {
    /// A run on the main rank, which the server has not heard of. Its tracker starts at the first call.
    pub fn new(subject: &'a Subject) -> Result<Self> {
        subject.server.iter().for_each(MockServer::begin_run);
        Self::on_rank(subject, 0)
    }

    /// One rank of the server's current run. Unlike [`TrackerRun::new`], it does not reset the
    /// server.
    pub fn on_rank(subject: &'a Subject, rank: usize) -> Result<Self> {
        subject.server.iter().for_each(|server| server.set_rank(rank));
        Ok(Self {
            plugin: subject.plugin()?,
            server: subject.server.as_ref(),
            out: run_folder()?,
            info: subject.run_info(rank),
            instance: None,
            replay: ReplayRequest::default(),
            journal: Vec::new(),
            state: None,
            seq: 0,
            newest_seq: 0,
            before_finish: 0,
        })
    }

    /// Delivers `batches`, each after `trouble` if there is one, and ends the run.
    pub fn play<'r>(
        mut self,
        batches: impl IntoIterator<Item = &'r [Record]>,
        trouble: Option<Trouble>,
    ) -> Result<RunOutcome> {
        for batch in batches {
            self.send_with(batch, trouble)?;
        }
        self.close_with(trouble)?;
        let output = Output::read(&self.folder(), self.server)?;
        let log_lines = self.plugin.usage().log_lines;
        Ok(RunOutcome { output, before_finish: self.before_finish, log_lines })
    }

    pub fn folder(&self) -> PathBuf {
        plugin_folder(self.out.path(), PLUGIN_NAME, self.info.rank)
    }

    /// How many requests the server has accepted so far.
    pub fn request_count(&self) -> usize {
        self.server.map_or(0, MockServer::accepted_count)
    }

    /// Stores the file of an image or artifact, and gives its path in the run folder.
    pub fn attach(&self, name: &str, content: &[u8]) -> Result<String> {
        fs::write(self.out.path().join(name), content)?;
        Ok(name.into())
    }

    /// Adds `records` to the journal, and delivers them as one batch.
    pub fn send(&mut self, records: &[Record]) -> Result<()> {
        self.send_with(records, None)
    }

    /// Like [`TrackerRun::send`], but the first tries meet `trouble`. A real batch may have grown
    /// when it comes again, so those tries get a shorter one: without the last record for a crash,
    /// and cut before the last scalars for a failing server.
    pub fn send_with(&mut self, records: &[Record], trouble: Option<Trouble>) -> Result<()> {
        self.add_to_journal(records)?;
        let ends = records.last().is_some_and(|last| matches!(last.body, Body::Finish { .. }));
        let has_scalars = |record: &Record| matches!(record.body, Body::Scalars { .. });
        let cut = records.iter().rposition(has_scalars).filter(|&last| last > 0 && !ends);
        let first = &records[..cut.unwrap_or(records.len())];
        let held_back = usize::from(!ends && records.len() > 1);
        match trouble {
            Some(Trouble::Restart) => self.kill(),
            Some(Trouble::Crash) => self.crash_after(&records[..records.len() - held_back])?,
            Some(trouble) => {
                let is_taken = self.try_while_server_fails(trouble, |run| run.try_write(first))?;
                is_taken.then(|| self.store(first)).transpose()?;
            }
            None => {}
        }
        self.deliver(u64::MAX)
    }

    /// Adds `records` to the journal, lets the tracker take them, and kills it before it is saved.
    pub fn send_and_crash(&mut self, records: &[Record]) -> Result<()> {
        self.add_to_journal(records)?;
        self.crash_after(records)
    }

    /// Drops the instance without saving or closing it. The next call starts one from the saved
    /// state.
    pub fn kill(&mut self) {
        self.instance = None;
    }

    pub fn save(&mut self) -> Result<()> {
        self.deliver(self.newest_seq)?;
        self.state = Some(self.instance()?.save().context("saving")?);
        Ok(())
    }

    pub fn close(&mut self) -> Result<()> {
        self.deliver(u64::MAX)?;
        with_retries(|| self.instance()?.close()).context("closing")?;
        self.kill();
        Ok(())
    }

    /// Like [`TrackerRun::close`]. After a crash just then, the next instance is closed too.
    fn close_with(&mut self, trouble: Option<Trouble>) -> Result<()> {
        match trouble {
            Some(Trouble::Restart) => self.kill(),
            Some(Trouble::Crash) => self.close()?,
            Some(trouble)
                if self.try_while_server_fails(trouble, |run| run.instance()?.close())? =>
            {
                return Ok(());
            }
            _ => {}
        }
        self.close()
    }

    fn add_to_journal(&mut self, records: &[Record]) -> Result<()> {
        for record in records {
            let mut record = record.clone();
            match &mut record.body {
                Body::Rewind { kept_seq } => {
                    self.journal.retain(|earlier| earlier.seq <= *kept_seq)
                }
                Body::Finish { .. } => self.before_finish = self.request_count(),
                Body::Start { run_id, name, .. } => {
                    (*run_id, *name) = (self.info.id.clone(), self.info.name.clone());
                }
                Body::Artifact(Artifact { file, .. }) if file.starts_with(FILE_PREFIX) => {
                    self.attach(file, file.as_bytes())?;
                }
                _ => {}
            }
            self.journal.push(record);
        }
        Ok(())
    }

    fn crash_after(&mut self, records: &[Record]) -> Result<()> {
        self.deliver(self.newest_seq)?;
        with_retries(|| self.try_write(records)).with_context(|| writing(records))?;
        self.kill();
        Ok(())
    }

    /// Tries `call` while the server fails, and says whether it succeeded. In a run's first batch
    /// the tracker's `start` meets the failing server too.
    fn try_while_server_fails(
        &mut self,
        trouble: Trouble,
        mut call: impl FnMut(&mut Self) -> Result<(), TrackerError>,
    ) -> Result<bool> {
        let server = self.server.context("there is no mock server")?;
        let (failure, successes_by_try) = match trouble {
            Trouble::Outage(failure, tries) => (failure, vec![0; tries]),
            Trouble::Interruptions(failure) => (failure, vec![0, 1, 2]),
            Trouble::Restart | Trouble::Crash => return Ok(false),
        };
        if self.state.is_some() {
            self.deliver(self.newest_seq)?;
        }
        for successes in successes_by_try {
            server.fail(failure, successes);
            let opened = if self.instance.is_some() { Ok(()) } else { self.try_open() };
            let result = opened.and_then(|()| call(self));
            server.recover();
            match result {
                Ok(()) => return Ok(true),
                Err(TrackerError::Retry { .. }) => {}
                Err(TrackerError::Fatal(error)) if is_refusal(&error) => {
                    return fail_with(format!("the failure is fatal to it: {error:#}"), FATAL_FIX);
                }
                Err(TrackerError::Fatal(error)) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Starts the tracker if need be, and feeds it the journal up to `last_seq`, replays included.
    fn deliver(&mut self, last_seq: u64) -> Result<()> {
        if self.instance.is_none() {
            let what =
                if self.state.is_some() { "starting from its saved state" } else { "starting" };
            with_retries(|| self.try_open()).context(what)?;
        }
        loop {
            let pending = &self.journal[self.journal.partition_point(|r| r.seq <= self.seq)..];
            let pending = &pending[..pending.partition_point(|record| record.seq <= last_seq)];
            // A batch never mixes repeated records with new ones.
            let repeats = pending.partition_point(|record| record.seq <= self.newest_seq);
            let batch = if repeats > 0 { &pending[..repeats.min(256)] } else { pending }.to_vec();
            if batch.is_empty() {
                return Ok(());
            }
            let replay = if repeats > 0 { " in the replay that it asked for" } else { "" };
            with_retries(|| self.try_write(&batch)).with_context(|| writing(&batch) + replay)?;
            self.store(&batch)?;
        }
    }

    fn try_open(&mut self) -> Result<(), TrackerError> {
        self.replay = ReplayRequest::default();
        let Self { plugin, info, out, state, replay, .. } = &*self;
        let open = || plugin.tracker().open(info, out.path(), state.as_deref(), replay);
        let mut instance = replay.allow_during(Some(self.newest_seq), open)?;
        if self.replay.take() && self.seq > 0 {
            (self.state, self.seq) = (Some(instance.save().context("saving")?), 0);
        }
        self.instance = Some(instance);
        Ok(())
    }

    /// Offers the journal's own copies of `records` once.
    fn try_write(&mut self, records: &[Record]) -> Result<(), TrackerError> {
        let Some((first, last)) = records.first().zip(records.last()) else { return Ok(()) };
        let start = self.journal.partition_point(|record| record.seq < first.seq);
        let records = self.journal[start..start + records.len()].to_vec();
        let newest_seq = (last.seq > self.newest_seq).then_some(last.seq);
        self.replay.clone().allow_during(newest_seq, || self.instance()?.write(&records))
    }

    /// Saves the state, and moves the position past `records`, or to the start if a replay was
    /// requested.
    fn store(&mut self, records: &[Record]) -> Result<()> {
        let seq = records.last().map_or(self.seq, |last| last.seq);
        self.state = Some(self.instance()?.save().context("saving")?);
        self.newest_seq = self.newest_seq.max(seq);
        self.seq = if self.replay.take() { 0 } else { seq };
        Ok(())
    }

    fn instance(&mut self) -> Result<&mut dyn Tracker> {
        Ok(self.instance.as_mut().context("the tracker has not started")?.as_mut())
    }
}

fn writing(records: &[Record]) -> String {
    match records {
        [record] => {
            let kind = serde_json::to_value(&record.body).unwrap_or_default()["kind"].take();
            format!("writing a {kind} record at step {}", record.step)
        }
        _ => format!("writing {} records", records.len()),
    }
}

/// Repeats a call a few times while it answers "retry later".
fn with_retries(mut call: impl FnMut() -> Result<(), TrackerError>) -> Result<()> {
    const TRIES: u32 = 6;
    for tries in 1.. {
        match call() {
            Ok(()) => break,
            Err(TrackerError::Fatal(error)) => return Err(error),
            Err(TrackerError::Retry { cause, .. }) if tries == TRIES => {
                return fail_with(
                    format!("it still asks to retry later after {tries} tries: {cause}"),
                    "Answer \"retry later\" only to what may pass with time. If it waits for an \
                     answer that the mock server does not give, script that with example_routes",
                );
            }
            Err(TrackerError::Retry { after, .. }) => {
                let usual = Duration::from_millis(25) * (1 << tries);
                thread::sleep(after.unwrap_or(usual).min(Duration::from_secs(5)));
            }
        }
    }
    Ok(())
}
