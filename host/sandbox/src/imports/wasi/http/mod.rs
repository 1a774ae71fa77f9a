//! `wasi:http`, built on the contract's own `http`, and so under the same grants and limits.
//!
//! Bodies are held whole. A request goes out during the call that completes it, `handle` or the
//! `finish` of its body, and its answer is ready when that call returns.

mod fields;
mod request;
mod response;
mod server;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use roundpen_core::config::Size;
use wasmtime::component::{HasSelf, Linker, Resource};

use self::bindings::wasi::http::{outgoing_handler, types};
use crate::fault::Fault;
use crate::host::Host;

mod bindings {
    wasmtime::component::bindgen!({
        path: "wit/wasi-http.wit",
        world: "wasi:http/client",
        imports: { default: trappable },
        with: {
            "wasi:io": wasmtime_wasi::p2::bindings::sync::io,
            "wasi:http/types.fields": super::fields::Fields,
            "wasi:http/types.outgoing-request": super::request::OutgoingRequest,
            "wasi:http/types.request-options": super::request::RequestOptions,
            "wasi:http/types.outgoing-body": super::request::OutgoingBody,
            "wasi:http/types.future-incoming-response": super::response::FutureResponse,
            "wasi:http/types.incoming-response": super::response::IncomingResponse,
            "wasi:http/types.incoming-body": super::response::IncomingBody,
            "wasi:http/types.future-trailers": super::response::FutureTrailers,
        },
    });
}

pub fn link(linker: &mut Linker<Host>) -> wasmtime::Result<()> {
    types::add_to_linker::<_, HasSelf<_>>(linker, |host| host)?;
    outgoing_handler::add_to_linker::<_, HasSelf<_>>(linker, |host| host)
}

impl types::Host for Host {
    /// No stream here fails, since none touches the network.
    fn http_error_code(
        &mut self,
        _: Resource<wasmtime::Error>,
    ) -> wasmtime::Result<Option<types::ErrorCode>> {
        Ok(None)
    }
}

/// The host's memory that one resource takes. All of an instance's share the `transfer` limit.
struct Reservation {
    total: Arc<AtomicU64>,
    limit: Size,
    bytes: u64,
}

impl Reservation {
    fn new(host: &Host, bytes: usize) -> Result<Self, Fault> {
        let (total, limit) = (host.wasi.http_bytes.clone(), host.profile.budget.transfer);
        let mut reservation = Self { total, limit, bytes: 0 };
        reservation.grow(bytes).map(|()| reservation)
    }

    fn grow(&mut self, bytes: usize) -> Result<(), Fault> {
        let bytes = bytes as u64;
        self.bytes += bytes;
        if self.total.fetch_add(bytes, Ordering::Relaxed) + bytes <= self.limit.0 {
            return Ok(());
        }
        Err(Fault::limit("holds too much in requests and answers", "transfer", self.limit))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// Drops a resource of the table.
fn release<T: 'static>(host: &mut Host, resource: Resource<T>) -> wasmtime::Result<()> {
    host.table.delete(resource)?;
    Ok(())
}
