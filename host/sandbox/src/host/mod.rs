//! The data of one instance's store: all that the interfaces in `imports` work on.

pub mod attachments;
pub mod checkpoints;
pub mod client;
mod content;
pub mod current_event;
mod hook_retry;
mod limiter;
mod logger;
pub mod plugin_dir;
pub mod rng;
mod socket;
pub mod transport;
mod upload_addresses;
pub mod wasi;

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use roundpen_core::config::Seconds;
use roundpen_core::plugin::Kind;
use roundpen_core::tracking::{ReplayRequest, TrackerHandle};
use wasmtime::UpdateDeadline;
use wasmtime::component::ResourceTable;

use self::attachments::Attachments;
use self::current_event::CurrentEvent;
use self::plugin_dir::{FileError, PluginDir, SharedDir};
use self::rng::SchedulerRng;
use crate::budget::{MAX_HANDLES, ticks};
use crate::fault::Fault;
use crate::profile::Profile;

/// What an imported function gives: the outer error ends the plugin, the inner one is its to handle.
pub type Answer<T> = wasmtime::Result<Result<T, String>>;

/// Which time limit a call has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Start,
    Run,
}

/// All that one instance can reach.
pub struct Host {
    pub profile: Arc<Profile>,
    pub logger: logger::Logger,
    pub limiter: limiter::Limiter,
    /// The message from `report-panic`, for the trap that follows.
    pub panic: Option<String>,
    pub rng: Option<SchedulerRng>,
    /// Set at `start`, for trackers and hooks.
    pub dir: Option<SharedDir>,
    /// Set at `start`, for hooks.
    pub trackers: Option<TrackerHandle>,
    pub attachments: Attachments,
    pub replay: ReplayRequest,
    /// How often a tracker wants a `write` without records.
    pub heartbeat: Option<Duration>,
    call: Call,
    /// The time limit of each [`Phase`], as a time and in ticks.
    allowed: [(Duration, u64); 2],
    /// This instance's longest call after start-up.
    longest_call: Duration,
    /// Without WASI, a call has no timers to set and no output to collect.
    uses_wasi: bool,
    pub table: ResourceTable,
    pub wasi: wasi::Wasi,
    pub client: client::Client,
    /// The waits that a simulated run has skipped. The plugin's clock is ahead by this much.
    pub skipped_time: Duration,
    pub current_event: Option<CurrentEvent>,
    pub reported_metrics: HashSet<String>,
    /// Bytes logged to trackers.
    pub journaled: u64,
    /// Bytes in requests that are not yet sent.
    pub unsent: u64,
}

/// The call in progress.
struct Call {
    what: &'static str,
    phase: Phase,
    /// Moved later by the time in which an upload advanced, and earlier by skipped waits.
    began: Instant,
    /// Whether `began` has moved later since the store's deadline was set.
    is_extended: bool,
}

impl Call {
    fn new(what: &'static str, phase: Phase) -> Self {
        Self { what, phase, began: Instant::now(), is_extended: false }
    }
}

