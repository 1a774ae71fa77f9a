//! The host's side of each interface that a plugin imports: its only way out of the sandbox.

pub mod events;
mod files;
mod http;
mod journal;
mod log;
mod system;
mod trackers;
mod wasi;

use wasmtime::Engine;
use wasmtime::component::{HasSelf, Linker};

use crate::bindings::{Everything, types};
use crate::host::Host;

pub fn linker(engine: &Engine) -> wasmtime::Result<Linker<Host>> {
    let mut linker = Linker::new(engine);
    wasi::link(&mut linker)?;
    Everything::add_to_linker::<_, HasSelf<_>>(&mut linker, |host| host)?;
    Ok(linker)
}

impl types::Host for Host {}
