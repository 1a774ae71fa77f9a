//! Answers, which are whole before a plugin sees them.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::async_trait;
use wasmtime_wasi::p2::{
    DynInputStream, DynPollable, InputStream, Pollable, StreamError, StreamResult, subscribe,
};

use super::fields::{Entries, Fields, size_of_entries};
use super::types::{self, ErrorCode};
use super::{Reservation, release};
use crate::bindings::http::Response;
use crate::host::Host;
use crate::host::wasi::Timer;
use crate::profile::lock;

/// What a future's `get` gives: nothing yet, then its value once, then an error.
type Polled<T> = Result<Option<Result<Result<T, ErrorCode>, ()>>>;

#[derive(Clone)]
pub struct FutureResponse {
    progress: Arc<Mutex<Progress>>,
    never: Timer,
}

enum Progress {
    Unsent,
    Answered(Result<IncomingResponse, ErrorCode>),
    Taken,
}

impl FutureResponse {
    pub(super) fn new(host: &Host) -> Self {
        Self { progress: Arc::new(Mutex::new(Progress::Unsent)), never: host.wasi.endless_timer() }
    }

    pub(super) fn complete(&self, answer: Result<IncomingResponse, ErrorCode>) {
        *lock(&self.progress) = Progress::Answered(answer);
    }
}

#[async_trait]
impl Pollable for FutureResponse {
    async fn ready(&mut self) {
        // A plugin that waits cannot finish the request's body, so it waits until its deadline.
        if matches!(*lock(&self.progress), Progress::Unsent) {
            self.never.ready().await;
        }
    }
}

pub struct IncomingResponse {
    status: u16,
    headers: Entries,
    body: Option<IncomingBody>,
    _reservation: Reservation,
}

impl IncomingResponse {
    pub(super) fn new(host: &Host, Response { status, headers, body }: Response) -> Result<Self> {
        let headers = headers.into_iter().map(|(name, value)| (name, value.into_bytes())).collect();
        let reader =
            BodyReader { _reservation: Reservation::new(host, body.len())?, rest: body.into() };
        let _reservation = Reservation::new(host, size_of_entries(&headers))?;
        Ok(Self { status, headers, body: Some(IncomingBody(Some(reader))), _reservation })
    }
}

pub struct IncomingBody(Option<BodyReader>);

struct BodyReader {
    rest: Bytes,
    _reservation: Reservation,
}

#[async_trait]
impl Pollable for BodyReader {
    async fn ready(&mut self) {}
}

impl InputStream for BodyReader {
    fn read(&mut self, length: usize) -> StreamResult<Bytes> {
        if self.rest.is_empty() {
            return Err(StreamError::Closed);
        }
        Ok(self.rest.split_to(length.min(self.rest.len())))
    }
}

/// No answer has trailers.
pub struct FutureTrailers {
    is_taken: bool,
}

#[async_trait]
impl Pollable for FutureTrailers {
    async fn ready(&mut self) {}
}

impl types::HostFutureIncomingResponse for Host {
    fn subscribe(&mut self, future: Resource<FutureResponse>) -> Result<Resource<DynPollable>> {
        subscribe(&mut self.table, future)
    }

    fn get(&mut self, future: Resource<FutureResponse>) -> Polled<Resource<IncomingResponse>> {
        let progress = self.table.get(&future)?.progress.clone();
        let mut progress = lock(&progress);
        if matches!(*progress, Progress::Unsent) {
            return Ok(None);
        }
        Ok(Some(match std::mem::replace(&mut *progress, Progress::Taken) {
            Progress::Answered(Ok(response)) => Ok(Ok(self.table.push(response)?)),
            Progress::Answered(Err(error)) => Ok(Err(error)),
            _ => Err(()),
        }))
    }

    fn drop(&mut self, future: Resource<FutureResponse>) -> Result<()> {
        release(self, future)
    }
}

impl types::HostIncomingResponse for Host {
    fn status(&mut self, response: Resource<IncomingResponse>) -> Result<u16> {
        Ok(self.table.get(&response)?.status)
    }

    fn headers(&mut self, response: Resource<IncomingResponse>) -> Result<Resource<Fields>> {
        self.add_fields(self.table.get(&response)?.headers.clone(), false)
    }

    fn consume(
        &mut self,
        response: Resource<IncomingResponse>,
    ) -> Result<Result<Resource<IncomingBody>, ()>> {
        let body = self.table.get_mut(&response)?.body.take();
        Ok(body.map(|body| self.table.push(body)).transpose()?.ok_or(()))
    }

    fn drop(&mut self, response: Resource<IncomingResponse>) -> Result<()> {
        release(self, response)
    }
}

impl types::HostIncomingBody for Host {
    fn stream(
        &mut self,
        body: Resource<IncomingBody>,
    ) -> Result<Result<Resource<DynInputStream>, ()>> {
        let reader = self.table.get_mut(&body)?.0.take();
        let stream = reader.map(|reader| self.table.push::<DynInputStream>(Box::new(reader)));
        Ok(stream.transpose()?.ok_or(()))
    }

    fn finish(&mut self, body: Resource<IncomingBody>) -> Result<Resource<FutureTrailers>> {
        release(self, body)?;
        Ok(self.table.push(FutureTrailers { is_taken: false })?)
    }

    fn drop(&mut self, body: Resource<IncomingBody>) -> Result<()> {
        release(self, body)
    }
}

impl types::HostFutureTrailers for Host {
    fn subscribe(&mut self, future: Resource<FutureTrailers>) -> Result<Resource<DynPollable>> {
        subscribe(&mut self.table, future)
    }

    fn get(&mut self, future: Resource<FutureTrailers>) -> Polled<Option<Resource<Fields>>> {
        let was_taken = std::mem::replace(&mut self.table.get_mut(&future)?.is_taken, true);
        Ok(Some(if was_taken { Err(()) } else { Ok(Ok(None)) }))
    }

    fn drop(&mut self, future: Resource<FutureTrailers>) -> Result<()> {
        release(self, future)
    }
}
