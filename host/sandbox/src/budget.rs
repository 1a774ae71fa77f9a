//! What a plugin may use up, and what it has used.

use std::time::Duration;

use roundpen_core::config::{Limits, Seconds, Size};
use roundpen_core::plugin::Kind;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Handles that one instance may hold at a time.
pub const MAX_HANDLES: usize = 100_000;
/// Files that one instance may have open. Each takes a descriptor, which training needs too.
pub const MAX_OPEN_FILES: usize = 128;
/// The size of a component. It is far above a plugin that carries a whole Python, and low
/// enough to refuse a dataset unread.
pub const MAX_FILE_SIZE: Size = Size(512 << 20);
/// What a file or a folder costs beyond its bytes, so that empty ones cannot fill the disk either.
pub const ENTRY_COST: u64 = 4096;
/// Elements in all of an instance's tables.
pub const MAX_TABLE_ELEMENTS: usize = 1_000_000;
/// Bytes of the calling thread's stack, of which Rust gives a new thread 2 MiB.
pub const MAX_STACK: usize = 1 << 20;
/// Names under which one hook may report metrics.
pub const MAX_METRICS: usize = 100_000;

/// How often running code looks at its deadline. Deadlines count ticks, so the time that a job
/// spends suspended is not held against a plugin.
pub const TICK: Duration = Duration::from_millis(50);

/// How many ticks take at least `time`, given that the first may come at once.
pub fn ticks(time: Duration) -> u64 {
    // Wasmtime adds them to the ticks so far, which must not overflow.
    time.as_nanos().div_ceil(TICK.as_nanos()).min(1 << 62) as u64 + 1
}

/// A plugin's limits: the run file's, with defaults for the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// All of an instance's linear memories together.
    pub memory: Size,
    /// One call, sleeps and HTTP included.
    pub call: Seconds,
    /// Each call up to and including `start` and `restore`.
    pub start: Seconds,
    /// Compiling its file.
    pub compile: Seconds,
    /// The memory that compiling takes.
    pub compile_memory: Size,
    /// Its saved state.
    pub state: Size,
    /// The files in its folder.
    pub disk: Size,
    /// All that a hook logs to trackers in one process.
    pub journal: Size,
    /// What it hands the host in one go, and an HTTP answer.
    pub transfer: Size,
    /// Log lines a second.
    pub log_rate: u32,
}

impl Budget {
    /// The limits of a plugin of that kind.
    pub fn new(kind: Kind, limits: &Limits) -> Self {
        let seconds = |count| Seconds(Duration::from_secs(count));
        let call = match kind {
            Kind::Tracker => 60,
            Kind::Hook => 30,
            Kind::Scheduler => 10,
        };
        let state = limits.state.unwrap_or(Size(64 * MIB));
        Self {
            memory: limits.memory.unwrap_or(Size(512 * MIB)),
            call: limits.call.unwrap_or(seconds(call)),
            start: limits.start.unwrap_or(seconds(30)),
            compile: limits.compile.unwrap_or(seconds(600)),
            compile_memory: limits.compile_memory.unwrap_or(Size(4 * GIB)),
            state,
            disk: limits.disk.unwrap_or(Size(4 * GIB)),
            journal: limits.journal.unwrap_or(Size(16 * GIB)),
            // A state is handed over in one go.
            transfer: limits.transfer.unwrap_or(Size(state.0.saturating_mul(2).max(128 * MIB))),
            log_rate: limits.log_rate.unwrap_or(200),
        }
    }
}

/// What all instances of a plugin have used so far. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The most linear memory that one instance had.
    pub peak_memory: u64,
    /// The longest call after start-up.
    pub longest_call: Duration,
    /// The largest saved state.
    pub largest_state: u64,
    /// The most that its folder held, as the `disk` limit counts it.
    pub disk: u64,
    /// Lines that it logged or printed, dropped ones included.
    pub log_lines: u64,
    /// Lines beyond its `log_rate`.
    pub dropped_log_lines: u64,
    /// The first few different refusals that it met, each naming the grant or the rule.
    pub denied: Vec<String>,
}