impl Host {
    pub fn new(profile: Arc<Profile>, muted: bool, uses_wasi: bool) -> Self {
        let logger = logger::Logger::new(profile.clone(), muted);
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);
        let limits = [profile.budget.start, profile.budget.call];
        Self {
            limiter: limiter::Limiter::new(profile.clone()),
            panic: None,
            rng: (profile.kind == Kind::Scheduler).then(|| SchedulerRng::new(0, 0, "start-up")),
            dir: None,
            trackers: None,
            attachments: Attachments::default(),
            replay: ReplayRequest::default(),
            heartbeat: None,
            call: Call::new("start-up", Phase::Start),
            allowed: limits.map(|Seconds(limit)| (limit, ticks(limit))),
            longest_call: Duration::ZERO,
            uses_wasi,
            table,
            wasi: wasi::Wasi::new(&logger, &profile),
            client: client::Client::new(profile.clone(), logger.clone()),
            skipped_time: Duration::ZERO,
            current_event: None,
            reported_metrics: HashSet::new(),
            journaled: 0,
            unsent: 0,
            logger,
            profile,
        }
    }

    /// Starts the clock of a call, and says how many ticks it may take.
    pub fn begin_call(&mut self, what: &'static str, phase: Phase) -> u64 {
        let (limit, ticks) = self.allowed[phase as usize];
        self.call = Call::new(what, phase);
        self.panic = None;
        if self.uses_wasi {
            self.wasi.begin_call(self.call.began + limit);
        }
        ticks
    }

    /// Leaves the time in which an upload advanced out of the call's time.
    pub fn extend_call(&mut self, extension: Duration) {
        if !extension.is_zero() {
            self.call.began += extension.min(self.call.began.elapsed());
            self.call.is_extended = true;
            self.wasi.begin_call(self.call.began + self.time_limit());
        }
    }

    /// What happens when running code reaches the store's deadline.
    pub fn at_deadline(&mut self) -> UpdateDeadline {
        if std::mem::take(&mut self.call.is_extended) {
            UpdateDeadline::Continue(ticks(self.time_left()))
        } else {
            UpdateDeadline::Interrupt
        }
    }

    /// Ends a call, and says whether a wait inside it was cut short by the deadline.
    pub fn end_call(&mut self) -> bool {
        let took = self.call.began.elapsed();
        if self.call.phase == Phase::Run && took > self.longest_call {
            self.longest_call = took;
            let mut usage = self.profile.usage();
            usage.longest_call = usage.longest_call.max(took);
        }
        self.uses_wasi && self.wasi.end_call()
    }

    /// The fault of a plugin that `did` something for longer than this call may take.
    pub fn overrun(&self, did: &str) -> Fault {
        let key = if self.call.phase == Phase::Start { "start" } else { "call" };
        let limit = Seconds(self.time_limit());
        Fault::limit(&format!("{did} past the deadline during {}", self.call.what), key, limit)
    }

    fn time_limit(&self) -> Duration {
        self.allowed[self.call.phase as usize].0
    }

    pub fn time_left(&self) -> Duration {
        self.time_limit().saturating_sub(self.call.began.elapsed())
    }

    /// Waits. In a simulated run it returns at once, but the time still counts against the call's
    /// deadline.
    pub fn wait(&mut self, pause: Duration) {
        match self.call.began.checked_sub(pause).filter(|_| self.profile.is_simulated) {
            Some(earlier) => {
                self.call.began = earlier;
                self.skipped_time += pause;
            }
            None => std::thread::sleep(pause),
        }
    }

    /// Counts a refusal of `what`, and says why.
    pub fn unavailable(&self, what: &str) -> String {
        self.logger.note_denial(self.why_unavailable(what))
    }

    /// Why `what` cannot be used by this plugin, or not yet.
    pub fn why_unavailable(&self, what: &str) -> String {
        match self.profile.kind {
            Kind::Scheduler => format!("a scheduler cannot use {what}"),
            _ => format!("{what} cannot be used before start, and this is {}", self.call.what),
        }
    }

    /// Refuses to hand the plugin more at once than it may hand the host.
    pub fn check_transfer(&self, bytes: u64) -> Result<(), String> {
        let limit = self.profile.budget.transfer;
        if bytes <= limit.0 {
            return Ok(());
        }
        Err(format!(
            "{bytes} bytes at once are beyond the transfer limit of {limit}; read in pieces, or \
             raise limits.transfer"
        ))
    }

    /// Does something with the file at `path`; `verb` says what, for the error.
    pub fn with_dir<T>(
        &mut self,
        verb: &str,
        path: &str,
        action: impl FnOnce(&mut PluginDir) -> Result<T, FileError>,
    ) -> Answer<T> {
        let Some(dir) = &self.dir else { return Ok(Err(self.unavailable("files"))) };
        Ok(dir.with(path, action)?.map_err(|error| match error {
            FileError::Path(rule) => {
                self.logger.note_denial(format!("cannot {verb} \"{path}\": {rule}"))
            }
            error => format!("cannot {verb} \"{path}\": {}", std::io::Error::from(error)),
        }))
    }

    /// Up to `length` bytes from `offset`.
    pub fn read_part(&self, file: &File, offset: u64, length: u64) -> Result<Vec<u8>, String> {
        let size = file.metadata().map_err(|error| error.to_string())?.len();
        let length = size.saturating_sub(offset).min(length);
        self.check_transfer(length)?;
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, offset).map_err(|error| error.to_string())?;
        Ok(bytes)
    }
}
