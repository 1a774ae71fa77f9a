//! An instance's WASI: the granted variables, no sockets, output that goes to the log, and no wait
//! that outlasts the call's deadline.
//!
//! Calls run on the caller's own stack, which makes them cheap. That is safe because a timer is the
//! only thing here to wait for, and the timers are ours.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use roundpen_core::logging::Audience;
use roundpen_core::plugin::Kind;
use tokio::io::AsyncWrite;
use tokio::runtime::{Builder, Handle, Runtime};
use tracing::Level;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::bindings::random::random;
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamResult};
use wasmtime_wasi::{HostWallClock, WasiCtx, async_trait};

use super::logger::Logger;
use crate::profile::{Profile, lock};

/// Output without a line break is logged once there is this much of it.
const MAX_PENDING_BYTES: usize = 1 << 16;

pub struct Wasi {
    pub context: WasiCtx,
    /// `None` for a frozen clock.
    pub created: Option<Instant>,
    /// The message of this call's latest refusal. WASI gave the plugin only an error code.
    pub refusal: Option<String>,
    /// The bytes of host memory that the resources of `wasi:http` hold.
    pub http_bytes: Arc<AtomicU64>,
    call: Arc<Mutex<CallDeadline>>,
    stdout: LogStream,
    stderr: LogStream,
}

/// The deadline of the call in progress, and whether it cut a wait short.
struct CallDeadline {
    deadline: Instant,
    timed_out: bool,
}

impl Wasi {
    pub fn new(logger: &Logger, profile: &Profile) -> Self {
        let [stdout, stderr] =
            [Level::INFO, Level::WARN].map(|level| LogStream::new(logger, level));
        let mut builder = WasiCtx::builder();
        builder.stdout(stdout.clone()).stderr(stderr.clone());
        builder.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        for (name, value) in profile.grants.variables() {
            builder.env(name, value);
        }
        let frozen = profile.kind == Kind::Scheduler;
        if frozen {
            builder.wall_clock(FrozenClock).insecure_random_seed(0);
        }
        let now = Instant::now();
        let call = Arc::new(Mutex::new(CallDeadline { deadline: now, timed_out: false }));
        Self {
            context: builder.build(),
            created: (!frozen).then_some(now),
            refusal: None,
            http_bytes: Arc::default(),
            call,
            stdout,
            stderr,
        }
    }

    pub fn begin_call(&mut self, deadline: Instant) {
        self.refusal = None;
        lock(&self.call).deadline = deadline;
        lock(&self.stderr.0).last = None;
    }

    /// Logs what is left of the output, and says whether the deadline cut a wait short.
    pub fn end_call(&self) -> bool {
        lock(&self.stdout.0).end_line();
        lock(&self.stderr.0).end_line();
        lock(&self.call).timed_out
    }

    /// The last line that the plugin printed to standard error in this call.
    pub fn last_stderr_line(&self) -> Option<String> {
        lock(&self.stderr.0).last.clone()
    }

    pub fn timer(&self, wait: Duration) -> Timer {
        Timer { due: Some(Instant::now() + wait), call: self.call.clone() }
    }

    pub fn endless_timer(&self) -> Timer {
        Timer { due: None, call: self.call.clone() }
    }

    /// A plugin's error, with the refusal that may have caused it after its first line.
    pub fn with_refusal(&mut self, mut error: String) -> String {
        if let Some(refusal) = self.refusal.take() {
            let end = error.find('\n').unwrap_or(error.len());
            error.insert_str(end, &format!("; the sandbox said: {refusal}"));
        }
        error
    }

    pub fn secure_bits(&mut self) -> wasmtime::Result<u64> {
        random::Host::get_random_u64(self.context.random())
    }
}

/// The one thread that wakes sleeping plugins. Left to itself, WASI would start one for each core.
pub fn timers() -> Result<Handle> {
    static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);
    let mut slot = lock(&RUNTIME);
    let runtime = match slot.take() {
        Some(runtime) => runtime,
        None => Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("plugin-timers")
            .enable_time()
            .build()
            .context("cannot start the thread for plugins' timers")?,
    };
    Ok(slot.insert(runtime).handle().clone())
}

struct FrozenClock;

impl HostWallClock for FrozenClock {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(1)
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

/// Is ready when it is due. If the deadline of the waiting call comes first, that call fails.
#[derive(Clone)]
pub struct Timer {
    due: Option<Instant>,
    call: Arc<Mutex<CallDeadline>>,
}

#[async_trait]
impl Pollable for Timer {
    async fn ready(&mut self) {
        let deadline = lock(&self.call).deadline;
        let wake = self.due.map_or(deadline, |due| due.min(deadline));
        if wake > Instant::now() {
            tokio::time::sleep_until(wake.into()).await;
        }
        lock(&self.call).timed_out |= self.due.is_none_or(|due| due > deadline);
    }
}

/// Standard output or error, logged line by line.
#[derive(Clone)]
struct LogStream(Arc<Mutex<Lines>>);

struct Lines {
    logger: Logger,
    level: Level,
    pending: Vec<u8>,
    last: Option<String>,
}

impl LogStream {
    fn new(logger: &Logger, level: Level) -> Self {
        let lines = Lines { logger: logger.clone(), level, pending: Vec::new(), last: None };
        Self(Arc::new(Mutex::new(lines)))
    }
}

impl Lines {
    fn end_line(&mut self) {
        if !self.pending.trim_ascii().is_empty() {
            let line = String::from_utf8_lossy(&self.pending).into_owned();
            self.logger.log(self.level, Audience::Main, line.clone());
            // After a panic's message, Rust prints a note about backtraces.
            if !line.starts_with("note: ") {
                self.last = Some(line);
            }
        }
        self.pending.clear();
    }
}

impl IsTerminal for LogStream {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for LogStream {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    // For later versions of WASI, which are not linked.
    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }
}

#[async_trait]
impl Pollable for LogStream {
    async fn ready(&mut self) {}
}

#[async_trait]
impl OutputStream for LogStream {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let mut lines = lock(&self.0);
        // A plugin that writes more than `check_write` allows loses the rest.
        for piece in
            bytes[..bytes.len().min(MAX_PENDING_BYTES)].split_inclusive(|&byte| byte == b'\n')
        {
            lines.pending.extend_from_slice(piece.strip_suffix(b"\n").unwrap_or(piece));
            if piece.ends_with(b"\n") || lines.pending.len() >= MAX_PENDING_BYTES {
                lines.end_line();
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_PENDING_BYTES)
    }
}
