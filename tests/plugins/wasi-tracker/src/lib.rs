//! A tracker that uses WASI's files and HTTP, through WASI's own bindings.
//!
//! It has the acts of `mischief` that WASI has a counterpart for, so that the same tests hold both
//! ways to the same grants and limits.

use roundpen_sdk::prelude::*;
use wasip2::filesystem::preopens;
use wasip2::filesystem::types::{Descriptor, DescriptorFlags, OpenFlags, PathFlags};
use wasip2::http::outgoing_handler;
use wasip2::http::types::{ErrorCode, Fields, Method, OutgoingBody, OutgoingRequest, Scheme};

#[derive(Deserialize)]
struct Wasi {
    act: Act,
    /// Acts in `configure`.
    #[serde(default)]
    early: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Act {
    FillDisk,
    FillRemovedFile,
    MakeSparseFile,
    MakeEmptyFiles,
    MakeFolders,
    HoardFiles,
    Link,
    Write(String),
    Read(String),
    /// Writes the answer, or the error, to `answer.json`.
    Http(Call),
    /// Writes to a request's body without end.
    FloodBody(String),
    /// Waits for the answer to a request whose body it never finishes.
    AwaitUnsent(String),
}

#[derive(Deserialize)]
struct Call {
    method: String,
    url: String,
    #[serde(default)]
    headers: Vec<(String, String)>,
    body: Option<String>,
}

impl Tracker for Wasi {
    fn configure(&mut self) -> Result {
        if self.early { self.act.perform() } else { Ok(()) }
    }

    fn finish(&mut self, _: At, _: Status) -> Result {
        self.act.perform()
    }
}

export_tracker!(Wasi);

impl Act {
    fn perform(&self) -> Result {
        let (top, _) = preopens::get_directories().pop().context("it has no folder")?;
        match self {
            Self::FillDisk => flood(&create(&top, "flood")?),
            Self::FillRemovedFile => {
                let file = create(&top, "flood")?;
                top.unlink_file_at("flood")?;
                flood(&file)
            }
            Self::MakeSparseFile => Ok(create(&top, "sparse")?.set_size(1 << 40)?),
            Self::MakeEmptyFiles => {
                (0..u64::MAX).try_for_each(|n| create(&top, &n.to_string()).map(drop))
            }
            Self::MakeFolders => {
                let first = files::list("")?.len();
                Ok((first..usize::MAX).try_for_each(|n| top.create_directory_at(&n.to_string()))?)
            }
            Self::HoardFiles => loop {
                std::mem::forget(create(&top, "same")?);
            },
            Self::Link => Ok(top.symlink_at("../../run.toml", "copy")?),
            Self::Write(path) => Ok(create(&top, path)?.write(b"escaped", 0).map(drop)?),
            Self::Read(path) => {
                let follow = PathFlags::SYMLINK_FOLLOW;
                let file = top.open_at(follow, path, OpenFlags::empty(), DescriptorFlags::READ)?;
                files::append("copy", file.read(1000, 0)?.0)
            }
            Self::Http(call) => files::replace("answer.json", call.send()?.to_string()),
            Self::FloodBody(url) => {
                let request = request("POST", url, Fields::new())?;
                let body = taken(request.body())?;
                let stream = taken(body.write())?;
                loop {
                    stream.blocking_write_and_flush(&[0; 4096])?;
                }
            }
            Self::AwaitUnsent(url) => {
                let request = request("POST", url, Fields::new())?;
                let _body = taken(request.body())?;
                outgoing_handler::handle(request, None)?.subscribe().block();
                Ok(())
            }
        }
    }
}

fn create(top: &Descriptor, path: &str) -> Result<Descriptor> {
    let how = OpenFlags::CREATE | OpenFlags::TRUNCATE;
    Ok(top.open_at(PathFlags::SYMLINK_FOLLOW, path, how, DescriptorFlags::WRITE)?)
}

fn flood(file: &Descriptor) -> Result {
    let stream = file.append_via_stream()?;
    loop {
        stream.blocking_write_and_flush(&[0; 4096])?;
    }
}

fn taken<T>(result: Result<T, ()>) -> Result<T> {
    result.map_err(|()| anyhow!("WASI refused"))
}

fn request(method: &str, url: &str, headers: Fields) -> Result<OutgoingRequest> {
    let (scheme, rest) = url.split_once("://").context("no URL")?;
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let request = OutgoingRequest::new(headers);
    taken(request.set_method(&Method::Other(method.into())))?;
    taken(request.set_scheme(Some(if scheme == "http" { &Scheme::Http } else { &Scheme::Https })))?;
    taken(request.set_authority(Some(authority)))?;
    taken(request.set_path_with_query(Some(path)))?;
    Ok(request)
}

impl Call {
    fn send(&self) -> Result<Value> {
        let headers = self.headers.iter().map(|(name, value)| (name.clone(), value.clone().into()));
        let Ok(headers) = Fields::from_list(&headers.collect::<Vec<_>>()) else {
            return Ok(json!({ "kind": "invalid" }));
        };
        let request = request(&self.method, &self.url, headers)?;
        // As clients do, it hands the request over first, and writes the body then.
        let body = taken(request.body())?;
        let future = outgoing_handler::handle(request, None)?;
        let content = self.body.clone().unwrap_or_default();
        taken(body.write())?.blocking_write_and_flush(content.as_bytes())?;
        OutgoingBody::finish(body, None)?;
        future.subscribe().block();

        let response = match taken(future.get().context("no answer")?)? {
            Ok(response) => response,
            Err(ErrorCode::HttpRequestDenied) => return Ok(json!({ "kind": "denied" })),
            Err(ErrorCode::HttpResponseTimeout) => return Ok(json!({ "kind": "timeout" })),
            Err(ErrorCode::HttpResponseBodySize(_)) => return Ok(json!({ "kind": "too-large" })),
            Err(ErrorCode::DestinationUnavailable) => return Ok(json!({ "kind": "unreachable" })),
            Err(_) => return Ok(json!({ "kind": "invalid" })),
        };
        let body = taken(response.consume())?;
        let (stream, mut content) = (taken(body.stream())?, Vec::new());
        while let Ok(piece) = stream.blocking_read(3) {
            content.extend(piece);
        }
        let length = response.headers().get("Content-Length");
        ensure!(length == [content.len().to_string().into_bytes()], "the length is {length:?}");
        Ok(json!({ "status": response.status(), "body": String::from_utf8(content)? }))
    }
}
