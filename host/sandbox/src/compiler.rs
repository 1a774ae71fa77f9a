//! Compiles a component in a process of its own, which is ended at a limit of time or memory.
//!
//! Cranelift cannot be interrupted, and a few kilobytes can keep it busy for hours. The process gets
//! [`FLAG`] as its last argument. An executable that contains this crate answers to that before
//! `main`, and so needs no code for it. Standard input is a socket, which carries the component one
//! way, and the code or the reason for a refusal the other.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use roundpen_core::config::Size;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::budget::{Budget, TICK, ticks};
use crate::fault::Fault;
use crate::runtime;

const FLAG: &str = "--compile-roundpen-plugin";
/// The exit status for an invalid component. The socket then carries the reason instead of code.
const REFUSED: i32 = 65;

/// The program that compiles, and its arguments before [`FLAG`].
pub struct Compiler {
    pub program: PathBuf,
    pub args: Vec<OsString>,
}

impl Compiler {
    /// The serialized code of the component in `bytes`, which messages call `label`.
    pub fn compile(&self, label: &str, bytes: &[u8], budget: &Budget) -> Result<Vec<u8>> {
        let (socket, theirs) =
            UnixStream::pair().context("cannot make a socket for the compiler")?;
        let mut child = self.start(theirs).with_context(|| {
            format!("cannot start {} to compile {label}", self.program.display())
        })?;
        let (sender, answers) = mpsc::channel();
        let answer = thread::scope(|scope| {
            scope.spawn(move || drop(sender.send(ask(socket, bytes))));
            watch(&child, &answers, label, budget).inspect_err(|_| drop(child.kill()))
        });
        let status = child.wait().with_context(|| format!("lost the compiler of {label}"))?;
        match (answer?, status.code()) {
            (Ok(code), Some(0)) if !code.is_empty() => Ok(code),
            (Ok(reason), Some(REFUSED)) => {
                let reason = String::from_utf8_lossy(&reason);
                bail!("{label} is not a valid WebAssembly component: {reason}")
            }
            _ => bail!("cannot compile {label}: the compiler ended with {status}"),
        }
    }

    fn start(&self, socket: UnixStream) -> io::Result<Child> {
        let mut command = Command::new(&self.program);
        command.args(&self.args).arg(FLAG).stdin(OwnedFd::from(socket)).stdout(Stdio::null());
        let depend_on_parent = || {
            set_parent_process_death_signal(Some(Signal::KILL)).ok();
            // What a signal to the whole job means is for the parent to decide.
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1] {
                // SAFETY: ignoring a signal installs no handler.
                unsafe { libc::signal(signal, libc::SIG_IGN) };
            }
            Ok(())
        };
        // SAFETY: the closure neither allocates nor locks, so it may run between fork and exec.
        unsafe { command.pre_exec(depend_on_parent) }.spawn()
    }
}

fn ask(mut socket: UnixStream, bytes: &[u8]) -> io::Result<Vec<u8>> {
    socket.write_all(bytes)?;
    socket.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).map(|_| answer)
}

/// Waits for the answer while the compiler stays within its limits. Time is counted in ticks, as it
/// is for calls.
fn watch(
    child: &Child,
    answers: &Receiver<io::Result<Vec<u8>>>,
    label: &str,
    budget: &Budget,
) -> Result<io::Result<Vec<u8>>, Fault> {
    for _ in 0..ticks(budget.compile.0) {
        match answers.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) => {}
            answer => return Ok(answer.map_err(io::Error::other).flatten()),
        }
        if let Some(used) = anonymous_memory(child).filter(|used| *used > budget.compile_memory) {
            let did = format!("compiling {label} took {used} of memory");
            return Err(Fault::limit(&did, "compile_memory", budget.compile_memory));
        }
    }
    Err(Fault::limit(&format!("compiling {label} took too long"), "compile", budget.compile))
}

/// What a process holds in memory or in swap, without the files that it maps.
fn anonymous_memory(child: &Child) -> Option<Size> {
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).ok()?;
    let kibibytes = |key| {
        let value = status.lines().find_map(|line| line.strip_prefix(key))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    let resident = kibibytes("RssAnon:").or_else(|| kibibytes("VmRSS:"))?;
    Some(Size((resident + kibibytes("VmSwap:").unwrap_or(0)) * 1024))
}

// SAFETY: the loader calls each function of this section once, after those of shared libraries and
// the one that gives the standard library its arguments. Without the flag this one only reads them.
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = serve_if_asked;

extern "C" fn serve_if_asked() {
    if env::args_os().skip(1).eq([FLAG]) {
        // SAFETY: `_exit` has no preconditions. It runs no destructor of a half-started program.
        unsafe { libc::_exit(serve_compiler().unwrap_or(1)) }
    }
}

/// Compiles the component on standard input, and gives the status with which the process must exit.
pub fn serve_compiler() -> Result<i32> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes)?;
    let (answer, status) = match runtime::engine()?.precompile_component(&bytes) {
        Ok(code) => (code, 0),
        Err(error) => (error.root_cause().to_string().into_bytes(), REFUSED),
    };
    socket.write_all(&answer)?;
    Ok(status)
}

#[test]
fn compiles_with_the_program_that_it_is_given() {
    let budget = Budget::new(roundpen_core::plugin::Kind::Hook, &Default::default());
    let compile = |program: &str| {
        let args = vec![env::current_exe().unwrap().into()];
        Compiler { program: program.into(), args }.compile("a.wasm", b"\0asm\x0d\0\x01\0", &budget)
    };
    assert!(compile("env").unwrap().starts_with(b"\x7fELF"));
    assert!(compile("true").unwrap_err().to_string().starts_with("cannot compile a.wasm"));
}
