//! The one door out of the sandbox: the host's side of each imported interface, one to a module.

mod events;
mod files;
mod folder;
mod growth;
mod http;
mod journal;
mod log;
mod system;
mod trackers;
mod transport;
mod wasi;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use roundpen_core::config::Seconds;
use roundpen_core::plugin::Kind;
use roundpen_core::tracking::{ReplayRequest, TrackerHandle};
use wasmtime::Engine;
use wasmtime::component::{HasSelf, Linker, ResourceTable};

pub use self::events::{Moment, request_named};
pub use self::folder::Folder;
pub use self::http::Request;
pub use self::journal::Attachments;
pub use self::log::LogState;
pub use self::system::Dice;
pub use self::wasi::timers;
use crate::Fault;
use crate::bindings::{Everything, types};
use crate::budget::MAX_HANDLES;
use crate::profile::Profile;
use crate::runtime::ticks;

/// What an imported function gives: the outer error ends the plugin, the inner one is its to handle.
type Answer<T> = wasmtime::Result<Result<T, String>>;

/// Which time limit a call has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Start,
    Run,
}

/// All that one instance can reach.
pub struct Host {
    pub profile: Arc<Profile>,
    pub voice: log::Voice,
    pub growth: growth::Growth,
    /// What the plugin said that it is about to trap for.
    pub panic: Option<String>,
    /// A scheduler's randomness.
    pub dice: Option<Dice>,
    /// There from `start` on, for trackers and hooks.
    pub folder: Option<Folder>,
    /// There from `start` on, for hooks.
    pub trackers: Option<TrackerHandle>,
    pub attachments: Attachments,
    pub replay: ReplayRequest,
    call: Call,
    /// The time limit of each [`Phase`], as a time and in ticks.
    allowed: [(Duration, u64); 2],
    /// This instance's longest call after start-up.
    longest_call: Duration,
    /// Without WASI, a call has no timers to set and no output to collect.
    uses_wasi: bool,
    table: ResourceTable,
    wasi: wasi::Wasi,
    transport: transport::Transport,
    moment: Option<Moment>,
    reported_metrics: HashSet<String>,
    /// Bytes logged to trackers.
    journaled: u64,
    /// Bytes in requests that are not yet sent.
    unsent: u64,
}

/// The call in progress.
struct Call {
    what: &'static str,
    phase: Phase,
    began: Instant,
}

pub fn linker(engine: &Engine) -> wasmtime::Result<Linker<Host>> {
    let mut linker = Linker::new(engine);
    wasi::link(&mut linker)?;
    Everything::add_to_linker::<_, HasSelf<_>>(&mut linker, |host| host)?;
    Ok(linker)
}

impl Host {
    pub fn new(profile: Arc<Profile>, muted: bool, uses_wasi: bool) -> Self {
        let voice = log::Voice::new(profile.clone(), muted);
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);
        let limits = [profile.budget.start, profile.budget.call];
        Self {
            growth: growth::Growth::new(profile.clone()),
            panic: None,
            dice: (profile.kind == Kind::Scheduler).then(|| Dice::new(0, 0, "start-up")),
            folder: None,
            trackers: None,
            attachments: Attachments::default(),
            replay: ReplayRequest::default(),
            call: Call { what: "start-up", phase: Phase::Start, began: Instant::now() },
            allowed: limits.map(|Seconds(limit)| (limit, ticks(limit))),
            longest_call: Duration::ZERO,
            uses_wasi,
            table,
            wasi: wasi::Wasi::new(&voice, profile.kind),
            transport: transport::Transport::default(),
            moment: None,
            reported_metrics: HashSet::new(),
            journaled: 0,
            unsent: 0,
            voice,
            profile,
        }
    }

    /// Starts the clock of a call, and says how many ticks it may take.
    pub fn begin_call(&mut self, what: &'static str, phase: Phase) -> u64 {
        let (limit, ticks) = self.allowed[phase as usize];
        self.call = Call { what, phase, began: Instant::now() };
        self.panic = None;
        if self.uses_wasi {
            self.wasi.begin_call(self.call.began + limit);
        }
        ticks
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

    /// The last line that the plugin printed to standard error in this call.
    pub fn last_complaint(&self) -> Option<String> {
        self.wasi.last_complaint()
    }

    fn time_limit(&self) -> Duration {
        self.allowed[self.call.phase as usize].0
    }

    fn time_left(&self) -> Duration {
        self.time_limit().saturating_sub(self.call.began.elapsed())
    }

    /// Why `what` cannot be used by this plugin, or not yet.
    fn not_now(&self, what: &str) -> String {
        self.voice.note_denial(match self.profile.kind {
            Kind::Scheduler => format!("a scheduler cannot use {what}"),
            _ => format!("{what} cannot be used before start, and this is {}", self.call.what),
        })
    }

    /// Refuses to hand the plugin more at once than it may hand the host.
    fn check_transfer(&self, bytes: u64) -> Result<(), String> {
        let limit = self.profile.budget.transfer;
        if bytes <= limit.0 {
            return Ok(());
        }
        Err(format!(
            "{bytes} bytes at once are beyond the transfer limit of {limit}; read in pieces, or \
             raise limits.transfer"
        ))
    }
}

impl types::Host for Host {}
