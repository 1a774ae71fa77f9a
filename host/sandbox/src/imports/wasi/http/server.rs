//! The half of `wasi:http` with which a component answers requests. It links, and cannot be used.

use wasmtime::Result;
use wasmtime::component::Resource;

use super::types::{
    self, ErrorCode, Fields, IncomingBody, IncomingRequest, Method, OutgoingBody, OutgoingResponse,
    ResponseOutparam, Scheme,
};
use crate::fault::Fault;
use crate::host::Host;

macro_rules! refused {
    ($($name:ident($($argument:ty),*) -> $answer:ty;)*) => {$(
        fn $name(&mut self, $(_: $argument),*) -> Result<$answer> {
            Err(Fault::contract("tried to serve HTTP; a plugin can only send requests").into())
        }
    )*};
}

impl types::HostIncomingRequest for Host {
    refused! {
        method(Resource<IncomingRequest>) -> Method;
        path_with_query(Resource<IncomingRequest>) -> Option<String>;
        scheme(Resource<IncomingRequest>) -> Option<Scheme>;
        authority(Resource<IncomingRequest>) -> Option<String>;
        headers(Resource<IncomingRequest>) -> Resource<Fields>;
        consume(Resource<IncomingRequest>) -> Result<Resource<IncomingBody>, ()>;
        drop(Resource<IncomingRequest>) -> ();
    }
}

impl types::HostOutgoingResponse for Host {
    refused! {
        new(Resource<Fields>) -> Resource<OutgoingResponse>;
        status_code(Resource<OutgoingResponse>) -> u16;
        set_status_code(Resource<OutgoingResponse>, u16) -> Result<(), ()>;
        headers(Resource<OutgoingResponse>) -> Resource<Fields>;
        body(Resource<OutgoingResponse>) -> Result<Resource<OutgoingBody>, ()>;
        drop(Resource<OutgoingResponse>) -> ();
    }
}

impl types::HostResponseOutparam for Host {
    refused! {
        set(Resource<ResponseOutparam>, Result<Resource<OutgoingResponse>, ErrorCode>) -> ();
        drop(Resource<ResponseOutparam>) -> ();
    }
}
