//! Requests, from their first header until they are sent.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use ureq::http::uri::{Authority, PathAndQuery};
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::async_trait;
use wasmtime_wasi::p2::{DynOutputStream, OutputStream, Pollable, StreamError, StreamResult};

use super::fields::{Entries, Fields};
use super::response::{FutureResponse, IncomingResponse};
use super::types::{self, ErrorCode, Method, Scheme};
use super::{Reservation, outgoing_handler, release};
use crate::bindings::http::{self, HostRequest, HttpError};
use crate::host::Host;
use crate::imports::wasi::file_streams::CHUNK;
use crate::profile::lock;

type Handle = Resource<OutgoingRequest>;
/// What a setter gives: whether it took the value.
type Taken = Result<Result<(), ()>>;

pub struct OutgoingRequest {
    method: Method,
    scheme: Option<Scheme>,
    authority: Option<String>,
    path: Option<String>,
    headers: Entries,
    body: Option<Arc<Mutex<Body>>>,
    reservation: Reservation,
}

/// Times in nanoseconds. The host has one timeout for a request, which is their sum.
#[derive(Clone, Copy, Default)]
pub struct RequestOptions {
    connect: Option<u64>,
    first_byte: Option<u64>,
    between_bytes: Option<u64>,
}

struct Body {
    content: Vec<u8>,
    is_finished: bool,
    /// The request, if it was handed over before its body was finished.
    waiting: Option<Pending>,
    reservation: Reservation,
}

struct Pending {
    request: OutgoingRequest,
    options: RequestOptions,
    response: FutureResponse,
}

pub struct OutgoingBody {
    body: Arc<Mutex<Body>>,
    has_stream: bool,
}

struct BodyWriter(Arc<Mutex<Body>>);

#[async_trait]
impl Pollable for BodyWriter {
    async fn ready(&mut self) {}
}

impl OutputStream for BodyWriter {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.check_write()?;
        let mut body = lock(&self.0);
        body.reservation.grow(bytes.len()).map_err(|fault| StreamError::Trap(fault.into()))?;
        body.content.extend_from_slice(&bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        if lock(&self.0).is_finished { Err(StreamError::Closed) } else { Ok(CHUNK) }
    }
}

impl OutgoingRequest {
    fn method_name(&self) -> &str {
        match &self.method {
            Method::Get => "GET",
            Method::Head => "HEAD",
            Method::Post => "POST",
            Method::Put => "PUT",
            Method::Delete => "DELETE",
            Method::Connect => "CONNECT",
            Method::Options => "OPTIONS",
            Method::Trace => "TRACE",
            Method::Patch => "PATCH",
            Method::Other(name) => name,
        }
    }

    fn url(&self) -> String {
        let scheme = match &self.scheme {
            Some(Scheme::Http) => "http",
            Some(Scheme::Https) | None => "https",
            Some(Scheme::Other(name)) => name,
        };
        let [authority, path] =
            [&self.authority, &self.path].map(|part| part.as_deref().unwrap_or_default());
        format!("{scheme}://{authority}/{}", path.strip_prefix('/').unwrap_or(path))
    }
}

impl Host {
    fn send_pending(&mut self, pending: Pending, content: Vec<u8>) -> Result<()> {
        let Pending { request, options, response } = pending;
        let outgoing = HostRequest::new(self, request.method_name().into(), request.url())?;
        let borrowed = || Resource::new_borrow(outgoing.rep());
        // The host counts the body itself.
        let headers = request.headers.into_iter();
        for (name, value) in
            headers.filter(|(name, _)| !name.eq_ignore_ascii_case("content-length"))
        {
            self.header(borrowed(), name, String::from_utf8_lossy(&value).into_owned())?;
        }
        HostRequest::body(self, borrowed(), content)?;
        if let Some(first_byte) = options.first_byte {
            let others = [options.connect, options.between_bytes].into_iter().flatten();
            let timeout = Duration::from_nanos(others.fold(first_byte, u64::saturating_add));
            self.timeout(borrowed(), timeout.as_secs_f64())?;
        }
        response.complete(match http::Host::send(self, outgoing)? {
            Ok(answer) => Ok(IncomingResponse::new(self, answer)?),
            Err(error) => Err(self.error_code(error)),
        });
        Ok(())
    }

