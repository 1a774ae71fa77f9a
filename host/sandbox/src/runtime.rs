//! What all plugins of a process share: the engine, its clock, the host's interfaces and the cache.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};
use wasmtime::component::Linker;
use wasmtime::{Config, Engine};

use crate::budget::{MAX_STACK, TICK};
use crate::cache::Cache;
use crate::host::Host;
use crate::{imports, trap_handlers};

/// Whether compiled code checks for its traps, and leaves the signals to the process's owner.
pub static WITHOUT_SIGNALS: AtomicBool = AtomicBool::new(false);

pub struct Runtime {
    pub engine: Engine,
    pub linker: Linker<Host>,
    pub cache: Cache,
}

/// An engine with the settings that all code is compiled for.
pub fn engine() -> Result<Engine> {
    let mut config = Config::new();
    config.epoch_interruption(true).max_wasm_stack(MAX_STACK);
    // Ranks on different processors must compute the same rates.
    config.relaxed_simd_deterministic(true);
    // A trap needs function names alone, and code without these tables loads faster.
    config.generate_address_map(false).native_unwind_info(false);
    // By default each memory reserves over 4 GiB of addresses, which spares the code its bounds checks.
    // A limit such as `ulimit -v` has no room for that.
    if getrlimit(Resource::As).current.is_some() {
        config.memory_reservation(0).memory_reservation_for_growth(16 << 20);
        config.memory_guard_size(64 << 10);
    }
    if WITHOUT_SIGNALS.load(Relaxed) {
        config.signals_based_traps(false);
    }
    Ok(Engine::new(&config)?)
}

impl Runtime {
    pub fn new(cache_folder: Option<PathBuf>) -> Result<Self> {
        let engine = engine()?;
        if !WITHOUT_SIGNALS.load(Relaxed) {
            trap_handlers::reinstall();
        }
        let weak = engine.weak();
        let tick = move || {
            while weak.upgrade().inspect(Engine::increment_epoch).is_some() {
                thread::sleep(TICK);
            }
        };
        let clock = thread::Builder::new().name("plugin-clock".into());
        clock.spawn(tick).context("cannot start the thread that times plugins")?;

        let linker = imports::linker(&engine)?;
        Ok(Self { cache: Cache::new(&engine, cache_folder), engine, linker })
    }
}
