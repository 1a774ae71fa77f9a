//! Links WASI, with our own files, HTTP, timers and random numbers in place of wasmtime's.

mod file_streams;
mod filesystem;
mod http;

use std::time::Duration;

use wasmtime::component::{HasSelf, Linker, Resource};
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock;
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::random::{insecure, random};
use wasmtime_wasi::p2::bindings::sync::filesystem::types as files;
use wasmtime_wasi::p2::{DynPollable, subscribe};
use wasmtime_wasi::{WasiCtxView, WasiView};

use crate::fault::{Fault, FaultKind};
use crate::host::Host;
use crate::host::rng::Stream;

const MAX_RANDOM_BYTES: u64 = 1 << 20;

pub fn link(linker: &mut Linker<Host>) -> wasmtime::Result<()> {
    wasmtime_wasi::p2::add_to_linker_sync(linker)?;
    linker.allow_shadowing(true);
    monotonic_clock::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    random::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    insecure::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    files::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    preopens::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    linker.allow_shadowing(false);
    http::link(linker)
}

impl WasiView for Host {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi.context, table: &mut self.table }
    }
}

impl monotonic_clock::Host for Host {
    fn now(&mut self) -> wasmtime::Result<u64> {
        Ok(self.wasi.created.map_or(0, |created| created.elapsed().as_nanos() as u64))
    }

    fn resolution(&mut self) -> wasmtime::Result<u64> {
        Ok(1)
    }

    fn subscribe_instant(&mut self, when: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let now = self.now()?;
        self.subscribe_duration(when.saturating_sub(now))
    }

    fn subscribe_duration(&mut self, nanoseconds: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let timer = self.table.push(self.wasi.timer(Duration::from_nanos(nanoseconds)))?;
        subscribe(&mut self.table, timer)
    }
}

impl random::Host for Host {
    fn get_random_bytes(&mut self, count: u64) -> wasmtime::Result<Vec<u8>> {
        if count > MAX_RANDOM_BYTES {
            let message =
                format!("asked for {count} random bytes; the limit is {MAX_RANDOM_BYTES}");
            Err(Fault::new(FaultKind::Limit, message))?;
        }
        match &mut self.rng {
            Some(rng) => Ok((0..count).map(|_| rng.draw(Stream::Wasi) as u8).collect()),
            None => self.wasi.context.random().get_random_bytes(count),
        }
    }

    fn get_random_u64(&mut self) -> wasmtime::Result<u64> {
        match &mut self.rng {
            Some(rng) => Ok(rng.draw(Stream::Wasi)),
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