    fn error_code(&mut self, HttpError { kind, message }: HttpError) -> ErrorCode {
        self.wasi.refusal = Some(message.clone());
        match kind.as_str() {
            "denied" => ErrorCode::HttpRequestDenied,
            "unreachable" => ErrorCode::DestinationUnavailable,
            "timeout" => ErrorCode::HttpResponseTimeout,
            "too-large" => ErrorCode::HttpResponseBodySize(None),
            _ => ErrorCode::InternalError(Some(message)),
        }
    }

    /// The request, once a new `text` in it is counted.
    fn grown(&mut self, request: &Handle, text: Option<&str>) -> Result<&mut OutgoingRequest> {
        let request = self.table.get_mut(request)?;
        request.reservation.grow(text.map_or(0, str::len))?;
        Ok(request)
    }

    /// Takes the content out of a body, which then no longer counts.
    fn take_content(&self, body: &Mutex<Body>) -> Result<Vec<u8>> {
        let mut body = lock(body);
        body.reservation = Reservation::new(self, 0)?;
        Ok(std::mem::take(&mut body.content))
    }
}

impl outgoing_handler::Host for Host {
    fn handle(
        &mut self,
        request: Handle,
        options: Option<Resource<RequestOptions>>,
    ) -> Result<Result<Resource<FutureResponse>, ErrorCode>> {
        let mut request = self.table.delete(request)?;
        let options = options.map(|options| self.table.delete(options)).transpose()?;
        if request.authority.is_none() {
            return Ok(Err(ErrorCode::HttpRequestUriInvalid));
        }
        let (body, response) = (request.body.take(), FutureResponse::new(self));
        let options = options.unwrap_or_default();
        let pending = Pending { request, options, response: response.clone() };
        match body {
            Some(body) if !lock(&body).is_finished => lock(&body).waiting = Some(pending),
            Some(body) => self.send_pending(pending, self.take_content(&body)?)?,
            None => self.send_pending(pending, Vec::new())?,
        }
        Ok(Ok(self.table.push(response)?))
    }
}

impl types::HostOutgoingBody for Host {
    fn write(
        &mut self,
        body: Resource<OutgoingBody>,
    ) -> Result<Result<Resource<DynOutputStream>, ()>> {
        let body = self.table.get_mut(&body)?;
        if std::mem::replace(&mut body.has_stream, true) {
            return Ok(Err(()));
        }
        let writer: DynOutputStream = Box::new(BodyWriter(body.body.clone()));
        Ok(Ok(self.table.push(writer)?))
    }

    fn finish(
        &mut self,
        body: Resource<OutgoingBody>,
        trailers: Option<Resource<Fields>>,
    ) -> Result<Result<(), ErrorCode>> {
        if let Some(trailers) = trailers
            && !self.table.delete(trailers)?.entries.is_empty()
        {
            types::HostOutgoingBody::drop(self, body)?;
            return Ok(Err(ErrorCode::InternalError(Some("a plugin can send no trailers".into()))));
        }
        let body = self.table.delete(body)?.body;
        lock(&body).is_finished = true;
        let waiting = lock(&body).waiting.take();
        if let Some(pending) = waiting {
            self.send_pending(pending, self.take_content(&body)?)?;
        }
        Ok(Ok(()))
    }

    /// A body that is dropped unfinished cancels its request.
    fn drop(&mut self, body: Resource<OutgoingBody>) -> Result<()> {
        if let Some(pending) = lock(&self.table.delete(body)?.body).waiting.take() {
            pending.response.complete(Err(ErrorCode::HttpProtocolError));
        }
        Ok(())
    }
}

