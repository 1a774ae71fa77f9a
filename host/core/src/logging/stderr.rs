//! Standard error, written by a thread of its own, so that a pipe which nobody reads holds up neither
//! training nor the save after a signal.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

/// How long a line is waited for before the reader counts as stalled.
const STALL_TIMEOUT: Duration = Duration::from_millis(500);
/// The lines that are held for a stalled reader. Older ones are then in the log file alone.
const MAX_BUFFERED_LINES: usize = 10_000;

struct Queue {
    lines: VecDeque<String>,
    is_writing: bool,
}

impl Queue {
    fn is_busy(&mut self) -> bool {
        self.is_writing || !self.lines.is_empty()
    }
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: VecDeque::new(), is_writing: false });
static CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes a line to standard error in one piece, which keeps it whole among other ranks' lines. It
/// returns once the line is written, unless the reader has stalled.
pub fn print(line: &str) {
    static WRITER: OnceLock<Option<u32>> = OnceLock::new();
    let start = || {
        let thread = std::thread::Builder::new().name("stderr".into()).spawn(write_lines);
        thread.ok().map(|_| std::process::id())
    };
    let line = format!("{line}\n");
    // A forked process lacks the thread.
    if *WRITER.get_or_init(start) != Some(std::process::id()) {
        return write(&line);
    }
    let mut queue = queue();
    let is_stalled = queue.is_busy();
    if queue.lines.len() >= MAX_BUFFERED_LINES {
        queue.lines.pop_front();
    }
    queue.lines.push_back(line);
    CHANGED.notify_all();
    if !is_stalled {
        drop(CHANGED.wait_timeout_while(queue, STALL_TIMEOUT, Queue::is_busy));
    }
}

/// Before the process exits: waits for a stalled reader to take the held lines, until `gives_up`.
pub fn flush(gives_up: impl Fn() -> bool) {
    let is_busy = || {
        let waited = CHANGED.wait_timeout_while(queue(), STALL_TIMEOUT, Queue::is_busy);
        waited.is_ok_and(|(_, wait)| wait.timed_out())
    };
    while is_busy() && !gives_up() {}
}

fn write_lines() {
    loop {
        let waited = CHANGED.wait_while(queue(), |queue| queue.lines.is_empty());
        let mut held = waited.unwrap_or_else(PoisonError::into_inner);
        let line = held.lines.pop_front().unwrap_or_default();
        held.is_writing = true;
        drop(held);
        write(&line);
        queue().is_writing = false;
        CHANGED.notify_all();
    }
}

fn write(line: &str) {
    // A closed pipe must not end a run.
    std::io::stderr().write_all(line.as_bytes()).ok();
}
