//! Just enough WASI for any language's runtime to start: no folders, sockets or environment, output
//! that goes to the log, and no wait that outlasts the call's deadline.
//!
//! Calls run on the caller's own stack, which makes them cheap. That is safe because a timer is the
//! only thing here to wait for, and the timers are ours.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use roundpen_core::logging::Audience;
use roundpen_core::plugin::Kind;
use tokio::io::AsyncWrite;
use tokio::runtime::{Builder, Handle, Runtime};
use tracing::Level;
use wasmtime::component::{HasSelf, Linker, Resource};
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock;
use wasmtime_wasi::p2::bindings::random::{insecure, random};
use wasmtime_wasi::p2::{DynPollable, OutputStream, Pollable, StreamResult, subscribe};
use wasmtime_wasi::{HostWallClock, WasiCtx, WasiCtxView, WasiView, async_trait};

use super::Host;
use super::log::Voice;
use super::system::Stream;
use crate::profile::lock;
use crate::{Fault, FaultKind};

const MOST_RANDOM_BYTES: u64 = 1 << 20;
/// Output without a line break is logged once there is this much of it.
const LONGEST_PENDING: usize = 1 << 16;

pub struct Wasi {
    context: WasiCtx,
    /// `None` for a frozen clock.
    born: Option<Instant>,
    watch: Arc<Mutex<Watch>>,
    stdout: Printer,
    stderr: Printer,
}

/// What timers know of the call in progress.
struct Watch {
    deadline: Instant,
    overslept: bool,
}

impl Wasi {
    pub fn new(voice: &Voice, kind: Kind) -> Self {
        let [stdout, stderr] = [Level::INFO, Level::WARN].map(|level| Printer::new(voice, level));
        let mut builder = WasiCtx::builder();
        builder.stdout(stdout.clone()).stderr(stderr.clone());
        builder.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        let frozen = kind == Kind::Scheduler;
        if frozen {
            builder.wall_clock(FrozenClock).insecure_random_seed(0);
        }
        let now = Instant::now();
        let watch = Arc::new(Mutex::new(Watch { deadline: now, overslept: false }));
        Self { context: builder.build(), born: (!frozen).then_some(now), watch, stdout, stderr }
    }

    pub fn begin_call(&self, deadline: Instant) {
        lock(&self.watch).deadline = deadline;
        lock(&self.stderr.0).last = None;
    }

    /// Logs what is left of the output, and says whether the deadline cut a wait short.
    pub fn end_call(&self) -> bool {
        lock(&self.stdout.0).end_line();
        lock(&self.stderr.0).end_line();
        lock(&self.watch).overslept
    }

    pub fn last_complaint(&self) -> Option<String> {
        lock(&self.stderr.0).last.clone()
    }

    pub fn secure_bits(&mut self) -> wasmtime::Result<u64> {
        random::Host::get_random_u64(self.context.random())
    }
}

pub fn link(linker: &mut Linker<Host>) -> wasmtime::Result<()> {
    wasmtime_wasi::p2::add_to_linker_sync(linker)?;
    linker.allow_shadowing(true);
    monotonic_clock::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    random::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    insecure::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    linker.allow_shadowing(false);
    Ok(())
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

impl WasiView for Host {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi.context, table: &mut self.table }
    }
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

impl monotonic_clock::Host for Host {
    fn now(&mut self) -> wasmtime::Result<u64> {
        Ok(self.wasi.born.map_or(0, |born| born.elapsed().as_nanos() as u64))
    }

    fn resolution(&mut self) -> wasmtime::Result<u64> {
        Ok(1)
    }

    fn subscribe_instant(&mut self, when: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let now = self.now()?;
        self.subscribe_duration(when.saturating_sub(now))
    }

    fn subscribe_duration(&mut self, nanoseconds: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let rings = Instant::now() + Duration::from_nanos(nanoseconds);
        let timer = self.table.push(Timer { rings, watch: self.wasi.watch.clone() })?;
        subscribe(&mut self.table, timer)
    }
}

/// Rings at its time, or at the deadline of the call that waits for it, which then fails.
struct Timer {
    rings: Instant,
    watch: Arc<Mutex<Watch>>,
}

#[async_trait]
impl Pollable for Timer {
    async fn ready(&mut self) {
        let deadline = lock(&self.watch).deadline;
        let wake = self.rings.min(deadline);
        if wake > Instant::now() {
            tokio::time::sleep_until(wake.into()).await;
        }
        lock(&self.watch).overslept |= self.rings > deadline;
    }
}

impl random::Host for Host {
    fn get_random_bytes(&mut self, count: u64) -> wasmtime::Result<Vec<u8>> {
        if count > MOST_RANDOM_BYTES {
            let message =
                format!("asked for {count} random bytes; the limit is {MOST_RANDOM_BYTES}");
            Err(Fault::new(FaultKind::Limit, message))?;
        }
        match &mut self.dice {
            Some(dice) => Ok((0..count).map(|_| dice.draw(Stream::Wasi) as u8).collect()),
            None => self.wasi.context.random().get_random_bytes(count),
        }
    }

    fn get_random_u64(&mut self) -> wasmtime::Result<u64> {
        match &mut self.dice {
            Some(dice) => Ok(dice.draw(Stream::Wasi)),
            None => self.wasi.secure_bits(),
        }
    }
}

impl insecure::Host for Host {
    fn get_insecure_random_bytes(&mut self, count: u64) -> wasmtime::Result<Vec<u8>> {
        random::Host::get_random_bytes(self, count)
    }

    fn get_insecure_random_u64(&mut self) -> wasmtime::Result<u64> {
        random::Host::get_random_u64(self)
    }
}

/// Standard output or error, logged line by line.
#[derive(Clone)]
struct Printer(Arc<Mutex<Lines>>);

struct Lines {
    voice: Voice,
    level: Level,
    pending: Vec<u8>,
    last: Option<String>,
}

impl Printer {
    fn new(voice: &Voice, level: Level) -> Self {
        let lines = Lines { voice: voice.clone(), level, pending: Vec::new(), last: None };
        Self(Arc::new(Mutex::new(lines)))
    }
}

impl Lines {
    fn end_line(&mut self) {
        if !self.pending.trim_ascii().is_empty() {
            let line = String::from_utf8_lossy(&self.pending).into_owned();
            self.voice.say(self.level, Audience::Main, line.clone());
            // After a panic's message, Rust prints a note about backtraces.
            if !line.starts_with("note: ") {
                self.last = Some(line);
            }
        }
        self.pending.clear();
    }
}

impl IsTerminal for Printer {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Printer {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    // For later versions of WASI, which are not linked.
    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }
}

#[async_trait]
impl Pollable for Printer {
    async fn ready(&mut self) {}
}

#[async_trait]
impl OutputStream for Printer {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let mut lines = lock(&self.0);
        // A plugin that writes more than `check_write` allows loses the rest.
        for piece in
            bytes[..bytes.len().min(LONGEST_PENDING)].split_inclusive(|&byte| byte == b'\n')
        {
            lines.pending.extend_from_slice(piece.strip_suffix(b"\n").unwrap_or(piece));
            if piece.ends_with(b"\n") || lines.pending.len() >= LONGEST_PENDING {
                lines.end_line();
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(LONGEST_PENDING)
    }
}