impl types::HostOutgoingRequest for Host {
    fn new(&mut self, headers: Resource<Fields>) -> Result<Handle> {
        let Fields { entries: headers, reservation, .. } = self.table.delete(headers)?;
        let (scheme, authority, path, body) = Default::default();
        let method = Method::Get;
        Ok(self.table.push(OutgoingRequest {
            method,
            scheme,
            authority,
            path,
            headers,
            body,
            reservation,
        })?)
    }

    fn body(&mut self, request: Handle) -> Result<Result<Resource<OutgoingBody>, ()>> {
        let reservation = Reservation::new(self, 0)?;
        let slot = &mut self.table.get_mut(&request)?.body;
        if slot.is_some() {
            return Ok(Err(()));
        }
        let body = Body { content: Vec::new(), is_finished: false, waiting: None, reservation };
        let body = slot.insert(Arc::new(Mutex::new(body))).clone();
        Ok(Ok(self.table.push(OutgoingBody { body, has_stream: false })?))
    }

    fn method(&mut self, request: Handle) -> Result<Method> {
        Ok(self.table.get(&request)?.method.clone())
    }

    fn set_method(&mut self, request: Handle, method: Method) -> Taken {
        let name = if let Method::Other(name) = &method { Some(name.as_str()) } else { None };
        let request = self.grown(&request, name)?;
        request.method = method;
        Ok(Ok(()))
    }

    fn path_with_query(&mut self, request: Handle) -> Result<Option<String>> {
        Ok(self.table.get(&request)?.path.clone())
    }

    fn set_path_with_query(&mut self, request: Handle, path: Option<String>) -> Taken {
        if path
            .as_deref()
            .is_some_and(|path| !path.is_empty() && PathAndQuery::try_from(path).is_err())
        {
            return Ok(Err(()));
        }
        let request = self.grown(&request, path.as_deref())?;
        request.path = path;
        Ok(Ok(()))
    }

    fn scheme(&mut self, request: Handle) -> Result<Option<Scheme>> {
        Ok(self.table.get(&request)?.scheme.clone())
    }

    fn set_scheme(&mut self, request: Handle, scheme: Option<Scheme>) -> Taken {
        let name = if let Some(Scheme::Other(name)) = &scheme { Some(name.as_str()) } else { None };
        let request = self.grown(&request, name)?;
        request.scheme = scheme;
        Ok(Ok(()))
    }

    fn authority(&mut self, request: Handle) -> Result<Option<String>> {
        Ok(self.table.get(&request)?.authority.clone())
    }

    fn set_authority(&mut self, request: Handle, authority: Option<String>) -> Taken {
        if authority.as_deref().is_some_and(|authority| Authority::try_from(authority).is_err()) {
            return Ok(Err(()));
        }
        let request = self.grown(&request, authority.as_deref())?;
        request.authority = authority;
        Ok(Ok(()))
    }

    fn headers(&mut self, request: Handle) -> Result<Resource<Fields>> {
        self.add_fields(self.table.get(&request)?.headers.clone(), false)
    }

    fn drop(&mut self, request: Handle) -> Result<()> {
        release(self, request)
    }
}

macro_rules! timeouts {
    ($($field:ident $get:ident $set:ident,)*) => {$(
        fn $get(&mut self, options: Resource<RequestOptions>) -> Result<Option<u64>> {
            Ok(self.table.get(&options)?.$field)
        }

        fn $set(&mut self, options: Resource<RequestOptions>, time: Option<u64>) -> Taken {
            self.table.get_mut(&options)?.$field = time;
            Ok(Ok(()))
        }
    )*};
}

impl types::HostRequestOptions for Host {
    fn new(&mut self) -> Result<Resource<RequestOptions>> {
        Ok(self.table.push(RequestOptions::default())?)
    }

    timeouts! {
        connect connect_timeout set_connect_timeout,
        first_byte first_byte_timeout set_first_byte_timeout,
        between_bytes between_bytes_timeout set_between_bytes_timeout,
    }

    fn drop(&mut self, options: Resource<RequestOptions>) -> Result<()> {
        release(self, options)
    }
}
