//! Watches one node's ranks: passes signals on, and leaves none behind.

use std::os::fd::RawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use roundpen_core::config::Seconds;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

use crate::output::{BAD_INPUT, FAILED, INTERRUPTED};
use crate::signals;

/// After one rank has failed, the others get this long to notice and end.
const GRACE: Duration = Duration::from_secs(4);
/// Rank 0 gets this long once it is known to be saving weights and flushing trackers.
const LONG_GRACE: Duration = Duration::from_secs(60);
/// A longer time between two polls of the ranks means that the launcher itself did not run.
const LONGEST_POLL_GAP: Duration = Duration::from_millis(250);

/// How a node's ranks ended.
pub(super) struct Outcome {
    pub status: u8,
    /// Why the first to fail did, as far as its exit status tells.
    pub cause: Option<String>,
}

/// A rank's process, which is killed when this is dropped.
pub(super) struct Rank {
    number: usize,
    process: Child,
    /// For how long it has been stopped while the launcher ran.
    stopped_for: Duration,
    was_frozen: bool,
}

impl Rank {
    pub fn start(number: usize, mut command: Command, inherited: Vec<RawFd>) -> Result<Self> {
        let launcher = std::process::id();
        let prepare = move || {
            die_with_parent();
            // A signal must wait until the rank is ready to catch it.
            signals::block();
            // SAFETY: plain system calls on descriptors that the launcher keeps open.
            unsafe {
                if libc::getppid().cast_unsigned() != launcher {
                    libc::_exit(FAILED.into());
                }
                for &descriptor in &inherited {
                    libc::fcntl(descriptor, libc::F_SETFD, 0);
                }
            }
            Ok(())
        };
        // SAFETY: `prepare` allocates nothing, and makes only async-signal-safe calls.
        unsafe { command.pre_exec(prepare) };
        Ok(Self {
            number,
            stopped_for: Duration::ZERO,
            was_frozen: false,
            process: command.spawn().with_context(|| format!("cannot start rank {number}"))?,
        })
    }

    fn ask_to_stop(&self) {
        process::kill_process(Pid::from_child(&self.process), Signal::TERM).ok();
    }

    /// Whether a signal such as SIGSTOP holds it.
    fn is_stopped(&self) -> bool {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(process::waitid(WaitId::Pid(Pid::from_child(&self.process)), options), Ok(Some(_)))
    }

    /// Kills a rank that stays stopped, since it cannot hear that the others have given up on it.
    fn end_if_frozen(&mut self, elapsed: Duration, timeout: Duration) {
        self.stopped_for =
            if self.is_stopped() { self.stopped_for + elapsed } else { Duration::ZERO };
        if self.stopped_for >= timeout {
            self.process.kill().ok();
            self.was_frozen = true;
        }
    }

    /// Says why it failed, unless it has said so itself.
    fn explain(&self, status: ExitStatus, timeout: Duration) -> String {
        let number = self.number;
        let Some(signal) = status.signal() else {
            return format!("rank {number} ended with {status}");
        };
        let name = signal_hook::low_level::signal_name(signal)
            .map_or_else(|| format!("signal {signal}"), str::to_owned);
        let hint = if signal == libc::SIGKILL { ", by someone or for lack of memory" } else { "" };
        let cause = if self.was_frozen {
            format!(
                "rank {number} was frozen for {} (trainer.timeout), and is ended",
                Seconds(timeout)
            )
        } else {
            format!("rank {number} was killed by {name}{hint}")
        };
        tracing::error!("{cause}");
        cause
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

/// Has the kernel kill this process when its parent ends. It is async-signal-safe.
pub(super) fn die_with_parent() {
    process::set_parent_process_death_signal(Some(Signal::KILL)).ok();
}

/// Waits for all `ranks`. `main_is_ending` tells whether rank 0 has noticed a failure.
pub(super) fn watch(
    mut ranks: Vec<Rank>,
    timeout: Duration,
    main_is_ending: impl Fn() -> bool,
) -> Result<Outcome> {
    let interrupt = signals::interrupt();
    let (mut outcome, mut failed_at, mut has_asked) =
        (Outcome { status: 0, cause: None }, None, false);
    let mut last = Instant::now();
    while !ranks.is_empty() {
        std::thread::sleep(Duration::from_millis(10));
        // Ctrl-Z stops the launcher with its ranks, and that time must not count.
        let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed().min(LONGEST_POLL_GAP);
        if !has_asked && interrupt.load(Ordering::Relaxed) {
            has_asked = true;
            ranks.iter().for_each(Rank::ask_to_stop);
        }
        for mut rank in std::mem::take(&mut ranks) {
            let Some(status) = rank.process.try_wait()? else {
                rank.end_if_frozen(elapsed, timeout);
                ranks.push(rank);
                continue;
            };
            match status.code().and_then(|code| u8::try_from(code).ok()) {
                Some(code @ (0 | INTERRUPTED)) if failed_at.is_none() => {
                    outcome.status = outcome.status.max(code)
                }
                Some(0 | INTERRUPTED) => {}
                code => {
                    let cause = rank.explain(status, timeout);
                    if failed_at.is_none() {
                        failed_at = Some(Instant::now());
                        outcome = Outcome {
                            status: code.filter(|&code| code == BAD_INPUT).unwrap_or(FAILED),
                            cause: Some(cause),
                        };
                    }
                }
            }
        }
        if let Some(waited) = failed_at.map(|at| at.elapsed()).filter(|waited| *waited > GRACE) {
            ranks.retain(|rank| rank.number == 0 && waited < LONG_GRACE && main_is_ending());
        }
    }
    Ok(outcome)
}
