//! Keeps Wasmtime's signal handlers in place from one run to the next.
//!
//! Wasmtime sets them once in a process. Other code may replace them between two runs, as Lightning's
//! `fit` and Python's `faulthandler` do, and a plugin's trap would then end the process.

use std::sync::OnceLock;
use std::{mem, ptr};

const SIGNALS: [libc::c_int; 3] = [libc::SIGSEGV, libc::SIGILL, libc::SIGFPE];

/// Follows the creation of an engine that traps by signals. The first call notes the handlers, and
/// later ones put them back.
pub fn reinstall() {
    static HANDLERS: OnceLock<[libc::sigaction; 3]> = OnceLock::new();
    for (signal, handler) in SIGNALS.into_iter().zip(HANDLERS.get_or_init(|| SIGNALS.map(current)))
    {
        // SAFETY: the handler was installed for this signal before, and its code is never unloaded.
        unsafe { libc::sigaction(signal, handler, ptr::null_mut()) };
    }
}

fn current(signal: libc::c_int) -> libc::sigaction {
    // SAFETY: all zeros are a valid `sigaction`, and without a new handler the call only reads.
    unsafe {
        let mut handler = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut handler);
        handler
    }
}
