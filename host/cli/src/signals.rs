//! SIGTERM, SIGINT, SIGHUP and SIGUSR1 ask a run to save and stop. Only a second Ctrl-C ends it at once.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};

use anyhow::{Result, anyhow};
use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, c_int};
use signal_hook::low_level;

const CAUGHT: [c_int; 4] = [SIGTERM, SIGINT, SIGHUP, SIGUSR1];

static INTERRUPT: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static HAD_CTRL_C: AtomicBool = AtomicBool::new(false);
static CATCHERS: AtomicUsize = AtomicUsize::new(0);

/// While one exists the signals are caught; otherwise they have their default action.
pub(crate) struct CatchGuard(());

impl CatchGuard {
    /// Goes on catching, so that a second SIGTERM cannot change the exit status either.
    pub fn until_exit(self) {
        std::mem::forget(self);
    }
}

impl Drop for CatchGuard {
    fn drop(&mut self) {
        if CATCHERS.fetch_sub(1, SeqCst) == 1 {
            INTERRUPT.store(false, SeqCst);
            HAD_CTRL_C.store(false, SeqCst);
        }
    }
}

pub(crate) fn catch() -> Result<CatchGuard> {
    static INSTALLED: OnceLock<std::io::Result<()>> = OnceLock::new();
    CATCHERS.fetch_add(1, SeqCst);
    let guard = CatchGuard(());
    INSTALLED
        .get_or_init(install)
        .as_ref()
        .map_err(|error| anyhow!("cannot catch signals: {error}"))?;
    set_mask(libc::SIG_UNBLOCK);
    Ok(guard)
}

/// Lets the signals end the process again, when it will have nothing to save.
pub(crate) fn stop_catching() {
    CATCHERS.store(0, SeqCst);
    set_mask(libc::SIG_UNBLOCK);
}

/// The flag that a caught signal sets.
pub(crate) fn interrupt() -> Arc<AtomicBool> {
    INTERRUPT.clone()
}

/// Blocks the signals until [`catch`], also across `exec`. It is async-signal-safe.
pub(crate) fn block() {
    set_mask(libc::SIG_BLOCK);
}

fn install() -> std::io::Result<()> {
    // Under nohup, a hangup is to change nothing.
    for signal in CAUGHT.into_iter().filter(|&signal| signal != SIGHUP || !is_ignored(signal)) {
        let interrupt = interrupt();
        let handler = move || {
            if CATCHERS.load(SeqCst) == 0 {
                low_level::emulate_default_handler(signal).ok();
            } else if signal == SIGINT && HAD_CTRL_C.swap(true, SeqCst) {
                low_level::exit(128 + SIGINT);
            }
            interrupt.store(true, SeqCst);
        };
        // SAFETY: the handler uses only atomics and async-signal-safe calls.
        unsafe { low_level::register(signal, handler) }?;
    }
    // A limit on the size of files is then an error from the write, as a full disk is.
    // SAFETY: the handler does nothing.
    unsafe { low_level::register(libc::SIGXFSZ, || ()) }?;
    Ok(())
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: without a new action, this only fills in the old one, which is plain data.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn set_mask(how: c_int) {
    // SAFETY: the set is plain data, initialised by `sigemptyset` before anything reads it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for signal in CAUGHT {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::pthread_sigmask(how, &raw const set, std::ptr::null_mut());
    }
}
